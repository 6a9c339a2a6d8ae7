"""Notices that the engine's thread has stopped beating."""

import threading
from collections.abc import Callable

_TICK_SECONDS = 0.25


class Watchdog:
    def __init__(self, timeout: float, on_timeout: Callable[[], None]) -> None:
        self._timeout = timeout
        self._on_timeout = on_timeout
        self._silent_ticks = 0
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def beat(self) -> None:
        self._silent_ticks = 0

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        """It counts its own ticks and not the clock, so that a pause of the whole process is no hang."""
        while not self._closed.wait(_TICK_SECONDS):
            self._silent_ticks += 1
            if (self._silent_ticks - 1) * _TICK_SECONDS >= self._timeout:
                self._on_timeout()
                return
