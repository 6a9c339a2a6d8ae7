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
from bulkhead.guides.helper.messages import HelperReply, Prepare, Prepared, Refused
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.pool.process import Helper, Lost, Zygote
from bulkhead.guides.pool.slow_helpers import CPU_SECONDS, SlowHelpers
from bulkhead_render.guide import Guide

DEADLINE_SECONDS = 18.0
"""Whatever the load, a guide is compiled or refused by then."""
_QUICK_SECONDS = 0.05
_QUICK_CHARACTERS = 64 << 10
_RETRY_SECONDS = 60.0


@dataclass
class CachedGuide:
    key: bytes
    plan: GuidePlan
    slow: bool
    """Its matchers belong in isolation."""
    debt: float = 0.0
    """The processor time that its masks took beyond their allowance."""


@dataclass
class _Refusal:
    reason: str
    expires: float = math.inf


class CompileCache:
    def __init__(self, zygote: Zygote, isolation: SlowHelpers, cache_bytes: int) -> None:
        self.compile_seconds: deque[float] = deque(maxlen=4096)
        """For the metrics to take."""
        self._zygote = zygote
        self._isolation = isolation
        self._verdicts: LRUCache[bytes, CachedGuide | _Refusal] = LRUCache(
            cache_bytes, lambda verdict: min(4096 + len(pickle.dumps(verdict)), cache_bytes)
        )
        self._underway: dict[bytes, asyncio.Task[CachedGuide | _Refusal | BusyError]] = {}
        self._turn = asyncio.Lock()
        self._trial: Helper | None = None

    async def entry(self, guide: Guide) -> CachedGuide:
        key = hashlib.blake2b(repr(guide).encode(), digest_size=16).digest()
        verdict: CachedGuide | _Refusal | BusyError | None = self._verdicts.get(key)
        if not verdict or (isinstance(verdict, _Refusal) and verdict.expires < time.monotonic()):
            if key not in self._underway:
                self._underway[key] = asyncio.create_task(self._judge(Prepare(key, guide)))
            verdict = await asyncio.shield(self._underway[key])
        if isinstance(verdict, CachedGuide):
            return verdict
        raise GuideError(verdict.reason) if isinstance(verdict, _Refusal) else verdict

    async def warm_up(self) -> None:
        async with self._turn:
            await self._trial_helper()

    async def _judge(self, order: Prepare) -> CachedGuide | _Refusal | BusyError:
        started, kind = time.monotonic(), order.guide.kind.replace("_", " ")
        reply: HelperReply | Lost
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

        verdict: CachedGuide | _Refusal
        if isinstance(reply, Prepared):
            verdict = CachedGuide(order.key, reply.plan, slow=reply.compile_seconds > _QUICK_SECONDS)
        elif isinstance(reply, Refused):
            verdict = _Refusal(reply.reason)
        else:  # it may have been the load, or bad luck
            limits = (
                f"the limits are {CPU_SECONDS:g} s of processor time, {DEADLINE_SECONDS:g} s in all and guide_memory_mb"
            )
            verdict = _Refusal(f"compiling the {kind} {reply}; {limits}", time.monotonic() + _RETRY_SECONDS)
        if not (isinstance(verdict, CachedGuide) and verdict.slow):
            self._isolation.release(order.key)
        self._verdicts[order.key] = verdict
        return verdict

    async def _prepare(self, order: Prepare) -> HelperReply | Lost:
        """A helper may be lost through no fault of the guide's, so the guide gets a second one."""
        reply: HelperReply | Lost | None = None
        if len(order.guide.source) <= _QUICK_CHARACTERS and (first := await self._try_quickly(order)):
            reply = await first
        for _ in range(1 if reply else 2):
            if not reply or (isinstance(reply, Lost) and str(reply) != "took too long"):
                reply = await _call(await self._isolation.helper(order.key), order)
        return reply or Lost("crashed")

    async def _try_quickly(self, order: Prepare) -> asyncio.Future[HelperReply | Lost] | None:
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


def _call(helper: Helper, order: Prepare) -> asyncio.Future[HelperReply | Lost]:
    future: asyncio.Future[HelperReply | Lost] = asyncio.get_running_loop().create_future()
    helper.send(order, lambda reply: None if future.done() else future.set_result(reply))
    return future
