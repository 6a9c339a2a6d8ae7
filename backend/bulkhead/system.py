"""What a long-lived process needs of the operating system: its limits, its parent and its memory."""

import contextlib
import ctypes
import gc
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_CLOSE_ON_EXEC = 1
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Large imports make no garbage, and the collector would spend a third of their time searching them for it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def tune_collector() -> None:
    """Once the model is loaded. Otherwise every full collection would stop the engine to walk torch and transformers.

    A step of 256 streams also makes enough short-lived objects for several young collections, a tenth of its time.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000, 3)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    for text in _cgroup_files("", "cpu.max"):
        quota, period = text.split()
        if quota.isdecimal():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def usable_memory() -> int:
    """In bytes, within the container's limit."""
    limits = [*_cgroup_files("", "memory.max"), *_cgroup_files("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def _cgroup_files(controller: str, name: str) -> Iterator[str]:
    """A file's text in this process's cgroup and in each above it. The controller of cgroup v2 is the empty one."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                with contextlib.suppress(OSError):  # a container sees its own group as the root
                    yield (_CGROUPS / controller / folder / name).read_text().strip()


def exit_with_parent() -> None:
    """For Triton's stub, which we do not start. It polls, since PR_SET_PDEATHSIG follows the parent's thread."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, name="orphan-watch", daemon=True).start()


def memory_file(name: str) -> int:
    """Its descriptor. The Python of conda-forge lacks `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def return_freed_memory() -> None:
    """Loading a tokenizer or weights leaves much freed memory in the allocator's hands."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
