"""Three proposers of draft tokens: the guide's forced text, n-gram lookup and a draft model."""
