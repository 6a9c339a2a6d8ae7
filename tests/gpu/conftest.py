"""Triton reads TRITON_INTERPRET when it is imported, so without a GPU `on_device/` runs in a process of its own."""

import os

import torch

RUNS_KERNELS = torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1"
collect_ignore = ["test_interpreted.py" if RUNS_KERNELS else "on_device"]
