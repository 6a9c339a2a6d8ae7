"""Joining and leaving torch.distributed's process group. All ranks are on one machine."""

import os
from pathlib import Path

import torch
from torch import distributed

from bulkhead.model.parallel.ranks import Ranks


def join(ranks: Ranks, folder: str) -> None:
    """The ranks meet through a file in `folder`, and listen only on the loopback interface."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # it would end the process before requests are told
    if on_gpu := ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=distributed.FileStore(str(Path(folder, "store")), ranks.size),
        rank=ranks.rank,
        world_size=ranks.size,
        device_id=ranks.device if on_gpu else None,
    )


def leave() -> None:
    """Once the other ranks are dead. gloo notices that by itself, but NCCL's kernels would wait for them for ever."""
    if distributed.is_initialized() and distributed.group.WORLD:
        if distributed.get_backend() == "nccl":
            distributed.group.WORLD.abort()
        distributed.destroy_process_group()
