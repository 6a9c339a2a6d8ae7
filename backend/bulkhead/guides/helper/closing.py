"""Keeps a valid ending within an answer's reach, for `on_max_tokens: "close"`."""

import math

from bulkhead.errors import GuideError
from bulkhead.guides.matcher import ParsedMatcher

_TOKENS_PER_CHARACTER = 4
_MARGIN = 32
"""An ending's length is only estimated while the room is this far above it. A search would be wasted there."""
_LONGEST_SEARCH = 100_000


class Closer:
    """It moves with the tokens that the model writes. A token is refused if no ending would fit after it."""

    def __init__(self, matcher: ParsedMatcher, room: int) -> None:
        self.room = room
        self._matcher = matcher
        self._endings: list[list[int] | None] = [None]
        """For each place so far, one that fits, if it had to be found."""

    def can_close(self) -> bool:
        """At the start. Raises GuideError if there is an ending, but no room for it."""
        if _LONGEST_SEARCH < (distance := self._matcher.distance()) < math.inf:
            raise GuideError(f"a shortest valid answer has {distance:.0f} characters, which is too long to be closed")
        if (ending := self.ending()) is not None and len(ending) > self.room:
            raise GuideError(
                f"a shortest valid answer needs {len(ending)} tokens, but max_tokens and the context leave {self.room}"
            )
        return ending is not None

    def accept(self, token: int) -> bool:
        """After the matcher has taken `token`."""
        room, before = self.room - 1, self._endings[-1]
        if before and before[0] == token:
            ending: list[int] | None = before[1:]  # found anew, it might be split into more tokens
        elif _TOKENS_PER_CHARACTER * (distance := self._matcher.distance()) + _MARGIN <= room:
            ending = None
        elif distance > _LONGEST_SEARCH or (ending := self._matcher.ending()) is None or len(ending) > room:
            return False
        self.room = room
        self._endings.append(ending)
        return True

    def skip(self, count: int) -> None:
        """For tokens that the model wrote and the matcher has not taken."""
        self.room -= count
        self._endings += [None] * count

    def rollback(self, count: int) -> None:
        self.room += count
        del self._endings[max(0, len(self._endings) - count) :]
        self._endings = self._endings or [None]  # it was rebuilt since

    def fits(self) -> bool:
        """Whether there is still room for an ending, after the matcher has moved in another way than the model."""
        self._endings[-1] = None
        if _TOKENS_PER_CHARACTER * self._matcher.distance() + _MARGIN <= self.room:
            return True
        return (ending := self.ending()) is None or len(ending) <= self.room

    def ending(self) -> list[int] | None:
        if self._endings[-1] is None:
            self._endings[-1] = self._matcher.ending()
        return self._endings[-1]
