"""Models on a paged KV cache: loading, flat batches and kernels."""
