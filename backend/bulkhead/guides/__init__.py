"""Guided decoding: from a guide to token masks and a final check."""
