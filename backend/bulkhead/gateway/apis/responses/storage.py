"""What is stored of a response, and what a place that stores it must do."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from bulkhead.gateway.http.bodies import count_values

KEPT_SECONDS = 3600
_ENTRY_BYTES = 512
"""About what an entry takes beside its text."""

Part = Literal["output", "response"]


class Extent(NamedTuple):
    """What reading some turns costs."""

    size: int = 0
    values: int = 0

    def with_turn(self, *texts: bytes) -> "Extent":
        size = _ENTRY_BYTES + sum(map(len, texts))
        return Extent(self.size + size, self.values + sum(map(count_values, texts)))


class StoredTurn(NamedTuple):
    """It names the turn before it, so that a conversation's memory grows only with its length."""

    id: str
    previous_id: str | None
    input: bytes
    """A JSON list of items, as is `output`."""
    output: bytes


class Stored(NamedTuple):
    turn: StoredTurn
    response: bytes
    whole: Extent
    """Of the conversation so far, with this turn."""

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.turn.input) + len(self.turn.output) + len(self.response)


class Sizes(NamedTuple):
    whole: Extent
    output: int


class Storage(Protocol):
    """`key` is an API key's name. Reading a response starts its hour again. Any call may raise a 503 `HttpError`."""

    async def put(self, key: str, user: str, stored: Stored, quota: int) -> bool:
        """While the key is over its quota, its user that holds the most loses its least recently used response.

        Returns whether the new one is still there after that.
        """

    async def sizes(self, key: str, response_ids: Sequence[str]) -> list[Sizes | None]:
        """With no ids, this still fails if the storage is down."""

    async def read(self, key: str, response_ids: Sequence[str], part: Part) -> list[bytes | None]: ...

    async def turns(self, key: str, last_id: str) -> list[StoredTurn]:
        """A conversation from its last turn backwards, as far as its turns are stored."""

    async def remove(self, key: str, response_id: str) -> bool:
        """Returns whether it was there."""

    async def close(self) -> None: ...
