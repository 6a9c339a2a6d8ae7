"""The small interface that every grammar engine stands behind."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from bulkhead.guides.places.cursor import Cursor

Mask = NDArray[np.int32]
"""One row of ceil(vocabulary size / 32) words. Token t is allowed if bit t % 32 of word t // 32 is set."""
Captures = list[tuple[str, bytes]]
"""The name and the text of each capturing rule."""


def has(mask: Mask, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(mask.item(token >> 5) >> (token & 31) & 1)


def allow_only(mask: Mask, token: int) -> None:
    mask[:] = 0
    mask.view(np.uint32)[token >> 5] = 1 << (token & 31)


class Matcher(Protocol):
    """One answer's place in a guide. A failure of the grammar engine is a GuideError."""

    def accept(self, token: int) -> bool:
        """Advance over `token`, or return False and stay. Never given EOS.

        It is true exactly where the mask allows the token, except in a `ParsedMatcher`.
        """

    def rollback(self, count: int) -> None:
        """Undo the last `count` accepted tokens."""

    def fill_mask(self, mask: Mask) -> None:
        """Overwrite `mask` with the tokens that may come next. Every EOS token is allowed where the answer may end."""

    def forced_text(self) -> str:
        """The text that every answer continues with from here, in whole characters; often empty."""


class ParsedMatcher(Matcher, Protocol):
    """The matcher of a plan that is `parsed`. It may refuse a token that its mask allows."""

    def repeated(self) -> bool:
        """Whether the answer has repeated a part that ends it."""

    def distance(self) -> float:
        """About how many characters a shortest ending has. Only a guide that `closes` knows."""

    def ending(self) -> list[int] | None:
        """The tokens of a shortest ending, if one can be found. Only a guide that `closes` knows."""


class CompiledGuide(Protocol):
    is_one_value: bool
    """Whether the answer is one JSON value or one choice."""

    @property
    def cursor(self) -> "Cursor": ...

    def matcher(self, sources: Sequence[str] | None = None) -> Matcher:
        """A matcher at the start of the answer. `sources` are as in `Guide`."""

    def validate(self, tokens: Sequence[int], sources: Sequence[str] | None = None, whole: bool = True) -> None:
        """Raise GuideError unless this answer, without its EOS, satisfies the original guide.

        It need not be `whole` if it was ended at a repeated part.
        """

    def size(self) -> int:
        """About how many bytes this holds, for the cache's limit."""
