"""Weights of 8 or 4 bits: rounded at load, or read from a quantised checkpoint."""
