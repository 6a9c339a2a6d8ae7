"""Classification: a model gives features of each label for a text, and fitted weights make probabilities of them."""
