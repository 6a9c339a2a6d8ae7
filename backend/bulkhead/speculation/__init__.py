"""The proposers of draft tokens: the guide's forced text, n-gram lookup, earlier answers, and a model or head."""
