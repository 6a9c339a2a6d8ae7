"""Tensor and pipeline parallelism. The engine's process leads, and each other rank is a process that follows it."""
