"""Keeps a short pause of a model's process from crashing Triton 2.51.

While a request waits, Triton clears a flag in shared memory and gives the stub a fixed second to set it again. If it
does not, Triton frees the request but leaves it in the stub's queue, and both crash once the stub goes on. So the
launcher sets the flag for as long as the process exists. The gateway's probes still notice one that stays silent.
"""

import contextlib
import os
import threading
import time
from importlib.metadata import version
from pathlib import Path

import psutil

_PERIOD_SECONDS = 0.2
_KNOWN_LAYOUT = "0.7.0"
"""Of nvidia-pytriton. The stub's arguments name its region and its control block, which has the flag after a header."""
_REGION_ARGUMENT, _BLOCK_ARGUMENT, _HEADER_BYTES = 2, 7, 16


def keep_health_flag_set(stub: psutil.Process) -> None:
    if version("nvidia-pytriton") == _KNOWN_LAYOUT:
        threading.Thread(target=_set_repeatedly, args=[stub], name="stub-health", daemon=True).start()


def _set_repeatedly(stub: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error, OSError, IndexError, ValueError):  # it has ended, or is no stub
        arguments = stub.cmdline()
        flag = int(arguments[_BLOCK_ARGUMENT]) + _HEADER_BYTES
        with Path("/dev/shm", arguments[_REGION_ARGUMENT]).open("r+b", buffering=0) as region:
            while stub.is_running() and stub.status() != psutil.STATUS_ZOMBIE:
                os.pwrite(region.fileno(), b"\1", flag)
                time.sleep(_PERIOD_SECONDS)
