"""The CPU path: native kernels, with plain PyTorch as the fallback."""
