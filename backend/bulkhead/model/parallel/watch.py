"""The leader listens to each other rank on a thread of its own, and so learns of a loss even while a step is stuck."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

from bulkhead.config.settings import Settings
from bulkhead.model.parallel.channel import Report, StepReport
from bulkhead.model.runner import DeviceLostError

log = logging.getLogger(__name__)

_FROZEN_SECONDS = 10
"""A rank that is silent for this long, or for half of `step_timeout_seconds`, is frozen."""
_FROZEN_WHILE_LOADING_SECONDS = 120
_TICK_SECONDS = 0.25


class Watch:
    def __init__(self, settings: Settings, on_lost: Callable[[str], None]) -> None:
        self._frozen_seconds = min(_FROZEN_SECONDS, (settings.step_timeout_seconds or 2 * _FROZEN_SECONDS) / 2)
        self._kind = "pipeline" if settings.pipeline_parallel_size > 1 else "tensor"
        self._on_lost = on_lost
        self._changed = threading.Condition()
        self._fault: str | None = None
        self._closed = False
        self._progress: dict[int, Report] = {}
        self._steps: dict[int, deque[StepReport]] = {}

    def add(self, number: int, connection: Connection) -> None:
        self._progress[number], self._steps[number] = Report.ALIVE, deque()
        threading.Thread(target=self._watch, args=[number, connection], name="rank", daemon=True).start()

    def await_all(self, progress: Report) -> None:
        self._await(lambda: all(each.value >= progress.value for each in self._progress.values()))

    def await_step(self, numbers: Sequence[int]) -> Exception | None:
        """Until those ranks have reported on the oldest step in flight. Returns what the earliest stage raised."""
        self._await(lambda: all(self._steps[number] for number in numbers))
        errors = [self._steps[number].popleft().error for number in reversed(numbers)]
        return next(filter(None, errors), None)

    def coming_fault(self) -> str | None:
        """After an error here, whose cause may be a loss that is about to be noticed."""
        with self._changed:
            self._changed.wait_for(lambda: self._fault or self._closed, 4 * _TICK_SECONDS)
        return self._fault

    def close(self) -> bool:
        """False if it was closed already."""
        with self._changed:
            was_open, self._closed = not self._closed, True
            self._changed.notify_all()
        return was_open

    def _await(self, has_come: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._fault or self._closed or has_come())
        if self._fault or self._closed:
            raise DeviceLostError(self._fault or "the ranks have been stopped")

    def _watch(self, number: int, connection: Connection) -> None:
        trouble = self._listen(number, connection)
        with self._changed:
            if self._closed or self._fault:
                return
            self._fault = f"{self._kind}-parallel rank {number} {trouble}"
            self._changed.notify_all()
        log.error("The %s", self._fault)
        self._on_lost(self._fault)

    def _listen(self, number: int, connection: Connection) -> str:
        """Until the rank is lost. It counts its own ticks, so that a pause of the whole machine is no freeze."""
        silent = 0.0
        while silent < (
            self._frozen_seconds if self._progress[number] is Report.READY else _FROZEN_WHILE_LOADING_SECONDS
        ):
            try:
                report = connection.recv() if connection.poll(_TICK_SECONDS) else None
            except (EOFError, OSError):
                return "died"
            if isinstance(report, str):
                return f"failed ({report})"
            silent = 0 if report else silent + _TICK_SECONDS
            if report not in (None, Report.ALIVE):
                self._note(number, report)
        return f"has not answered for {silent:g} s"

    def _note(self, number: int, report: Report | StepReport) -> None:
        with self._changed:
            if isinstance(report, StepReport):
                self._steps[number].append(report)
            else:
                self._progress[number] = report
            self._changed.notify_all()
