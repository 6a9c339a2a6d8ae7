"""Child processes that can be killed, and that never outlive their parent."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class Child:
    """A process group of its own, so Ctrl-C reaches only the parent, which may have requests to drain.

    The group holds the read end of a pipe. When the parent's end closes, however the parent ends, the kernel kills the
    whole group. PR_SET_PDEATHSIG would do so as soon as the thread that started the child ended.
    """

    def __init__(self, command: Sequence[str | Path], pass_fds: Sequence[int] = (), **options: Any) -> None:
        """`options` are those of subprocess.Popen."""
        reader, writer = os.pipe()
        self._pipe = open(writer, "wb")  # noqa: SIM115
        with open(reader, "rb"):
            options = {"stdin": subprocess.DEVNULL, **options}
            self.process = subprocess.Popen(command, pass_fds=[reader, *pass_fds], process_group=0, **options)
            fcntl.fcntl(reader, fcntl.F_SETOWN, -self.process.pid)
            fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def kill(self) -> None:
        """The child and all that it started. It does not wait for them."""
        self.process.kill()
        self._pipe.close()


class PythonChild(Child):
    """Calls `main(socket, *arguments)` of a module. It also works where Python is embedded, as in Triton's stub."""

    def __init__(self, module: str, *arguments: str, pass_fds: Sequence[int] = (), **options: Any) -> None:
        self.socket, theirs = socket.socketpair()
        # An editable install may be found by an import hook, and not by the path.
        path = [*map(str, sys.path), str(Path(__file__).parents[1])]
        script = (
            f"import socket, sys; sys.path[:] = {path!a}; from {module} import main; "
            f"main(socket.socket(fileno={theirs.fileno()}), *sys.argv[1:])"
        )
        with theirs:
            super().__init__([sys.executable, "-P", "-c", script, *arguments], [theirs.fileno(), *pass_fds], **options)

    def kill(self) -> None:
        super().kill()
        self.socket.close()
