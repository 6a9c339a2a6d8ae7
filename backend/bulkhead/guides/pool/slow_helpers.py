"""Low-priority helpers, one for each guide that proved slow or is suspected of a crash."""

import asyncio
import contextlib
import time
from collections import Counter
from typing import NamedTuple

import psutil
from cachetools import TTLCache

from bulkhead.fairness.queue import FairLock
from bulkhead.fairness.tenant import Tenant, find_excess
from bulkhead.guides.pool.handles import is_same_guide
from bulkhead.guides.pool.process import Helper, Zygote

MAX_HELPERS = 8
CPU_SECONDS = 10.0
"""For one compilation, mask or validation."""
_TIME_SLICE_SECONDS = 0.5
"""Processor time after which a helper can be ended for another guide of the same tenant."""
_EVICTED_SECONDS = 10
"""For this long, a guide that lost its helper does not end another's in turn."""
IDLE_SECONDS = 60.0
IDLE_BYTES = 128 << 20
"""An idle helper is ended after that long. While the idle ones have grown by more than this, the oldest are too."""


class _Place(NamedTuple):
    helper: Helper
    tenant: Tenant
    """The first that needed it."""


class SlowHelpers:
    """The matchers of a helper that is ended are rebuilt later, so ending one loses time and nothing else."""

    def __init__(self, zygote: Zygote) -> None:
        self._zygote = zygote
        self._places: dict[bytes, _Place] = {}
        self._evicted: TTLCache[bytes, None] = TTLCache(4096, _EVICTED_SECONDS)
        self._turns = FairLock()

    def holds(self, key: bytes) -> bool:
        return key in self._places and self._places[key].helper.alive

    def adopt(self, key: bytes, tenant: Tenant, helper: Helper) -> bool:
        """Take over a helper in the middle of its work, if there is room."""
        if self.holds(key) or not self._make_room(key, tenant):
            return False
        helper.demote()
        helper.cpu_limit = CPU_SECONDS
        self._places[key] = _Place(helper, tenant)
        return True

    async def helper(self, key: bytes, tenant: Tenant) -> Helper:
        """The guide's own helper, once there is room for it. Give it work at once, or it may be taken for idle."""
        while not self.holds(key):
            async with self._turns.turn((*tenant, key)):
                if self.holds(key):
                    break
                if twin := self._twin_when_full(key, tenant):
                    return twin
                if not self._make_room(key, tenant):
                    await asyncio.sleep(0.01)  # in its turn, so that one waiter polls however many there are
                elif not self.adopt(key, tenant, helper := await self._zygote.fork()):
                    helper.end()
        return self._places[key].helper

    def release(self, key: bytes) -> None:
        if (place := self._places.get(key)) and place.helper.idle:
            self._places.pop(key).helper.end()

    async def release_idle(self) -> None:
        """Until it is cancelled."""
        idle_since: dict[bytes, float] = {}
        while True:
            await asyncio.sleep(min(1, IDLE_SECONDS))
            now = time.monotonic()
            idle_since = {key: idle_since.get(key, now) for key, place in self._places.items() if place.helper.idle}
            grown = 0
            for key in sorted(idle_since, key=idle_since.__getitem__, reverse=True):
                grown += self._places[key].helper.grown_bytes()
                if now - idle_since[key] >= IDLE_SECONDS or grown > IDLE_BYTES:
                    self.release(key)

    def _twin_when_full(self, key: bytes, tenant: Tenant) -> Helper | None:
        """Another user's helper for the same guide, so that more users than places can have one slow schema."""
        if sum(place.helper.alive and not place.helper.idle for place in self._places.values()) < MAX_HELPERS:
            return None
        of_key = ((held, place) for held, place in self._places.items() if place.tenant.key == tenant.key)
        twins = [place.helper for held, place in of_key if is_same_guide(held, key)]
        return min(twins, key=lambda helper: helper.answers, default=None)

    def _make_room(self, key: bytes, tenant: Tenant) -> bool:
        self._places = {held: place for held, place in self._places.items() if place.helper.alive}
        for held in list(self._places):
            if len(self._places) >= MAX_HELPERS:
                self.release(held)
        if len(self._places) >= MAX_HELPERS and (victim := self._victim(key, tenant)):
            self._evicted[victim] = None
            self._places.pop(victim).helper.end()
        return len(self._places) < MAX_HELPERS

    def _victim(self, key: bytes, tenant: Tenant) -> bytes | None:
        """The helper that has run longest, of a tenant over its share or else of the claimant's own."""
        held = Counter(place.tenant for place in self._places.values())
        if excess := find_excess(held, tenant, 1):
            tenants, least = {excess.tenant}, -1.0
        elif key in self._evicted:
            return None
        else:
            tenants = {tenant} if held[tenant] else {other for other in held if other.key == tenant.key}
            least = _TIME_SLICE_SECONDS
        used = {}
        for held_key, place in self._places.items():
            with contextlib.suppress(psutil.Error):
                if place.tenant in tenants and (seconds := place.helper.cpu_seconds()) > least:
                    used[held_key] = seconds
        return max(used, key=used.__getitem__, default=None)
