"""JSON that is written in pieces.

`json.dumps` holds the GIL until it is done, which for an answer with two million logprobs is 17 s. So those are
written as they come, and only joined at the end.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bulkhead.errors import RequestError

MAX_LOGPROBS_BYTES = 256 << 20
"""In one response."""


def encoded(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


class JsonArray:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def append(self, pieces: Iterable[bytes]) -> None:
        """One item."""
        self._pieces += [b",", *pieces] if self._pieces else pieces

    def extend(self, items: Sequence[bytes]) -> int:
        """Returns their size in bytes."""
        if not items:
            return 0
        self.append([text := b",".join(items)])
        return len(text)

    def pieces(self) -> list[bytes]:
        return [b"[", *self._pieces, b"]"]


def with_field(fields: Mapping[str, Any], name: str, value: Iterable[bytes]) -> list[bytes]:
    """The pieces of an object, whose last value is written already."""
    return [encoded({**fields, name: 0})[: -len("0}")], *value, b"}"]


def check_logprobs_size(size: int) -> None:
    if size > MAX_LOGPROBS_BYTES:
        raise RequestError(
            f"the logprobs are over the limit of {MAX_LOGPROBS_BYTES >> 20} MiB for one response; "
            "stream the answer, or lower n, max_tokens or the number of alternatives"
        )
