"""The batched executor. It knows nothing of Triton."""
