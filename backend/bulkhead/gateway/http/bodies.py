"""Reading a request's body, within its limits."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sized
from contextlib import asynccontextmanager

from starlette.types import Receive

from bulkhead.errors import BusyError
from bulkhead.fairness.memory import SMALL_BYTES, MemoryBudget
from bulkhead.gateway.http.failures import HttpError

MAX_VALUES = 1 << 20
"""Python's JSON parser holds the GIL, for a time that goes by the number of values, not by the bytes."""
UPLOAD_SECONDS = 60
_HELD_BODIES = 16
"""The large bodies of all open requests together may be this many times the limit of one. Past that, a key
that holds more than its share is refused."""


def count_values(text: bytes) -> int:
    """No fewer than the JSON has."""
    return sum(map(text.count, b",[{"))


class ClientLeft(Exception):
    pass


class Upload:
    """A request's body, as it arrives."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self.complete = False

    async def read(self) -> bytes:
        message = await self._receive()
        self.complete = not message.get("more_body")
        if message["type"] == "http.disconnect":
            raise ClientLeft
        return message["body"]


class BodyReader:
    def __init__(self, max_body_bytes: int, keys: Sized) -> None:
        self.memory = MemoryBudget(_HELD_BODIES * max_body_bytes)
        """For the requests that have been read, whose users are known."""
        self._limit = max_body_bytes
        self._keys = keys
        self._held: Counter[str] = Counter()

    @asynccontextmanager
    async def body(self, key: str, headers: Mapping[bytes, bytes], upload: Upload) -> AsyncIterator[bytes]:
        """The whole body, which counts against the memory for bodies until the block ends."""
        self._check_size(key, int(headers.get(b"content-length", 0)))
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise HttpError(415, "unsupported_encoding", "Invalid request: send the body without a Content-Encoding")
        parts, size = [], 0
        try:
            try:
                async with asyncio.timeout(UPLOAD_SECONDS):
                    while not upload.complete:
                        parts.append(part := await upload.read())
                        size += len(part)
                        self._held[key] += len(part)
                        self._check_size(key, size)
            except TimeoutError:
                message = f"Invalid request: the body did not arrive within {UPLOAD_SECONDS} s"
                raise HttpError(408, "upload_timeout", message) from None
            body = b"".join(parts)
            parts.clear()
            if size > MAX_VALUES and count_values(body) > MAX_VALUES:
                message = f"Invalid request: the body is too large: it has more than {MAX_VALUES} values or tokens"
                raise HttpError(413, "request_too_large", message)
            yield body
        finally:
            self._held[key] -= size

    def _check_size(self, key: str, size: int) -> None:
        if size > self._limit:
            message = f"Invalid request: the body is too large: the limit is {self._limit} bytes (--max-body-mb)"
            raise HttpError(413, "request_too_large", message)
        room = _HELD_BODIES * self._limit
        if size > SMALL_BYTES and self._held.total() > room and self._held[key] > room // max(1, len(self._keys)):
            raise BusyError("too many large requests are open; try again later")
