"""The one thread that sends responses. `send` and `is_cancelled` block, so the engine's never calls them."""

import contextlib
import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from bulkhead.errors import Failure, InternalError, RenderError, RequestError, ServerError
from bulkhead.protocol.request import Update
from bulkhead.server.tensors import Tensors

log = logging.getLogger(__name__)

_POLL_SECONDS = (0.05, 1.0)
_POLL_SECONDS_EACH = 0.006
"""Steps grow with the batch, and so does the time between looks for cancellations, within those bounds."""


class Channel(Protocol):
    """The way back to whoever made a request."""

    def send(self, responses: Sequence[Tensors], final: bool) -> None: ...

    def fail(self, error: Failure | None) -> None:
        """None is a cancellation."""

    def is_cancelled(self) -> bool: ...


@dataclass(frozen=True)
class Built(Update):
    """An update that brings its responses with it."""

    responses: Sequence[Tensors] = ()


class OpenRequest:
    """One request, from `execute` to its final response. Any thread may give it updates."""

    def __init__(self, request_id: str, wake: Callable[["OpenRequest"], None]) -> None:
        self.id = request_id
        self.arrived = time.monotonic()
        self.stream = False
        self.responses: Callable[[Sequence[Update]], Sequence[Tensors]] = _as_built
        self.cancel: Callable[[], None] | None = None
        """Set once there is work to cancel."""
        self.abandoned = False
        self.updates: deque[Update] = deque()
        self._wake = wake

    def emit(self, update: Update) -> None:
        self.updates.append(update)
        if self.stream or update.final:
            self._wake(self)

    def fail(self, error: Failure) -> None:
        self.emit(Update(final=True, error=error))

    def abandon(self) -> None:
        """If `cancel` is not set yet, the outbox calls it later."""
        self.abandoned = True
        if cancel := self.cancel:
            self.cancel = None
            cancel()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Whatever is raised inside ends this request alone."""
        try:
            yield
        except (RenderError, ServerError) as error:
            self.fail(error)
        except Exception as error:
            log.exception("A request could not be read")
            self.fail(InternalError(f"the request could not be read ({type(error).__name__})"))


class Outbox:
    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()
        """By the prefix of their tier."""
        self.cancellations = 0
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

    def cancel_by_id(self, order: OpenRequest) -> None:
        """Cancel the open requests that have `order`'s id, and answer `order` with one empty response."""
        if not order.id:
            raise RequestError("stop needs the id of the request to stop")
        for request in list(self._open):
            if request.id == order.id and request is not order:
                request.abandon()
        order.emit(Built(final=True, responses=[{}]))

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

    def _deliver(self, request: OpenRequest | None) -> bool:
        """Updates that piled up go out together."""
        if request is None:
            return False
        updates: list[Update] = []
        while request.updates and not (updates and updates[-1].final):
            updates.append(request.updates.popleft())
        if not updates or not (channel := self._open.get(request)):
            return True
        last = updates[-1]
        try:
            if last.error or last.cancelled:
                self._fail(request, channel, last.error)
                return True
            if last.final:
                self._forget(request)
            channel.send(request.responses(updates), last.final)
        except Exception as error:
            log.exception("A response could not be sent")
            request.abandon()
            with contextlib.suppress(Exception):
                self._fail(request, channel, InternalError(f"the response could not be sent ({type(error).__name__})"))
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
        request.cancel = None

    def _poll_cancellations(self) -> None:
        """Only of open requests: the final response frees what Triton's `is_cancelled` reads."""
        for request in list(self._open):
            try:
                if request.cancel and (request.abandoned or self._open[request].is_cancelled()):
                    request.abandon()
            except Exception:
                log.exception("A request's cancellation could not be read")


def _as_built(updates: Sequence[Update]) -> list[Tensors]:
    return [tensors for update in updates if isinstance(update, Built) for tensors in update.responses]
