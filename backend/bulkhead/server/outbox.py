"""The one thread that talks to response senders. `send` and `is_cancelled` block, so the engine's never calls them."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import triton_python_backend_utils as pb_utils

from bulkhead.engine.request import Update
from bulkhead.errors import Failure, InternalError
from bulkhead.server.tensors import Tensors, error_response, response

log = logging.getLogger(__name__)

_POLL_SECONDS = (0.05, 1.0)
_POLL_SECONDS_EACH = 0.006
"""Steps grow with the batch, and so does the time between looks for cancellations, within those bounds."""


class Exchange:
    """One request, from `execute` to its final response. Any thread may give it updates."""

    def __init__(self, sender: Any, wake: Callable[["Exchange"], None]) -> None:
        self.sender = sender
        self.id = ""
        self.wanted: frozenset[str] = frozenset()
        self.stream = False
        self.tensors: Callable[[list[Update]], Tensors] = lambda updates: {}
        self.cancel: Callable[[], None] | None = None
        """Set once the engine has the request."""
        self.updates: deque[Update] = deque()
        self._wake = wake

    def emit(self, update: Update) -> None:
        self.updates.append(update)
        if self.stream or update.final:
            self._wake(self)

    def fail(self, error: Failure) -> None:
        self.emit(Update(final=True, error=error))


class Outbox:
    def __init__(self) -> None:
        self._open: set[Exchange] = set()
        self._woken: queue.SimpleQueue[Exchange | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._open)

    def open(self, sender: Any) -> Exchange:
        exchange = Exchange(sender, self._woken.put)
        self._open.add(exchange)
        return exchange

    def close(self) -> None:
        """After everything that was emitted so far has been sent."""
        self._woken.put(None)
        self._thread.join()

    def _run(self) -> None:
        poll_at = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if not self._deliver(self._woken.get(timeout=max(0, poll_at - time.monotonic()))):
                    return
            if time.monotonic() >= poll_at:
                self._poll_cancellations()
                soonest, latest = _POLL_SECONDS
                poll_at = time.monotonic() + min(max(_POLL_SECONDS_EACH * len(self._open), soonest), latest)

    def _deliver(self, exchange: Exchange | None) -> bool:
        """Updates that piled up go out as one response."""
        if exchange is None:
            return False
        updates: list[Update] = []
        while exchange.updates and not (updates and updates[-1].final):
            updates.append(exchange.updates.popleft())
        if updates and exchange in self._open:
            try:
                self._send(exchange, updates)
            except Exception as error:
                log.exception("A response could not be sent")
                if exchange.cancel:
                    exchange.cancel()
                with contextlib.suppress(Exception):
                    failure = InternalError(f"the response could not be sent ({type(error).__name__})")
                    self._finish(exchange, error_response(failure, exchange.id))
        return True

    def _send(self, exchange: Exchange, updates: list[Update]) -> None:
        last = updates[-1]
        if last.error or last.cancelled:
            self._finish(exchange, error_response(last.error, exchange.id))
        elif last.final:
            self._finish(exchange, response(exchange.tensors(updates), exchange.wanted))
        else:
            exchange.sender.send(response(exchange.tensors(updates), exchange.wanted))

    def _finish(self, exchange: Exchange, final: Any) -> None:
        """FINAL frees what `is_cancelled` reads, and a sender that is kept would keep the model loaded."""
        self._open.discard(exchange)
        sender, exchange.sender, exchange.cancel = exchange.sender, None, None
        sender.send(final, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _poll_cancellations(self) -> None:
        for exchange in list(self._open):
            try:
                if (cancel := exchange.cancel) and exchange.sender.is_cancelled():
                    exchange.cancel = None
                    cancel()
            except Exception:
                log.exception("A request's cancellation could not be read")
