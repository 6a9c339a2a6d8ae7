"""The small interface that every grammar engine stands behind."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32]
"""One row of ceil(vocabulary size / 32) words. Token t is allowed if bit t % 32 of word t // 32 is set."""


def has(mask: Mask, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(mask.item(token >> 5) >> (token & 31) & 1)


class Matcher(Protocol):
    """One answer's place in a guide. A failure of the grammar engine is a GuideError."""

    def accept(self, token: int) -> bool:
        """Advance over `token`, or return False and stay. True exactly where the mask allows it. Never given EOS."""

    def rollback(self, count: int) -> None:
        """Undo the last `count` accepted tokens."""

    def fill_mask(self, mask: Mask) -> None:
        """Overwrite `mask` with the tokens that may come next. Every EOS token is allowed where the answer may end."""

    def forced_text(self) -> str:
        """The text that every answer continues with from here, in whole characters; often empty."""


class CompiledGuide(Protocol):
    def matcher(self) -> Matcher:
        """A matcher at the start of the answer."""

    def validate(self, tokens: Sequence[int]) -> None:
        """Raise GuideError unless this finished answer, without its EOS, satisfies the original guide."""

    def size(self) -> int:
        """About how many bytes this holds, for the cache's limit."""
