"""Embedding models: their texts, their fair batches and their forward pass."""
