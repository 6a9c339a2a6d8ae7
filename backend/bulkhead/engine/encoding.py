"""One image on its way through the vision tower."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from bulkhead.model.batch import ImageFeatures
from bulkhead.model.runner import Tower


class _Abandoned(Exception):
    pass


class Encoding:
    """It has a thread of its own, which decodes the image at once, but runs the tower only inside `advance`."""

    def __init__(
        self, digest: bytes, prepare: Callable[[], Any], tower: Tower, on_prepared: Callable[[], None]
    ) -> None:
        self.digest = digest
        self.is_prepared = False
        self.features: ImageFeatures | None = None
        self.error: BaseException | None = None
        self._credit = 0.0
        self._grants: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._pauses: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=[prepare, tower, on_prepared], name="image", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self.features is not None or self.error is not None

    def advance(self, tokens: int) -> None:
        """Once it is prepared: do about the work of that many tokens."""
        if not self.has_ended:
            self._grants.put(tokens)
            self._pauses.get()

    def abandon(self) -> None:
        self._grants.put(None)

    def _run(self, prepare: Callable[[], Any], tower: Tower, on_prepared: Callable[[], None]) -> None:
        try:
            try:
                inputs = prepare()
            finally:
                self.is_prepared = True
                on_prepared()
                self._await_grant()
            self.features = tower.encode(inputs, self._pace)
        except _Abandoned:
            pass
        except BaseException as error:
            self.error = error
        self._pauses.put(None)

    def _pace(self, cost: float) -> None:
        while self._credit < cost:
            self._pauses.put(None)
            self._await_grant()
        self._credit -= cost

    def _await_grant(self) -> None:
        if (tokens := self._grants.get()) is None:
            raise _Abandoned
        self._credit += tokens
