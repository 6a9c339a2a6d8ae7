"""How the stubs of one Triton find each other, without a call through Triton and without a file.

Each listens on a numbered name in Linux's abstract namespace, and then connects to all of the other role that listen
already. So whichever of two starts later makes their connection. Messages are pickled, so both ends must be processes
of one user.
"""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Literal

from bulkhead.errors import ConfigError

Role = Literal["engine", "front"]

_NAMES = 512
"""For each role. A reload needs one for the old instance and one for the new."""
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Peer:
    """One end of a connection. Any thread may send."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):  # `messages` sees the same loss, and ends
            self._connection.send(message)

    def messages(self) -> Iterator[Any]:
        with contextlib.suppress(EOFError, OSError):
            while True:
                yield self._connection.recv()


class Listener:
    def __init__(self, role: Role, serve: Callable[[Peer], None]) -> None:
        """`serve` gets a thread for each connection. Two stubs that start together may make two."""
        self._serve = serve
        self._socket = socket.socket(socket.AF_UNIX)
        self._bind(role)
        self._socket.listen()
        threading.Thread(target=self._accept, name="relay", daemon=True).start()
        for address in _addresses("front" if role == "engine" else "engine"):
            with socket.socket(socket.AF_UNIX) as other, contextlib.suppress(OSError):
                other.setblocking(False)  # a stub that is frozen must not hold this one up
                other.connect(address)
                self._admit(other)

    def close(self) -> None:
        """The connections that it has stay open."""
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _bind(self, role: Role) -> None:
        for address in _addresses(role):
            with contextlib.suppress(OSError):
                return self._socket.bind(address)
        raise ConfigError(f"one Triton can run at most {_NAMES} instances of Bulkhead's models")

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with self._socket.accept()[0] as other:
                    self._admit(other)

    def _admit(self, other: socket.socket) -> None:
        _, uid, _ = _CREDENTIALS.unpack(other.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if uid == os.geteuid():
            other.setblocking(True)
            peer = Peer(Connection(other.detach()))
            threading.Thread(target=self._serve, args=[peer], name="relay", daemon=True).start()


def _addresses(role: Role) -> list[str]:
    prefix = address_prefix()
    return [f"{prefix}-{role}-{number}" for number in range(_NAMES)]


def address_prefix() -> str:
    """Of this Triton. Containers may share a network, and so these names, while their process ids are the same."""
    return f"\0bulkhead-{os.stat('/proc/self/ns/pid').st_ino}-{os.getppid()}"
