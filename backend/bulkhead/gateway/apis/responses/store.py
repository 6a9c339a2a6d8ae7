"""Finished responses, for `previous_response_id`, item references and retrieval. Any thread may call it."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from cachetools import TTLCache

from bulkhead.errors import RequestError
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead_render.inputs import MAX_JSON_LENGTH, shown

KEPT_SECONDS = 3600
_ENTRY_BYTES = 512
"""About what an entry takes beside its text."""


class Stored(NamedTuple):
    """One turn. It names the turn before it, so that a conversation's memory grows only with its length."""

    previous_id: str | None
    input: bytes
    """A JSON list of items, as is `output`."""
    output: bytes
    response: bytes

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.input) + len(self.output) + len(self.response)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is stored."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    def __init__(self, bytes_per_key: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._bytes_per_key = bytes_per_key
        self._lock = threading.Lock()
        self._keys: dict[str, TTLCache[str, Stored]] = defaultdict(
            lambda: TTLCache(bytes_per_key, KEPT_SECONDS, clock, lambda stored: stored.size)
        )

    def put(self, key: str, response_id: str, stored: Stored) -> bool:
        """Whether it fits. The key's least recently used responses make room."""
        if stored.size > self._bytes_per_key:
            return False
        with self._lock:
            self._keys[key][response_id] = stored
        return True

    def get(self, key: str, response_id: str) -> Stored:
        if not (stored := self._use(key, response_id)):
            raise HttpError(404, "response_not_found", _missing("The response", response_id))
        return stored

    def delete(self, key: str, response_id: str) -> None:
        self.get(key, response_id)
        with self._lock:
            self._keys[key].pop(response_id, None)

    def conversation(self, key: str, last_id: str) -> list[Json]:
        """The items of a response and of those before it."""
        turns, size, response_id = list[Stored](), 0, last_id
        while True:
            if not (stored := self._use(key, response_id)):
                subject = "An earlier response of this conversation," if turns else "The previous response"
                raise HttpError(400, "previous_response_not_found", _missing(subject, response_id))
            turns.append(stored)
            if (size := size + len(stored.input) + len(stored.output)) > MAX_JSON_LENGTH:
                raise RequestError(f"the stored conversation is larger than {MAX_JSON_LENGTH >> 20} MiB")
            if not stored.previous_id:
                return [item for turn in turns[::-1] for item in (*json.loads(turn.input), *json.loads(turn.output))]
            response_id = stored.previous_id

    def item_reader(self, key: str) -> Callable[[str], Json]:
        """Gives the output item of an id. It serves one request, and has that request's limit of size."""
        items: dict[str, tuple[Any, int]] = {}
        total = 0

        def read(wanted: str) -> Json:
            nonlocal total
            response_id = "resp_" + wanted.partition("_")[2].partition("_")[0]
            if wanted not in items and (stored := self._use(key, response_id)):
                items.update({item["id"]: (item, len(json.dumps(item))) for item in json.loads(stored.output)})
            if wanted not in items:
                raise HttpError(404, "item_not_found", _missing("The item", wanted))
            item, size = items[wanted]
            if (total := total + size) > MAX_JSON_LENGTH:
                raise RequestError(f"the items that input refers to are larger than {MAX_JSON_LENGTH >> 20} MiB")
            return item

        return read

    def _use(self, key: str, response_id: str) -> Stored | None:
        with self._lock:
            if stored := self._keys[key].get(response_id):
                self._keys[key][response_id] = stored  # its hour begins again
            return stored


def _missing(subject: str, name: str) -> str:
    return (
        f"{subject} {shown(name)} was not found. A gateway keeps its own responses, for the key that made them, "
        "until they are deleted, go unused for an hour, or --response-store-mb is full"
    )
