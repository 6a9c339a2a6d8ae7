"""Tensor parallelism. The engine's process is the first rank, and each other rank is a process that follows it."""
