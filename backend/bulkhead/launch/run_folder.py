"""A run's private folder, and the removal of what runs that were killed have left."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from pathlib import Path

import psutil

_SHARED_MEMORY = Path("/dev/shm")
_NAME = re.compile(r"bulkhead-[a-z0-9_]{8}")


class RunFolder:
    """Only its owner can enter it. It is locked for as long as the process that made it lives."""

    def __init__(self) -> None:
        unlocked = Path(tempfile.mkdtemp(prefix="bulkhead."))  # under a name that no other start would remove
        self._lock = os.open(unlocked, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.path = unlocked.rename(unlocked.with_name(unlocked.name.replace(".", "-")))

    def unlink_regions(self) -> None:
        """Of the Python backend's shared memory, whose names hold the folder's. Those who have one open keep it."""
        for region in _SHARED_MEMORY.glob(f"*{self.path.name}*"):
            region.unlink(missing_ok=True)

    def close(self) -> None:
        if self.path.exists():
            self.unlink_regions()
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._lock)


def remove_leftovers() -> None:
    temporary = Path(tempfile.gettempdir())
    folders = [path for path in temporary.glob("bulkhead-*") if _NAME.fullmatch(path.name) and _is_runs(path)]
    regions = list(_SHARED_MEMORY.glob("*bulkhead-*"))
    commands = " ".join(" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    for path in (*regions, *folders):
        with contextlib.suppress(OSError):
            name = _NAME.search(path.name)
            is_ours = name and path.lstat().st_uid == os.geteuid()
            if not name or not is_ours or name[0] in commands or _is_locked(temporary / name[0]):
                continue
            if path in folders:
                shutil.rmtree(path)
            else:
                path.unlink()


def _is_runs(folder: Path) -> bool:
    """So that a user's own folder of such a name stays."""
    return os.path.islink(folder / "python" / "triton_python_backend_stub") or os.path.lexists(folder / "http.sock")


def _is_locked(folder: Path) -> bool:
    if not folder.exists():
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
