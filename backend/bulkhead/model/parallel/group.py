"""Joining and leaving torch.distributed's process group."""

import logging
import os
import threading
from dataclasses import replace
from typing import Any

import torch
from torch import distributed

from bulkhead.model.parallel.ranks import Ranks

log = logging.getLogger(__name__)

_LEAVE_SECONDS = 5


def join(ranks: Ranks, store: Any, interface: str) -> Ranks:
    """The ranks meet through `store`, and listen only on that network interface."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, interface)
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # it would end the process before requests are told
    if on_gpu := ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=ranks.number,
        world_size=ranks.world_size,
        device_id=ranks.device if on_gpu else None,
    )
    return replace(
        ranks, group=distributed.new_subgroups(ranks.size)[0] if ranks.stages > 1 else distributed.group.WORLD
    )


def leave(ranks: Ranks) -> None:
    """Once the other ranks are dead or cut off. It gives up after a few seconds, so that the process can still end."""
    thread = threading.Thread(target=_tear_down, args=[ranks], name="leave", daemon=True)
    thread.start()
    thread.join(_LEAVE_SECONDS)
    if thread.is_alive():
        log.warning("The ranks' process group is still being torn down after %d s", _LEAVE_SECONDS)


def _tear_down(ranks: Ranks) -> None:
    """gloo notices a dead rank by itself, but NCCL's kernels would wait for it for ever."""
    for release in ranks.before_leaving:  # NCCL's abort waits for every CUDA graph that has captured the communicator
        release()
    if not distributed.is_initialized():
        return
    if distributed.get_backend() == "nccl":
        distributed.distributed_c10d._abort_process_group()
    else:
        distributed.destroy_process_group()
