"""Stored responses in the gateway's own memory. Only the event loop calls it."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bulkhead.gateway.apis.responses.storage import KEPT_SECONDS, Part, Sizes, Stored, StoredTurn


class _Entry(NamedTuple):
    stored: Stored
    user: str
    expires: float


class _KeysResponses:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._by_user: dict[str, OrderedDict[str, None]] = defaultdict(OrderedDict)
        self._held: Counter[str] = Counter()
        self._size = 0

    def put(self, stored: Stored, user: str, quota: int) -> None:
        self._expire()
        self._entries[stored.turn.id] = _Entry(stored, user, self._clock() + KEPT_SECONDS)
        self._by_user[user][stored.turn.id] = None
        self._held[user] += stored.size
        self._size += stored.size
        while self._size > quota:
            largest = max(self._held, key=self._held.__getitem__)
            self.remove(next(iter(self._by_user[largest])))

    def use(self, response_id: str) -> Stored | None:
        self._expire()
        if not (entry := self._entries.pop(response_id, None)):
            return None
        self._entries[response_id] = entry._replace(expires=self._clock() + KEPT_SECONDS)
        self._by_user[entry.user].move_to_end(response_id)
        return entry.stored

    def remove(self, response_id: str) -> None:
        if entry := self._entries.pop(response_id, None):
            del self._by_user[entry.user][response_id]
            self._held[entry.user] -= entry.stored.size
            self._size -= entry.stored.size
            if not self._by_user[entry.user]:
                del self._by_user[entry.user], self._held[entry.user]

    def _expire(self) -> None:
        now = self._clock()
        while self._entries and self._entries[oldest := next(iter(self._entries))].expires <= now:
            self.remove(oldest)


class MemoryStorage:
    """A `Storage`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._keys: dict[str, _KeysResponses] = defaultdict(lambda: _KeysResponses(clock))

    async def put(self, key: str, user: str, stored: Stored, quota: int) -> bool:
        self._keys[key].put(stored, user, quota)
        return self._keys[key].use(stored.turn.id) is not None

    async def sizes(self, key: str, response_ids: Sequence[str]) -> list[Sizes | None]:
        found = map(self._keys[key].use, response_ids)
        return [Sizes(each.whole, len(each.turn.output)) if each else None for each in found]

    async def read(self, key: str, response_ids: Sequence[str], part: Part) -> list[bytes | None]:
        found = map(self._keys[key].use, response_ids)
        return [(each.turn.output if part == "output" else each.response) if each else None for each in found]

    async def turns(self, key: str, last_id: str) -> list[StoredTurn]:
        turns: list[StoredTurn] = []
        wanted: str | None = last_id
        while wanted and (stored := self._keys[key].use(wanted)):
            turns.append(stored.turn)
            wanted = stored.turn.previous_id
        return turns

    async def remove(self, key: str, response_id: str) -> bool:
        found = self._keys[key].use(response_id) is not None
        self._keys[key].remove(response_id)
        return found

    async def close(self) -> None:
        self._keys.clear()
