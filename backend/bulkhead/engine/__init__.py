"""The batched executor. It knows nothing of Triton. docs/architecture.md follows a request through it."""
