"""Starting, watching and ending helper processes. Everything here runs on the pool's event loop."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import socket
import time
from collections.abc import Callable
from enum import Enum

import psutil

from bulkhead.fairness.queue import Flow
from bulkhead.fairness.tenant import Tenant
from bulkhead.guides.helper.messages import CheckAnswer, Close, Envelope, HelperReply, Order, Prepare, Setup
from bulkhead.system import memory_file
from bulkhead_render.child import PythonChild

log = logging.getLogger(__name__)

FROZEN_SECONDS = 1.5
"""A helper that owes a reply, and has neither run nor tried to for this long, is frozen."""
SLOW_NICENESS = 15
"""About 3% of a contended core. Idle priority would starve a heavy but honest guide for as long as the load lasts."""
_START_SECONDS = 120
_POLL_SECONDS = 0.025


class Lost(Enum):
    """In place of the replies of a helper that ended."""

    CRASHED = "crashed"
    FROZE = "froze"
    TOO_SLOW = "took too long"
    EVICTED = "was ended"
    """Through no fault of its work."""


Callback = Callable[[HelperReply | Lost, float], None]
"""Takes an order's reply, and the processor time that the order took."""


def flow_of(tenant: Tenant, in_debt: bool = False, turn: int = 0) -> Flow:
    """Whose turn an order takes in its helper.

    Guides that are on their way to being slow share one turn, which also protects a client of the same tenant.
    """
    return tenant.key, tenant.user, in_debt, turn


