"""Tries each new guide in a helper that holds no matchers, and remembers the verdict."""

import asyncio
import hashlib
import math
import pickle
import time
from collections import deque
from dataclasses import dataclass

from cachetools import LRUCache

from bulkhead.errors import BusyError, GuideError
from bulkhead.guides.helpers.isolation import CPU_SECONDS, Isolation
from bulkhead.guides.helpers.messages import Prepare, Prepared, Refused, Reply
from bulkhead.guides.helpers.process import Helper, Lost, Zygote
from bulkhead.guides.plan import Plan
from bulkhead_render.guide import Guide

DEADLINE_SECONDS = 18.0
"""Whatever the load, a guide is compiled or refused by then."""
_QUICK_SECONDS = 0.05
_QUICK_CHARACTERS = 64 << 10
_RETRY_SECONDS = 60.0


@dataclass
class Entry:
    key: bytes
    plan: Plan
    slow: bool
    """Its matchers belong in isolation."""
    debt: float = 0.0
    """The processor time that its masks took beyond their allowance."""


@dataclass
class _Refusal:
    reason: str
    expires: float = math.inf


class Planner:
    def __init__(self, zygote: Zygote, isolation: Isolation, cache_bytes: int) -> None:
        self.compile_seconds: deque[float] = deque(maxlen=4096)
        """For the metrics to take."""
        self._zygote = zygote
        self._isolation = isolation
        self._verdicts: LRUCache[bytes, Entry | _Refusal] = LRUCache(
            cache_bytes, lambda verdict: min(4096 + len(pickle.dumps(verdict)), cache_bytes)
        )
        self._underway: dict[bytes, asyncio.Task[Entry | _Refusal | BusyError]] = {}
        self._turn = asyncio.Lock()
        self._trial: Helper | None = None

    async def entry(self, guide: Guide) -> Entry:
        key = hashlib.blake2b(repr(guide).encode(), digest_size=16).digest()
        verdict: Entry | _Refusal | BusyError | None = self._verdicts.get(key)
        if not verdict or (isinstance(verdict, _Refusal) and verdict.expires < time.monotonic()):
            if key not in self._underway:
                self._underway[key] = asyncio.create_task(self._judge(Prepare(key, guide)))
            verdict = await asyncio.shield(self._underway[key])
        if isinstance(verdict, Entry):
            return verdict
        raise GuideError(verdict.reason) if isinstance(verdict, _Refusal) else verdict

    async def warm_up(self) -> None:
        async with self._turn:
            await self._trial_helper()

    async def _judge(self, order: Prepare) -> Entry | _Refusal | BusyError:
        started, kind = time.monotonic(), order.guide.kind.replace("_", " ")
        reply: Reply | Lost
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                reply = await self._prepare(order)
        except TimeoutError:
            if not self._isolation.holds(order.key):
                return BusyError("too many slow guides are being compiled")
            reply = Lost("took too long")
            (await self._isolation.helper(order.key)).end(str(reply))
        finally:
            del self._underway[order.key]
        self.compile_seconds.append(time.monotonic() - started)

        verdict: Entry | _Refusal
        if isinstance(reply, Prepared):
            verdict = Entry(order.key, reply.plan, slow=reply.compile_seconds > _QUICK_SECONDS)
        elif isinstance(reply, Refused):
            verdict = _Refusal(reply.reason)
        else:  # it may have been the load, or bad luck
            limits = (
                f"the limits are {CPU_SECONDS:g} s of processor time, {DEADLINE_SECONDS:g} s in all and guide_memory_mb"
            )
            verdict = _Refusal(f"compiling the {kind} {reply}; {limits}", time.monotonic() + _RETRY_SECONDS)
        if not (isinstance(verdict, Entry) and verdict.slow):
            self._isolation.release(order.key)
        self._verdicts[order.key] = verdict
        return verdict

    async def _prepare(self, order: Prepare) -> Reply | Lost:
        """A helper may be lost through no fault of the guide's, so the guide gets a second one."""
        reply: Reply | Lost | None = None
        if len(order.guide.source) <= _QUICK_CHARACTERS and (first := await self._try_quickly(order)):
            reply = await first
        for _ in range(1 if reply else 2):
            if not reply or (isinstance(reply, Lost) and str(reply) != "took too long"):
                reply = await _call(await self._isolation.helper(order.key), order)
        return reply or Lost("crashed")

    async def _try_quickly(self, order: Prepare) -> asyncio.Future[Reply | Lost] | None:
        """Work that proves slow goes on at low priority, and the guides behind it get a new helper."""
        async with self._turn:
            helper = await self._trial_helper()
            reply = _call(helper, order)
            while not reply.done() and helper.spent <= _QUICK_SECONDS:
                await asyncio.wait([reply], timeout=0.025)
            if not reply.done():
                self._trial = None
                if not self._isolation.adopt(order.key, helper):
                    helper.end()
                    return None
            return reply

    async def _trial_helper(self) -> Helper:
        if not self._trial or not self._trial.alive:
            self._trial = await self._zygote.fork()
        return self._trial


def _call(helper: Helper, order: Prepare) -> asyncio.Future[Reply | Lost]:
    future: asyncio.Future[Reply | Lost] = asyncio.get_running_loop().create_future()
    helper.send(order, lambda reply: None if future.done() else future.set_result(reply))
    return future
