"""The engine's handle on one answer's matcher."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bulkhead.speculation.chain import Budget, Draft
from bulkhead_render.guide import Guide


@dataclass(eq=False)
class MatcherHandle:
    guide: Guide
    prompt: Sequence[int]
    quick: bool = False
    """Whether its last masks came from a quick helper, so that the next are worth waiting for."""
    tokens: list[int] = field(default_factory=list)
    """The answer so far, from which the matcher can be rebuilt. Only the pool's thread touches it."""


class MaskRequest(NamedTuple):
    """A cursor has at most one ask open, and each gets one answer: `Masks` or an error."""

    cursor: MatcherHandle
    tokens: Sequence[int]
    budget: Budget
    hint: Sequence[int] = ()


class Masks(NamedTuple):
    row: int
    """The first of the masks in `GuidePool.masks`. They stay as they are until the cursor's next ask."""
    draft: Draft
    complete: bool
