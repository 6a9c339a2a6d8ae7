"""Logprobs in a response. They are written once, as they come, since a stream repeats them four times."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.protocol.answer import TokenLogprobs
from bulkhead.protocol.json_text import JsonArray, encoded

MAX_BYTES = 64 << 20
"""In one response."""
_PLACEHOLDER = uuid.uuid4().hex


class LogprobsWriter:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        """`pieces` are the bytes of each token id."""
        self._pieces = pieces
        self._size = 0

    def entries(self, event: TokenLogprobs) -> list[bytes]:
        entries = []
        for token, own in zip(event.token_ids, event.logprobs, strict=True):
            top = [self._entry(other, logprob) for other, logprob in own.top]
            entries.append(encoded(self._entry(token, own.logprob) | {"top_logprobs": top}))
        self._size += sum(map(len, entries))
        if self._size > MAX_BYTES:
            raise RequestError(
                f"the logprobs are over the limit of {MAX_BYTES >> 20} MiB for one response; "
                "lower max_output_tokens or top_logprobs"
            )
        return entries

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._pieces[token] if token < len(self._pieces) else b""
        return {"token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}


def with_logprobs(value: Any) -> bytes:
    """The JSON of a value in which each list of logprobs is a `JsonArray`."""
    arrays: list[JsonArray] = []

    def placeholder(array: JsonArray) -> str:
        arrays.append(array)
        return _PLACEHOLDER

    first, *rests = _dumped(value, placeholder).split(encoded(_PLACEHOLDER))
    filled = (piece for array, rest in zip(arrays, rests, strict=True) for piece in (*array.pieces(), rest))
    return b"".join([first, *filled])


def without_logprobs(value: Any) -> bytes:
    return _dumped(value, lambda array: [])


def _dumped(value: Any, default: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=default).encode(errors="replace")
