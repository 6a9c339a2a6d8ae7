"""The private socket between a front model's stub and the stub of an `llm` instance.

Triton's own calls between models (BLS) cannot carry these requests. Each holds one of 32 server threads until its first
response, cannot be cancelled before release 25.04, and waits for ever if the other stub dies.

A front sends (key, RequestInputs) to open a request and (key, None) to cancel it. `llm` sends (key, Update).
"""

import contextlib
import itertools
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Client, Connection
from typing import Any

from bulkhead.errors import Failure, StoppedError
from bulkhead.protocol.request import Update
from bulkhead.server.open_request import Built, OpenRequest
from bulkhead.server.outbox import Outbox
from bulkhead.server.tensors import RequestInputs, Tensors

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class RelayClient:
    """A front's end."""

    def __init__(self, instance: str) -> None:
        self.alive = True
        self._connection = Client(_address(instance), "AF_UNIX")
        self._keys = itertools.count()
        self._open: dict[int, OpenRequest] = {}
        self._sending = threading.Lock()
        threading.Thread(target=self._read, name="relay", daemon=True).start()

    def forward(self, inputs: RequestInputs, request: OpenRequest) -> None:
        key = next(self._keys)
        self._open[key] = request
        self._send(key, inputs)
        request.on_cancel(partial(self._send, key, None))
        if not self.alive:
            self._fail_all()

    def _send(self, key: int, inputs: RequestInputs | None) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reader sees the same loss, and reports it
            self._connection.send((key, inputs))

    def _read(self) -> None:
        for key, update in _messages(self._connection):
            (self._open.pop(key) if update.final else self._open[key]).emit(update)
        self.alive = False
        self._fail_all()

    def _fail_all(self) -> None:
        for request in list(self._open.values()):
            request.fail(StoppedError("the process of the model behind this one has ended"))


class RelayServer:
    """The end of an `llm` instance. Messages are pickled, so only processes of our own user are let in."""

    def __init__(self, instance: str, outbox: Outbox, accept: Callable[[RequestInputs, OpenRequest], None]) -> None:
        self._outbox = outbox
        self._accept = accept
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(_address(instance))
        self._listener.listen()
        threading.Thread(target=self._listen, name="relay", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as peer:
                    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                    if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
                        connection = Connection(peer.detach())
                        threading.Thread(target=self._serve, args=[connection], name="relay", daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        requests: dict[int, OpenRequest] = {}
        for key, inputs in _messages(connection):
            if inputs:
                # Without its id: a request is stopped by id only on the model that it was sent to.
                request = requests[key] = self._outbox.open(RelayChannel(connection, key, requests))
                with request.guard():
                    self._accept(inputs, request)
            elif cancelled := requests.get(key):
                cancelled.cancel()
        for request in list(requests.values()):
            request.cancel()


class RelayChannel:
    """The channel of a request that came through the relay."""

    def __init__(self, connection: Connection, key: int, requests: dict[int, OpenRequest]) -> None:
        self._connection = connection
        self._key = key
        self._exchanges = requests

    def send(self, responses: Sequence[Tensors], final: bool) -> None:
        self._send(Built(final=final, responses=responses))

    def fail(self, error: Failure | None) -> None:
        self._send(Update(final=True, error=error, cancelled=error is None))

    def is_cancelled(self) -> bool:
        return False  # the front says so unasked

    def _send(self, update: Update) -> None:
        if update.final:
            self._exchanges.pop(self._key, None)
        with contextlib.suppress(OSError):  # the front is gone, and its requests are being cancelled
            self._connection.send((self._key, update))


def _address(instance: str) -> str:
    """In Linux's abstract namespace, which leaves no file behind."""
    return f"\0bulkhead-{instance}"


def _messages(connection: Connection) -> Iterator[Any]:
    with contextlib.suppress(EOFError, OSError):
        while True:
            yield connection.recv()
