"""The layout of JSON in an answer."""
