"""The leader's side: it starts or admits the other ranks, and sends them each step."""

import logging
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import distributed

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError, first_line
from bulkhead.model.architecture import Architecture
from bulkhead.model.batch import Batch
from bulkhead.model.loading import load_runner, make_builder, ranks_of
from bulkhead.model.parallel import follower, group
from bulkhead.model.parallel.channel import Assignment, Channel, Order, Report, interface_of, listen
from bulkhead.model.parallel.pipeline import Stage
from bulkhead.model.parallel.planning import share_of
from bulkhead.model.parallel.remote import accept_ranks
from bulkhead.model.parallel.watch import Watch
from bulkhead.model.runner import AdapterHost, DeviceLostError, Forward, Tower
from bulkhead_render.child import PythonChild

log = logging.getLogger(__name__)


class ParallelRunner:
    """With several stages it is a `Pipeline`. Without, each call runs on all ranks."""

    def __init__(self, settings: Settings, device_id: int, whole: Architecture) -> None:
        self.tower: Tower | None = None
        self.adapters: AdapterHost | None = None
        self.on_lost: Callable[[str], None] = lambda reason: None
        self._ranks, *neighbours = ranks_of(settings, device_id)
        architecture = share_of(settings.model, whole, self._ranks)
        # The ranks exchange tensors, so no machine may choose a device or a dtype of its own.
        dtype = make_builder(settings, architecture, self._ranks.device).dtype
        settings = settings.model_copy(
            update={"device": self._ranks.device.type, "dtype": str(dtype).removeprefix("torch.")}
        )
        interface = interface_of(settings)
        self._watch = Watch(settings, self._lose)
        self._folder = tempfile.TemporaryDirectory(prefix="bulkhead-ranks-")
        self._children = [PythonChild(follower.__name__) for _ in neighbours]
        self._channels = [Channel(child.socket) for child in self._children]
        if self._children:
            log.info("The other ranks' process ids: %s", ", ".join(str(each.process.pid) for each in self._children))
        try:
            if settings.nnodes > 1:
                self._channels += accept_ranks(settings, settings.world_size - self._ranks.on_machine)
            store, meeting = self._open_store(settings)
            for number, channel in enumerate(self._channels, 1):
                self._watch.add(number, channel.connection)
                channel.connection.send(Assignment(settings, number, meeting, device_id))
            self._watch.await_all(Report.JOINING)
            self._ranks = group.join(self._ranks, store, interface)
            architecture = replace(architecture, ranks=self._ranks)
            self._runner = load_runner(settings, device_id, architecture)
            self._watch.await_all(Report.READY)
        except BaseException as error:
            fault = None if isinstance(error, ConfigError) else self._watch.coming_fault()
            self.close()
            if fault:
                raise ConfigError(f"cannot load {settings.model!r}: {fault}") from error
            raise
        self._stage = Stage(self._runner, architecture, dtype)
        self.capacity = replace(self._runner.capacity, stages=self._ranks.stages)
        if architecture.stage:
            log.info("The last stage has layers %d to %d", architecture.stage[0], architecture.stage[-1])

    def send_ahead(self, copies: Sequence[tuple[int, int]], batch: Batch | None) -> None:
        with self._with_other_ranks():
            message = pickle.dumps(Order(list(copies), batch and batch.without_outputs()))
            for channel in reversed(self._channels):  # the first stage first
                channel.connection.send_bytes(message)

    def copy_block(self, source: int, target: int) -> None:
        if self._ranks.stages == 1:
            self.send_ahead([(source, target)], None)
        with self._with_other_ranks():
            self._runner.copy_block(source, target)

    def forward(self, batch: Batch) -> Forward:
        """A stage of one rank can fail in a step and go on. In a stage of several, the others would wait for ever."""
        if self._ranks.stages == 1:
            self.send_ahead([], batch)
        with self._with_other_ranks():
            failure = self._watch.await_step(range(self._ranks.size, self._ranks.world_size))
            received = self._stage.receive(batch)
            if self._ranks.size > 1:
                return self._stage.run(batch, received)
        if failure:
            raise failure
        return self._stage.run(batch, received)

    def close(self) -> None:
        """Any thread may call it. It also frees a step that waits for another rank."""
        if not self._watch.close():
            return
        for channel in self._channels:
            channel.cut()
        for child in self._children:
            child.kill()
            child.process.wait()
        group.leave(self._ranks)
        self._folder.cleanup()

    def _open_store(self, settings: Settings) -> tuple[Any, str | int]:
        if settings.nnodes == 1:
            file = str(Path(self._folder.name, "store"))
            return distributed.FileStore(file, settings.world_size), file
        # On a socket of ours, since the store's own would listen on every interface.
        host = settings.master_addr
        server = listen(host, 0)
        port = server.getsockname()[1]
        store = distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return store, port

    def _lose(self, fault: str) -> None:
        self.on_lost(fault)
        self.close()

    @contextmanager
    def _with_other_ranks(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if fault := self._watch.coming_fault():
                raise DeviceLostError(fault) from None
            raise DeviceLostError(f"rank 0 failed ({first_line(error)})") from error
