"""Tries each new guide in a helper that holds no matchers, and remembers the outcome."""

import asyncio
import logging
import math
import pickle
import time
from collections import deque
from dataclasses import dataclass

from cachetools import LRUCache

from bulkhead.errors import BusyError, Failure, GuideError, InternalError
from bulkhead.fairness.queue import FairLock
from bulkhead.fairness.tenant import Tenant
from bulkhead.guides.helper.messages import Failed, HelperReply, Prepare, Prepared, Refused, Setup
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.pool.handles import MatcherHandle
from bulkhead.guides.pool.process import Helper, Lost, Zygote, flow_of
from bulkhead.guides.pool.slow_helpers import CPU_SECONDS, SlowHelpers

log = logging.getLogger(__name__)

DEADLINE_SECONDS = 18.0
"""Whatever the load, a guide is compiled or refused by then."""
SLOW_SECONDS = 300.0
"""After this long, a slow guide is judged again."""
_QUICK_SECONDS = 0.05
_QUICK_CHARACTERS = 64 << 10
_RETRY_SECONDS = 60.0


@dataclass
class CachedGuide:
    key: bytes
    plan: GuidePlan
    slow: bool = False
    """Its matchers belong in a slow helper."""
    debt: float = 0.0
    """The processor time that its masks took beyond their allowance."""
    expires: float = math.inf


@dataclass
class _CachedError:
    tier: type[Failure]
    reason: str
    expires: float = math.inf


class CompileCache:
    """Keeps each guide's plan, or its refusal. Compiled grammars cannot leave a helper, so each helper has its own."""

    def __init__(self, setup: Setup, zygote: Zygote, slow_helpers: SlowHelpers) -> None:
        self.compile_seconds: deque[float] = deque(maxlen=4096)
        """For the metrics to take."""
        self.slow_guides = 0
        self._zygote = zygote
        self._slow_helpers = slow_helpers
        self._quick_seconds = _QUICK_SECONDS * setup.time_scale
        limit = setup.cache_bytes // 4
        self._outcomes: LRUCache[bytes, CachedGuide | _CachedError] = LRUCache(
            limit, lambda outcome: min(4096 + len(pickle.dumps(outcome)), limit)
        )
        self._underway: dict[bytes, asyncio.Task[CachedGuide | _CachedError]] = {}
        self._turns = FairLock()
        self._trial: Helper | None = None

    async def get(self, matcher: MatcherHandle) -> CachedGuide:
        outcome = self._outcomes.get(key := matcher.key)
        if not outcome or outcome.expires <= time.monotonic():
            if key not in self._underway:
                order = Prepare(key, matcher.guide.shared())
                self._underway[key] = asyncio.create_task(self._compile(order, matcher.tenant))
            outcome = await asyncio.shield(self._underway[key])
        if isinstance(outcome, _CachedError):
            raise outcome.tier(outcome.reason)
        return outcome

    def mark_slow(self, guide: CachedGuide, why: str) -> None:
        if not guide.slow:
            guide.slow, guide.expires = True, time.monotonic() + SLOW_SECONDS
            self.slow_guides += 1
            log.info("The %s %s runs at low priority: %s", guide.plan.guide.kind, guide.key.hex()[:8], why)

    async def warm_up(self) -> None:
        async with self._turns.turn(Tenant()):
            await self._trial_helper()

    async def _compile(self, order: Prepare, tenant: Tenant) -> CachedGuide | _CachedError:
        started = time.monotonic()
        reply: HelperReply | Lost
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                reply = await self._prepare(order, tenant)
        except TimeoutError:
            if not self._slow_helpers.holds(order.key):
                return _CachedError(BusyError, "too many slow guides are being compiled")
            reply = Lost.TOO_SLOW
            (await self._slow_helpers.helper(order.key, tenant)).end(reply)
        finally:
            del self._underway[order.key]
        self.compile_seconds.append(time.monotonic() - started)
        outcome = self._outcome(order, reply)
        if not (isinstance(outcome, CachedGuide) and outcome.slow):
            self._slow_helpers.release(order.key)
        if not isinstance(reply, Failed):
            self._outcomes[order.key] = outcome
        return outcome

    def _outcome(self, order: Prepare, reply: HelperReply | Lost) -> CachedGuide | _CachedError:
        retry_at = time.monotonic() + _RETRY_SECONDS
        if isinstance(reply, Prepared):
            guide = CachedGuide(order.key, reply.plan)
            if reply.compile_seconds > self._quick_seconds:
                self.mark_slow(guide, f"compiling it took {reply.compile_seconds:.2f} s")
            return guide
        if isinstance(reply, Refused):
            return _CachedError(GuideError, reply.reason, math.inf if reply.lasting else retry_at)
        if isinstance(reply, Lost):  # it may have been the load, or bad luck
            kind = order.guide.kind.replace("_", " ")
            limits = f"{CPU_SECONDS:g} s of processor time, {DEADLINE_SECONDS:g} s in all and guide_memory_mb"
            return _CachedError(GuideError, f"compiling the {kind} {reply.value}; the limits are {limits}", retry_at)
        assert isinstance(reply, Failed)
        return _CachedError(InternalError, reply.reason)

    async def _prepare(self, order: Prepare, tenant: Tenant) -> HelperReply | Lost:
        """A helper may be lost through no fault of the guide's, so the guide gets a second one."""
        reply: HelperReply | Lost = Lost.EVICTED
        if len(order.guide.source) <= _QUICK_CHARACTERS and (first := await self._try_quickly(order, tenant)):
            reply = await first
        accidents = 0
        while isinstance(reply, Lost) and reply is not Lost.TOO_SLOW:
            if reply is not Lost.EVICTED:
                accidents += 1
            if accidents == 2:
                break
            helper = await self._slow_helpers.helper(order.key, tenant)
            reply = await helper.ask(order, flow_of(tenant))
        return reply

    async def _try_quickly(self, order: Prepare, tenant: Tenant) -> asyncio.Future[HelperReply | Lost] | None:
        """Work that proves slow goes on at low priority, and the guides behind it get a new helper."""
        async with self._turns.turn(tenant):
            helper = await self._trial_helper()
            reply = helper.ask(order, flow_of(tenant))
            try:
                while not reply.done() and helper.spent <= self._quick_seconds:
                    await asyncio.wait([reply], timeout=0.025)
            except asyncio.CancelledError:  # by the deadline; the next guide must not be blamed for this one's work
                helper.end()
                raise
            if not reply.done():
                self._trial = None
                if not self._slow_helpers.adopt(order.key, tenant, helper):
                    helper.end()
                    return None
            return reply

    async def _trial_helper(self) -> Helper:
        if not self._trial or not self._trial.alive:
            self._trial = await self._zygote.fork()
        return self._trial