class Helper:
    def __init__(self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.alive = True
        self.cpu_limit = float("inf")
        """Seconds of processor time for one order."""
        self.answers = 0
        """How many matchers it holds."""
        self._process = psutil.Process(pid)
        self._first_bytes = self._process.memory_info().rss
        self._writer = writer
        self._orders: list[Envelope] = []
        self._order_numbers = itertools.count(-1, -1)
        self._owed: dict[int, Callback] = {}
        self._replies = 0
        self._spent = 0.0
        self._owing = asyncio.Event()
        self._tasks = [asyncio.create_task(self._read(reader)), asyncio.create_task(self._watch())]

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def idle(self) -> bool:
        return not self._owed and not self.answers

    @property
    def spent(self) -> float:
        """About how much processor time the current order has taken."""
        return self._spent

    def cpu_seconds(self) -> float:
        """In all its life. Raises psutil.Error if it is gone."""
        times = self._process.cpu_times()
        return float(times.user + times.system)

    def grown_bytes(self) -> int:
        try:
            return int(self._process.memory_info().rss - self._first_bytes)
        except psutil.Error:
            return 0

    def ask(self, order: Prepare | CheckAnswer, flow: Flow) -> asyncio.Future[HelperReply | Lost]:
        """For an order that belongs to no open answer."""
        future: asyncio.Future[HelperReply | Lost] = asyncio.get_running_loop().create_future()

        def on_reply(reply: HelperReply | Lost, _: float) -> None:
            if not future.done():
                future.set_result(reply)

        self.send(next(self._order_numbers), flow, order, on_reply)
        return future

    def close_answer(self, slot: int) -> None:
        self.send(slot, (), Close(), None)

    def send(self, number: int, flow: Flow, order: Order, callback: Callback | None) -> None:
        """Orders given in one turn of the event loop travel together."""
        if not self.alive:
            if callback:
                asyncio.get_running_loop().call_soon(callback, Lost.CRASHED, 0)
            return
        if not self._orders:
            asyncio.get_running_loop().call_soon(self._flush)
        self._orders.append((number, flow, order))
        if callback:
            self._owed[number] = callback

    def demote(self) -> None:
        """For good: an unprivileged process cannot be given its priority back."""
        with contextlib.suppress(psutil.Error):
            self._process.nice(max(SLOW_NICENESS, self._process.nice()))

    def end(self, how: Lost = Lost.EVICTED) -> None:
        if not self.alive:
            return
        self.alive = False
        with contextlib.suppress(psutil.Error):
            self._process.kill()
        self._writer.transport.abort()
        for task in self._tasks:
            task.cancel()
        owed, self._owed = self._owed, {}
        if owed and how is not Lost.EVICTED:
            log.warning("A guide helper %s with %d orders open", how.value, len(owed))
        for callback in owed.values():
            callback(how, 0)

    def _flush(self) -> None:
        orders, self._orders = self._orders, []
        if self.alive:
            payload = pickle.dumps(orders)
            self._writer.write(len(payload).to_bytes(4) + payload)  # as multiprocessing's connections frame it
            self._owing.set()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                size = int.from_bytes(await reader.readexactly(4))
                receipts = pickle.loads(await reader.readexactly(size))
                self._replies, self._spent = self._replies + 1, 0.0
                for number, seconds, reply in receipts:
                    if self.alive:
                        self._owed.pop(number)(reply, seconds)
        self.end(Lost.CRASHED)

    async def _watch(self) -> None:
        """Budgets count processor time, so that a busy machine does not make a guide guilty."""
        with contextlib.suppress(psutil.Error):
            while True:
                await self._owing.wait()
                replies = self._replies
                await asyncio.sleep(_POLL_SECONDS)
                if not self._owed:
                    self._owing.clear()
                elif replies == self._replies:
                    await self._watch_one_order()
        self.end(Lost.CRASHED)

    async def _watch_one_order(self) -> None:
        replies, start, active = self._replies, self.cpu_seconds(), time.monotonic()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if replies != self._replies:
                return
            spent = self.cpu_seconds() - start
            if spent > self._spent or self._process.status() == psutil.STATUS_RUNNING:
                self._spent, active = spent, time.monotonic()
            if spent > self.cpu_limit:
                self.end(Lost.TOO_SLOW)
            elif time.monotonic() - active > FROZEN_SECONDS:
                self.end(Lost.FROZE)


def start_zygote(compiler: str = Setup.compiler) -> PythonChild:
    """It imports the compiler, and then waits for a `Zygote` to set it up."""
    # A fork copies no threads, so no library may start any.
    single = {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    return PythonChild(
        "bulkhead.guides.helper.zygote", compiler, env=os.environ | single | {"CUDA_VISIBLE_DEVICES": ""}
    )


class Zygote:
    """Forks helpers on demand, and is itself replaced if it dies or freezes."""

    def __init__(self, setup: Setup, shared_descriptor: int, child: PythonChild | None = None) -> None:
        """`child` is one that `start_zygote` has begun already."""
        self._setup = setup
        self._shared_descriptor = shared_descriptor
        self._started: asyncio.Task[socket.socket] | None = None
        self._child = child

    async def fork(self) -> Helper:
        """Raises OSError if no helper can be had."""
        for _ in range(3):
            if not self._started:
                self._started = asyncio.create_task(self._start())
            started = self._started
            try:
                return await self._fork(await asyncio.shield(started))
            except (OSError, EOFError, psutil.Error) as error:
                failure = error
                if started is self._started:
                    log.warning("The guide helpers' parent is gone or frozen (%r); starting another", error)
                    self.close()
        raise OSError(f"no guide helper could be started ({failure!r})")

    def close(self) -> None:
        """The helpers die with it."""
        if self._child:
            self._child.kill()
            self._child.process.wait()
        self._child = self._started = None

    async def _start(self) -> socket.socket:
        self._child = self._child or start_zygote(self._setup.compiler)
        control = self._child.socket
        with open(memory_file("setup"), "w+b") as setup:
            pickle.dump(self._setup, setup)
            setup.seek(0)
            socket.send_fds(control, [b"s"], [setup.fileno(), self._shared_descriptor])
        control.setblocking(False)
        if not await asyncio.wait_for(asyncio.get_running_loop().sock_recv(control, 16), _START_SECONDS):
            raise OSError("it exited while starting")
        return control

    async def _fork(self, control: socket.socket) -> Helper:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(control, [b"f"], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            pid = int.from_bytes(await asyncio.wait_for(reader.readexactly(4), 2 * FROZEN_SECONDS))
            return Helper(pid, reader, writer)
        except BaseException:
            writer.transport.abort()
            raise
