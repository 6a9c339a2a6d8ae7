"""The one thread that sends responses. `send` and `is_cancelled` block, so the engine's never calls them."""

import contextlib
import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from bulkhead.errors import Failure
from bulkhead.server.open_request import OpenRequest, as_failure
from bulkhead.server.stopping import StopOrder
from bulkhead.server.tensors import RequestInputs, Sender, Tensors

log = logging.getLogger(__name__)

_POLL_SECONDS = (0.05, 1.0)
_POLL_SECONDS_EACH = 0.006
"""Steps grow with the batch, and so does the time between looks for cancellations, within those bounds."""
_POLL_BATCH = 16


class Channel(Protocol):
    """The way back to whoever made a request."""

    def send(self, responses: Sequence[Tensors], final: bool) -> None: ...

    def fail(self, error: Failure | None) -> None:
        """None is a cancellation."""

    def is_cancelled(self) -> bool: ...


class Outbox:
    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()
        """By the prefix of their tier."""
        self.cancellations = 0
        self.left_calls: deque[str] = deque(maxlen=1024)
        """The latest calls whose clients left. An ensemble may still send their requests on."""
        self._open: dict[OpenRequest, Channel] = {}
        self._woken: queue.SimpleQueue[OpenRequest | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._open)

    def open(self, channel: Channel, request_id: str = "") -> OpenRequest:
        request = OpenRequest(request_id, self._woken.put)
        self._open[request] = channel
        return request

    def open_all(self, incoming: Sequence[Any], accept: Callable[[RequestInputs, OpenRequest], None]) -> None:
        """Copy each of Triton's requests, and give it to `accept`. Whatever that raises ends that request alone."""
        for each in incoming:
            sender = Sender(each)
            request = self.open(sender, sender.request_id)
            with request.guard():
                accept(RequestInputs.of(each), request)

    def stop(self, order: StopOrder) -> None:
        if order.left_call:
            self.left_calls.append(order.left_call)
        for request in list(self._open):
            if request.owner and request.owner.gave(order):
                request.cancel()

    def close(self) -> None:
        """After everything that was emitted so far has been sent."""
        self._woken.put(None)
        self._thread.join()

    def _run(self) -> None:
        poll_at = 0.0
        unpolled: list[OpenRequest] = []
        while True:
            with contextlib.suppress(queue.Empty):
                if not self._deliver(self._woken.get(timeout=0 if unpolled else max(0, poll_at - time.monotonic()))):
                    return
            if unpolled:  # a few at a time, so that a flood of open requests delays no response
                self._poll_cancellations(unpolled[-_POLL_BATCH:])
                del unpolled[-_POLL_BATCH:]
            elif time.monotonic() >= poll_at:
                unpolled = list(self._open)
                soonest, latest = _POLL_SECONDS
                poll_at = time.monotonic() + min(max(_POLL_SECONDS_EACH * len(unpolled), soonest), latest)

    def _deliver(self, request: OpenRequest | None) -> bool:
        """Updates that piled up go out together."""
        if request is None:
            return False
        updates = request.take_updates()
        if not updates or not (channel := self._open.get(request)):
            return True
        last = updates[-1]
        try:
            if last.error or last.cancelled:  # unsent text is dropped: a first response would fix the HTTP status
                self._fail(request, channel, last.error)
                return True
            responses = request.responses(updates)
            if last.final:
                self._forget(request)
            if responses:
                channel.send(responses, last.final)
        except BaseException as error:  # a panic in a Rust library is no Exception
            request.cancel()
            with contextlib.suppress(Exception):
                self._fail(request, channel, as_failure(error, "the response could not be sent"))
        return True

    def _fail(self, request: OpenRequest, channel: Channel, error: Failure | None) -> None:
        self._forget(request)
        if error:
            self.failures[error.prefix] += 1
        else:
            self.cancellations += 1
        channel.fail(error)

    def _forget(self, request: OpenRequest) -> None:
        self._open.pop(request, None)
        request.release()

    def _poll_cancellations(self, requests: list[OpenRequest]) -> None:
        """Only of open requests: the final response frees what Triton's `is_cancelled` reads."""
        for request in requests:
            try:
                if not request.cancelled and (channel := self._open.get(request)) and channel.is_cancelled():
                    request.cancel()
            except Exception:
                log.exception("A request's cancellation could not be read")
