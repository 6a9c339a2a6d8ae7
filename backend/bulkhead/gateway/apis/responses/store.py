"""Finished responses, for `previous_response_id`, item references and retrieval. Any thread may call it."""

import json
import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from bulkhead.errors import RequestError
from bulkhead.gateway.http.bodies import MAX_VALUES, count_values
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead_render.inputs import MAX_JSON_LENGTH, shown

KEPT_SECONDS = 3600
_ENTRY_BYTES = 512
"""About what an entry takes beside its text."""


class Extent(NamedTuple):
    """What reading some turns costs."""

    size: int = 0
    values: int = 0

    def with_turn(self, *texts: bytes) -> "Extent":
        size = _ENTRY_BYTES + sum(map(len, texts))
        return Extent(self.size + size, self.values + sum(map(count_values, texts)))


class Stored(NamedTuple):
    """One turn. It names the turn before it, so that a conversation's memory grows only with its length."""

    previous_id: str | None
    input: bytes
    """A JSON list of items, as is `output`."""
    output: bytes
    response: bytes
    whole: Extent = Extent()
    """Of the conversation so far, with this turn."""

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.input) + len(self.output) + len(self.response)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class _Entry(NamedTuple):
    stored: Stored
    user: str
    expires: float


class _KeysResponses:
    """When they are full, the user that holds the most loses its least recently used response."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._by_user: dict[str, OrderedDict[str, None]] = defaultdict(OrderedDict)
        self._held: Counter[str] = Counter()
        self._size = 0

    def put(self, response_id: str, stored: Stored, user: str, now: float) -> None:
        self._expire(now)
        self._entries[response_id] = _Entry(stored, user, now + KEPT_SECONDS)
        self._by_user[user][response_id] = None
        self._held[user] += stored.size
        self._size += stored.size
        while self._size > self._capacity:
            largest = max(self._held, key=self._held.__getitem__)
            self.remove(next(iter(self._by_user[largest])))

    def use(self, response_id: str, now: float) -> Stored | None:
        self._expire(now)
        if not (entry := self._entries.pop(response_id, None)):
            return None
        self._entries[response_id] = entry._replace(expires=now + KEPT_SECONDS)
        self._by_user[entry.user].move_to_end(response_id)
        return entry.stored

    def remove(self, response_id: str) -> None:
        if entry := self._entries.pop(response_id, None):
            del self._by_user[entry.user][response_id]
            self._held[entry.user] -= entry.stored.size
            self._size -= entry.stored.size
            if not self._by_user[entry.user]:
                del self._by_user[entry.user], self._held[entry.user]

    def _expire(self, now: float) -> None:
        while self._entries and self._entries[oldest := next(iter(self._entries))].expires <= now:
            self.remove(oldest)


class ResponseStore:
    def __init__(self, bytes_per_key: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._bytes_per_key = bytes_per_key
        self._clock = clock
        self._lock = threading.Lock()
        self._keys: dict[str, _KeysResponses] = defaultdict(lambda: _KeysResponses(bytes_per_key))

    def put(self, key: str, response_id: str, stored: Stored, user: str = "") -> bool:
        """Whether it was kept."""
        if stored.size > self._bytes_per_key:
            return False
        with self._lock:
            self._keys[key].put(response_id, stored, user, self._clock())
        return self._use(key, response_id) is not None

    def recalled_bytes(self, key: str, previous_id: object, item_ids: Iterable[str]) -> int:
        """How much of the store a request with these would have us read. This takes no time for a long conversation."""
        previous = self._use(key, previous_id) if isinstance(previous_id, str) else None
        referred = (self._use(key, response_id) for response_id in set(map(_response_of, item_ids)))
        return (previous.whole.size if previous else 0) + sum(len(each.output) for each in referred if each)

    def get(self, key: str, response_id: str) -> Stored:
        if not (stored := self._use(key, response_id)):
            raise HttpError(404, "response_not_found", _missing("The response", response_id))
        return stored

    def delete(self, key: str, response_id: str) -> None:
        self.get(key, response_id)
        with self._lock:
            self._keys[key].remove(response_id)

    def conversation(self, key: str, last_id: str) -> list[Json]:
        """The items of a response and of those before it."""
        turns = [self._turn(key, last_id, "The previous response")]
        if turns[0].whole.size > MAX_JSON_LENGTH:
            raise RequestError(f"the stored conversation is larger than {MAX_JSON_LENGTH >> 20} MiB")
        if turns[0].whole.values > MAX_VALUES:
            raise RequestError(f"the stored conversation has more than {MAX_VALUES} values")
        while previous_id := turns[-1].previous_id:
            turns.append(self._turn(key, previous_id, "An earlier response of this conversation,"))
        return [item for turn in reversed(turns) for item in (*json.loads(turn.input), *json.loads(turn.output))]

    def extent(self, key: str, response_id: str | None) -> Extent:
        """Of the conversation that ends with a response."""
        return self._turn(key, response_id, "The previous response").whole if response_id else Extent()

    def item_reader(self, key: str) -> Callable[[str], Json]:
        """Gives the output item of an id. It serves one request, and has that request's limit of size."""
        items: dict[str, tuple[Any, int]] = {}
        total = 0

        def read(wanted: str) -> Json:
            nonlocal total
            if wanted not in items and (stored := self._use(key, _response_of(wanted))):
                items.update({item["id"]: (item, len(json.dumps(item))) for item in json.loads(stored.output)})
            if wanted not in items:
                raise HttpError(404, "item_not_found", _missing("The item", wanted))
            item, size = items[wanted]
            if (total := total + size) > MAX_JSON_LENGTH:
                raise RequestError(f"the items that input refers to are larger than {MAX_JSON_LENGTH >> 20} MiB")
            return item

        return read

    def _turn(self, key: str, response_id: str, subject: str) -> Stored:
        if not (stored := self._use(key, response_id)):
            raise HttpError(400, "previous_response_not_found", _missing(subject, response_id))
        return stored

    def _use(self, key: str, response_id: str) -> Stored | None:
        """Its hour begins again."""
        with self._lock:
            return self._keys[key].use(response_id, self._clock())


def _response_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].partition("_")[0]


def _missing(subject: str, name: str) -> str:
    return (
        f"{subject} {shown(name)} was not found. A gateway keeps its own responses, for the key that made them, "
        "until they are deleted, go unused for an hour, or --response-store-mb is full"
    )
