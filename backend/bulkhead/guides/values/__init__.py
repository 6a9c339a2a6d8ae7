"""From a value as the model spelt it to the values that it may stand for."""
