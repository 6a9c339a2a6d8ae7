"""What the engine and the pool say to each other."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bulkhead.errors import Failure
from bulkhead.fairness.tenant import Tenant
from bulkhead.guides.helper.messages import Advanced
from bulkhead.speculation.chain import DraftBudget, Hint
from bulkhead_render.guide import Guide

_DIGEST_BYTES = 16
_SHORT_INPUT = 4096


def guide_key(guide: Guide) -> bytes:
    """A digest of the guide, and then one of its scope.

    Quoting from a long input makes a guide slow. So each doubling of the input's length is judged apart.
    """
    doublings = (sum(map(len, guide.sources or ())) // _SHORT_INPUT).bit_length()
    parts = (repr((replace(guide.shared(), scope=b""), doublings)).encode(), guide.scope)
    return b"".join(hashlib.blake2b(part, digest_size=_DIGEST_BYTES).digest() for part in parts)


def is_same_guide(key: bytes, other: bytes) -> bool:
    """Whatever their scopes."""
    return key[:_DIGEST_BYTES] == other[:_DIGEST_BYTES]


@dataclass(eq=False, repr=False)
class MatcherHandle:
    """Stands for one answer's matcher, whichever helper holds it."""

    guide: Guide
    key: bytes
    prompt: Sequence[int]
    max_tokens: int
    has_bans: bool
    tenant: Tenant
    turn: int
    """Answers with the same number share one turn in a helper. A request of several samples has a number of its own."""
    favoured: Sequence[int] = ()
    earlier: str = ""
    """The user's earlier answers, to draft from."""
    is_quick: bool = False
    """Set by the pool once it knows that the guide compiles quickly."""


MaskRequest = tuple[MatcherHandle, Sequence[int], DraftBudget, Hint]
"""A matcher, the tokens chosen since its last request, a budget for the draft, and the draft model's guess.

A matcher has at most one open, and each gets one reply. A step makes hundreds, which is why it is a plain tuple.
"""


class Masks(NamedTuple):
    row: int
    """The first of the masks in `GuidePool.masks`. They stay as they are until the matcher's next request."""
    is_quick: bool
    """Whether the next masks will come from a shared helper."""
    advanced: Advanced
    """What else the helper said."""


class MaskReplies(NamedTuple):
    unchanged: list[MatcherHandle]
    """Their tokens are final, and their next mask is filled. They have no draft, and nothing else has changed."""
    changed: list[tuple[MatcherHandle, Masks | Failure]]
    """The others: a first mask, a draft, tokens held or changed, the end of the answer, or an error."""
