"""A rank other than the leader: it loads its share, and then runs whatever the leader orders."""

import logging
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import distributed

from bulkhead.errors import ConfigError, first_line
from bulkhead.model.batch import Batch
from bulkhead.model.loading import load_runner, load_share, place_rank
from bulkhead.model.parallel import group
from bulkhead.model.parallel.channel import Assignment, Channel, Order, Report, StepReport, interface_of
from bulkhead.model.parallel.pipeline import Stage
from bulkhead.model.parallel.ranks import Ranks
from bulkhead.model.runner import DeviceLostError

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.2


def main(leader: socket.socket) -> None:
    """For a rank on the leader's machine."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all, but open requests still drain
    logging.disable(logging.WARNING)  # the leader says the same
    Follower(Channel(leader)).serve()


class Follower:
    def __init__(self, channel: Channel, leader_host: str | None = None, device_id: int | None = None) -> None:
        """The last two are for a rank on another machine."""
        self._channel = channel
        self._leader_host = leader_host
        self._device_id = device_id
        self._sending = threading.Lock()
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve(self) -> NoReturn:
        """It ends the process, with a failure, so that torchrun may start it again."""
        for task in (self._beat, self._read):
            threading.Thread(target=self._until_cut_off, args=[task], daemon=True).start()
        try:
            self._follow(self._messages.get())
        except Exception as error:
            log.error("This rank failed: %s", first_line(error), exc_info=not isinstance(error, ConfigError))
            self._report(f"{type(error).__name__}: {first_line(error)}")
        os._exit(1)

    def _follow(self, assignment: Assignment) -> NoReturn:
        settings, number, meeting, first_device = assignment
        ranks = place_rank(settings, number, first_device + number if self._device_id is None else self._device_id)
        architecture = load_share(settings, ranks)
        self._report(Report.JOINING)
        if isinstance(meeting, str):
            store: Any = distributed.FileStore(meeting, ranks.world_size)
        else:
            store = distributed.TCPStore(self._leader_host or settings.master_addr, meeting)
        interface = self._channel.interface if self._leader_host else interface_of(settings)
        architecture = replace(architecture, ranks=(ranks := group.join(ranks, store, interface)))
        runner = load_runner(settings, ranks.device.index or 0, architecture)
        stage = Stage(runner, architecture, getattr(torch, settings.dtype))
        self._report(Report.READY)
        log.info("Rank %d is ready, with layers %d to %d", number, architecture.layers[0], architecture.layers[-1])
        while True:
            order: Order = self._messages.get()
            for source, target in order.copies:
                runner.copy_block(source, target)
            if order.batch:
                self._step(stage, ranks, order.batch)

    def _step(self, stage: Stage, ranks: Ranks, batch: Batch) -> None:
        received, forward, failure = stage.receive(batch), None, None
        try:
            forward = stage.run(batch, received)
        except Exception as error:
            if ranks.size > 1 or isinstance(error, DeviceLostError):  # the stage's other ranks would wait for this one
                raise
            log.exception("A step failed")
            kind = MemoryError if isinstance(error, MemoryError) else RuntimeError
            failure = kind(f"on rank {ranks.number}: {type(error).__name__}: {first_line(error)}")
        if not ranks.in_last_stage:  # first, since NCCL's first send waits for the receiver, who waits for this
            self._report(StepReport(failure))
        stage.hand_on(batch, forward)

    def _report(self, message: Report | StepReport | str) -> None:
        with self._sending:
            self._channel.connection.send(message)

    def _beat(self) -> None:
        while True:
            self._report(Report.ALIVE)
            time.sleep(_BEAT_SECONDS)

    def _read(self) -> None:
        """On a thread of its own, or the leader could wait to send while this rank waits for it in a collective."""
        while not isinstance(message := self._channel.connection.recv(), str):
            self._messages.put(message)
        log.error("The server refused this rank: %s", message)

    @staticmethod
    def _until_cut_off(task: Callable[[], None]) -> None:
        try:
            task()
        except (EOFError, OSError):
            log.warning("The server has gone")
        os._exit(1)  # the main thread may be stuck in a collective
