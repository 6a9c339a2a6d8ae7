"""Runs transformers' own model code on a flat batch and a paged cache."""
