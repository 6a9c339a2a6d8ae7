"""The first rank's side: it starts the other ranks, sends them each step, and watches them."""

import logging
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError, first_line
from bulkhead.model.architecture import Architecture
from bulkhead.model.batch import Batch
from bulkhead.model.loading import load_runner, ranks_of
from bulkhead.model.parallel import follower, group
from bulkhead.model.parallel.follower import Report
from bulkhead.model.parallel.planning import share_of
from bulkhead.model.runner import AdapterHost, DeviceLostError, Forward, Tower
from bulkhead_render.child import PythonChild

log = logging.getLogger(__name__)

FROZEN_SECONDS = 10
"""A rank that is silent for this long, or for half of `step_timeout_seconds`, is frozen."""
_FROZEN_WHILE_LOADING_SECONDS = 120
_TICK_SECONDS = 0.25


class ParallelRunner:
    """A step that fails on one rank leaves the others waiting for it, so any failure stops them all."""

    def __init__(self, settings: Settings, device_id: int, whole: Architecture) -> None:
        self.tower: Tower | None = None
        self.adapters: AdapterHost | None = None
        self.on_lost: Callable[[str], None] = lambda reason: None
        first, *others = ranks_of(settings, device_id)
        architecture = share_of(settings.model, whole, first)
        self._frozen_seconds = min(FROZEN_SECONDS, (settings.step_timeout_seconds or 2 * FROZEN_SECONDS) / 2)
        self._fault: str | None = None
        self._changed = threading.Condition()
        self._closed = False
        self._stages = {ranks.rank: Report.ALIVE for ranks in others}
        self._folder = tempfile.TemporaryDirectory(prefix="bulkhead-ranks-")
        self._children = [PythonChild(follower.__name__) for _ in others]
        self._connections = [Connection(os.dup(child.socket.fileno())) for child in self._children]
        log.info("The other ranks' process ids: %s", ", ".join(str(child.process.pid) for child in self._children))
        try:
            for ranks, connection in zip(others, self._connections, strict=True):
                threading.Thread(target=self._watch, args=[ranks.rank, connection], name="rank", daemon=True).start()
                connection.send((settings, ranks, self._folder.name))
            self._await(Report.JOINING)
            group.join(first, self._folder.name)
            self._runner = load_runner(settings, device_id, architecture)
            self._await(Report.READY)
        except BaseException as error:
            self.close()
            if self._fault and not isinstance(error, ConfigError):
                raise ConfigError(f"cannot load {settings.model!r}: {self._fault}") from error
            raise
        self.capacity = self._runner.capacity

    def copy_block(self, source: int, target: int) -> None:
        with self._on_all_ranks((source, target)):
            self._runner.copy_block(source, target)

    def forward(self, batch: Batch) -> Forward:
        with self._on_all_ranks(batch):
            return self._runner.forward(batch)

    def close(self) -> None:
        """Any thread may call it. It also frees a step that waits for another rank."""
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._changed.notify_all()
        for child in self._children:
            child.kill()
            child.process.wait()
        group.leave()
        self._folder.cleanup()

    @contextmanager
    def _on_all_ranks(self, order: Any) -> Iterator[None]:
        try:
            message = pickle.dumps(order)
            for connection in self._connections:
                connection.send_bytes(message)
            yield
        except Exception as error:
            with self._changed:  # the cause may be another rank's death, which its watcher is about to name
                self._changed.wait_for(lambda: self._fault or self._closed, 4 * _TICK_SECONDS)
            if self._fault:
                raise DeviceLostError(self._fault) from None
            raise DeviceLostError(f"rank 0 failed ({first_line(error)})") from error

    def _await(self, stage: Report) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._fault or min(r.value for r in self._stages.values()) >= stage.value)
        if self._fault:
            raise DeviceLostError(self._fault)

    def _watch(self, rank: int, connection: Connection) -> None:
        trouble = self._listen(rank, connection)
        with self._changed:
            if self._closed or self._fault:
                return
            self._fault = f"tensor-parallel rank {rank} {trouble}"
            self._changed.notify_all()
        log.error("The %s", self._fault)
        self.on_lost(self._fault)
        self.close()

    def _listen(self, rank: int, connection: Connection) -> str:
        """Until the rank is lost. It counts its own ticks, so that a pause of the whole machine is no freeze."""
        silent = 0.0
        while silent < (self._frozen_seconds if self._stages[rank] is Report.READY else _FROZEN_WHILE_LOADING_SECONDS):
            try:
                report = connection.recv() if connection.poll(_TICK_SECONDS) else None
            except (EOFError, OSError):
                return "died"
            if isinstance(report, str):
                return f"failed ({report})"
            silent = 0 if report else silent + _TICK_SECONDS
            if report in (Report.JOINING, Report.READY):
                with self._changed:
                    self._stages[rank] = report
                    self._changed.notify_all()
        return f"has not answered for {silent:g} s"
