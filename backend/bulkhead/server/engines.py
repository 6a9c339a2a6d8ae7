"""The engines of this Triton, as another model sees them through the relay."""

import itertools
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from bulkhead.errors import StoppedError
from bulkhead.server.open_request import Built, OpenRequest
from bulkhead.server.relay import Cancel, Greeting, Open, Reply, Retired
from bulkhead.server.sockets import Listener, Peer
from bulkhead.server.stopping import StopOrder
from bulkhead.server.tensors import RequestInputs

_LOST = "the process of the model behind this one has ended"


class RemoteEngine:
    def __init__(self, peer: Peer, greeting: Greeting) -> None:
        self.peer = peer
        self.greeting = greeting
        self.trouble: str | None = None
        """Why it takes no requests."""
        self.open_requests: dict[int, OpenRequest] = {}
        self._is_lost = False
        self._keys = itertools.count()

    def forward(self, inputs: RequestInputs, request: OpenRequest) -> None:
        key = next(self._keys)
        self.open_requests[key] = request
        self.peer.send(Open(key, inputs))
        request.on_cancel(partial(self.peer.send, Cancel(key)))
        if self._is_lost:
            request.fail(StoppedError(_LOST))

    def read_replies(self) -> None:
        """Until its process ends."""
        for message in self.peer.messages():
            match message:
                case Reply(key, update):
                    (self.open_requests.pop(key) if update.final else self.open_requests[key]).emit(update)
                case Retired(reason):
                    self.trouble = reason
        self._is_lost, self.trouble = True, _LOST
        for request in list(self.open_requests.values()):
            request.fail(StoppedError(_LOST))


class Engines:
    def __init__(self, args: Mapping[str, str], on_change: Callable[["Engines"], None] = lambda _: None) -> None:
        """`args` are those of `initialize`. `on_change` is called on a thread of its own."""
        self._repository = repository_of(args)
        self._on_change = on_change
        self._engines: dict[str, RemoteEngine] = {}
        self._listener = Listener("front", self._serve)

    def serving(self, model: str) -> list[RemoteEngine]:
        """Those that Triton would choose among: the highest version, without the instances that a reload replaced."""
        engines = [each for each in list(self._engines.values()) if each.greeting.model == model]
        # With --model-namespacing, each repository may have a model of this name.
        engines = [each for each in engines if each.greeting.repository == self._repository] or engines
        version = max((each.greeting.version for each in engines), default=0)
        by_age = sorted(engines, key=lambda each: each.greeting.started)
        return list({each.greeting.instance_name: each for each in by_age if each.greeting.version == version}.values())

    def is_ready(self, model: str) -> bool:
        return any(not engine.trouble for engine in self.serving(model))

    def choose(self, model: str) -> RemoteEngine:
        """The least busy. Raises StoppedError if there is none."""
        engines = self.serving(model)
        if healthy := [engine for engine in engines if not engine.trouble]:
            return min(healthy, key=lambda engine: len(engine.open_requests))
        raise StoppedError(next((each.trouble for each in engines), None) or f"the model {model!r} is not running")

    def stop(self, inputs: RequestInputs, request: OpenRequest) -> None:
        """Give a stop order to every engine, and answer it with one empty response."""
        order = StopOrder.of(inputs)
        for engine in list(self._engines.values()):
            engine.peer.send(order)
        request.emit(Built(final=True, responses=[{}]))

    def close(self) -> None:
        self._listener.close()

    def _serve(self, peer: Peer) -> None:
        if not (greeting := next(peer.messages(), None)):
            return
        engine = RemoteEngine(peer, greeting)
        if self._engines.setdefault(greeting.instance, engine) is engine:
            self._report_change()
            engine.read_replies()
            del self._engines[greeting.instance]
            self._report_change()

    def _report_change(self) -> None:
        threading.Thread(target=self._on_change, args=[self], name="engines", daemon=True).start()


def repository_of(args: Mapping[str, str]) -> str:
    """Triton's `model_repository` is the model's own folder."""
    return str(Path(args["model_repository"]).parent)
