"""The shared memory through which Triton talks to this stub, and through which every prompt passes.

Triton makes its file in /dev/shm readable by all, and leaves it there if it is killed.

The region also holds the stub's health flag. While a request waits, Triton clears the flag and gives the stub a fixed
second to set it again. If it does not, Triton frees the request but leaves it in the stub's queue, and both crash once
the stub goes on. So a small process sets the flag for as long as the stub exists. A probe still notices one that hangs.
"""

import contextlib
import os
import sys
from functools import cache
from pathlib import Path

import psutil

from bulkhead_render.child import Child

_REGION_ARGUMENT, _BLOCK_ARGUMENT, _HEADER_BYTES = 2, 7, 16
"""The stub's arguments name its region and its control block. That has a count of references, and then the flag."""
_KEEPER = """
import os, sys, time
region, flag, has_been_set = int(sys.argv[1]), int(sys.argv[2]), False
while True:
    has_been_set = has_been_set or os.pread(region, 1, flag) == b"\\1"
    if has_been_set:
        os.pwrite(region, b"\\1", flag)
    time.sleep(0.2)
"""


@cache
def secure_region() -> Child | None:
    """Returns the process that keeps the flag set, which ends with this one. None for a layout that we do not know."""
    arguments = psutil.Process().cmdline()
    with contextlib.suppress(OSError, IndexError, ValueError):
        path = Path("/dev/shm", arguments[_REGION_ARGUMENT].lstrip("/"))
        with path.open("r+b", buffering=0) as region:
            path.unlink()  # both processes have it open by now
            block = int(arguments[_BLOCK_ARGUMENT])
            start = os.pread(region.fileno(), _HEADER_BYTES + 1, block)
            if 0 < int.from_bytes(start[:4], sys.byteorder) < 4 and start[_HEADER_BYTES] in (0, 1):
                place = [str(region.fileno()), str(block + _HEADER_BYTES)]
                return Child([sys.executable, "-I", "-S", "-c", _KEEPER, *place], [region.fileno()])
    return None
