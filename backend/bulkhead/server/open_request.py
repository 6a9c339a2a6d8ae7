"""One request, from `execute` to its final response."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from bulkhead.errors import Failure, InternalError, RenderError, ServerError
from bulkhead.protocol.request import Update
from bulkhead.protocol.timing import Timeline
from bulkhead.server.stopping import Owner
from bulkhead.server.tensors import Tensors

log = logging.getLogger(__name__)


class Responder(Protocol):
    """Turns updates into responses, on the outbox's thread."""

    def add(self, updates: Sequence[Update]) -> None: ...

    def take(self, final: bool) -> Sequence[Tensors]:
        """The responses for what was added since the last time."""


@dataclass
class Built(Update):
    """An update that brings its responses with it."""

    responses: Sequence[Tensors] = ()


class _BuiltResponder:
    def __init__(self) -> None:
        self._responses: list[Tensors] = []

    def add(self, updates: Sequence[Update]) -> None:
        self._responses += [tensors for update in updates if isinstance(update, Built) for tensors in update.responses]

    def take(self, final: bool) -> Sequence[Tensors]:
        responses, self._responses = self._responses, []
        return responses


class OpenRequest:
    """Any thread may give it updates. The first that is final ends it, and later ones are dropped."""

    def __init__(self, request_id: str, wake: Callable[["OpenRequest"], None]) -> None:
        self.id = request_id
        self.timeline = Timeline()
        self.cancelled = False
        self.owner: Owner | None = None
        """None for one that no order can stop."""
        self._wake = wake
        self._updates: deque[Update] = deque()
        self._responder: Responder = _BuiltResponder()
        self._stream = True
        self._abort: Callable[[], None] | None = None

    def respond_with(self, responder: Responder, stream: bool) -> None:
        """Before the first update. Without it, updates must be `Built`."""
        self._responder, self._stream = responder, stream

    def on_cancel(self, abort: Callable[[], None]) -> None:
        """`abort` ends the work behind this request, which then gives the final update. It may be called twice."""
        self._abort = abort
        if self.cancelled:
            abort()

    def emit(self, update: Update) -> None:
        self._updates.append(update)
        # Logprobs are written as they come, also for a whole answer: see `protocol.json_text`.
        if self._stream or update.final or any(output.logprobs for output in update.outputs):
            self._wake(self)

    def fail(self, error: BaseException) -> None:
        self.emit(Update(final=True, error=as_failure(error, "the request could not be read")))

    def cancel(self) -> None:
        self.cancelled = True
        if abort := self._abort:
            abort()
        else:
            self.emit(Update(final=True, cancelled=True))

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Whatever is raised inside ends this request alone."""
        try:
            yield
        except BaseException as error:  # a panic in a Rust library is no Exception
            self.fail(error)

    def take_updates(self) -> list[Update]:
        """For the outbox: those that have piled up, as far as the first final one."""
        updates: list[Update] = []
        while self._updates and not (updates and updates[-1].final):
            updates.append(self._updates.popleft())
        return updates

    def responses(self, updates: Sequence[Update]) -> Sequence[Tensors]:
        self._responder.add(updates)
        return self._responder.take(updates[-1].final) if self._stream or updates[-1].final else ()

    def release(self) -> None:
        """The work refers back to this request, so both would otherwise stay until a garbage collection."""
        self._abort, self._responder = None, _BuiltResponder()


def as_failure(error: BaseException, what: str) -> Failure:
    if isinstance(error, RenderError | ServerError):
        return error
    log.error("An internal error: %s", what, exc_info=error)
    return InternalError(f"{what} ({type(error).__name__})")
