"""Plain values that the layers exchange. Nothing here imports torch."""
