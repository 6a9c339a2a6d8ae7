"""An engine's end of the private sockets between it and the other models of its Triton.

Triton's own calls between models (BLS) cannot carry these requests. Each holds one of 32 server threads until its first
response, cannot be cancelled once `execute` has returned, and waits for ever if the other stub dies.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bulkhead.errors import Failure
from bulkhead.protocol.request import Update
from bulkhead.server.open_request import Built, OpenRequest
from bulkhead.server.outbox import Outbox
from bulkhead.server.sockets import Listener, Peer
from bulkhead.server.stopping import StopOrder
from bulkhead.server.tensors import RequestInputs, Tensors


class Greeting(NamedTuple):
    """An engine's first message."""

    instance: str
    """New at each start."""
    model: str
    repository: str
    version: int
    instance_name: str
    """Triton's, which the instance that replaces this one in a reload has too."""
    started: float
    settings: str
    """As JSON."""


class Retired(NamedTuple):
    """From an engine that takes no more requests."""

    reason: str


class Reply(NamedTuple):
    key: int
    update: Update


class Open(NamedTuple):
    key: int
    inputs: RequestInputs


class Cancel(NamedTuple):
    key: int


class RelayServer:
    def __init__(
        self, greeting: Greeting, outbox: Outbox, accept: Callable[[RequestInputs, OpenRequest], None]
    ) -> None:
        self._outbox = outbox
        self._accept = accept
        self._news: list[Greeting | Retired] = [greeting]
        self._fronts: set[Peer] = set()
        self._lock = threading.Lock()
        self._listener = Listener("engine", self._serve)

    def retire(self, reason: str) -> None:
        """The requests that are open go on."""
        with self._lock:
            self._news = [self._news[0], Retired(reason)]
            for front in self._fronts:
                front.send(Retired(reason))

    def close(self) -> None:
        self.retire("the model is being unloaded")
        self._listener.close()

    def _serve(self, front: Peer) -> None:
        with self._lock:
            self._fronts.add(front)
            for message in self._news:
                front.send(message)
        requests: dict[int, OpenRequest] = {}
        for message in front.messages():
            match message:
                case Open(key, inputs):
                    request = requests[key] = self._outbox.open(RelayChannel(front, key, requests), inputs.id)
                    with request.guard():
                        self._accept(inputs, request)
                case Cancel(key) if cancelled := requests.get(key):
                    cancelled.cancel()
                case StopOrder():
                    self._outbox.stop(message)
        with self._lock:
            self._fronts.remove(front)
        for request in list(requests.values()):
            request.cancel()


class RelayChannel:
    """The channel of a request that came through the relay."""

    def __init__(self, front: Peer, key: int, requests: dict[int, OpenRequest]) -> None:
        self._front = front
        self._key = key
        self._requests = requests

    def send(self, responses: Sequence[Tensors], final: bool) -> None:
        self._send(Built(final=final, responses=responses))

    def fail(self, error: Failure | None) -> None:
        self._send(Update(final=True, error=error, cancelled=error is None))

    def is_cancelled(self) -> bool:
        return False  # the front says so unasked

    def _send(self, update: Update) -> None:
        if update.final:
            self._requests.pop(self._key, None)
        self._front.send(Reply(self._key, update))
