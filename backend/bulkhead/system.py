"""What long-lived processes do about their parent and their memory."""

import contextlib
import ctypes
import os
import threading
import time


def exit_with_parent() -> None:
    """For Triton's stub, which we do not start. It polls, since PR_SET_PDEATHSIG follows the parent's thread."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, name="orphan-watch", daemon=True).start()


def return_freed_memory() -> None:
    """Loading a tokenizer or weights leaves much freed memory in the allocator's hands."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
