"""What the engine's process and a helper say to each other, and the memory that they share."""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np

from bulkhead.fairness.queue import Flow
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.protocol.adjustments import Adjustment
from bulkhead.speculation.chain import Draft, DraftBudget, Hint
from bulkhead_render.guide import Guide


@dataclass(frozen=True)
class Setup:
    vocabulary: Vocabulary
    slots: int
    """How many answers can be open at once."""
    masks_per_slot: int
    cache_bytes: int
    memory_bytes: int
    compiler: str = "bulkhead.guides.compiler:Compiler"

    @property
    def time_scale(self) -> float:
        """Compiling and masking walk the vocabulary, so what counts as slow grows with it."""
        return max(1.0, self.vocabulary.size / 50_000)


class Shared:
    """Masks are too large for a pipe. A page costs memory only once its slot has been used."""

    def __init__(self, setup: Setup, descriptor: int) -> None:
        words, rows = -(-setup.vocabulary.size // 32), setup.slots * (setup.masks_per_slot + 1)
        size = 4 * (rows * words + setup.slots)
        os.ftruncate(descriptor, size)
        cells = np.frombuffer(mmap.mmap(descriptor, size), dtype=np.int32)
        self.masks = cells[: rows * words].reshape(rows, words)
        """The slots' masks, and then `slots` more rows, which the engine writes itself for `allowed_token_ids`."""
        self.busy = cells[rows * words :]
        """By slot: whether a helper is working on it now, which names the suspect if that helper dies."""


@dataclass(frozen=True)
class Prepare:
    key: bytes
    guide: Guide


class Prepared(NamedTuple):
    plan: GuidePlan
    compile_seconds: float


@dataclass(frozen=True)
class CheckAnswer:
    """For `bulkhead check`: what serving would do with this whole answer."""

    key: bytes
    plan: GuidePlan
    text: str


class Verdict(NamedTuple):
    word: Literal["allowed", "blocked", "caught"]
    reason: str = ""


class Start(NamedTuple):
    key: bytes
    plan: GuidePlan
    prompt: Sequence[int]
    max_tokens: int
    has_bans: bool
    """Whether `bad_words` could ban the usual token for forced text."""
    must_close: bool
    prefill: str
    sources: Sequence[str] | None
    locale: str | None
    progress: "Progress"
    favoured: Sequence[int] = ()
    """The tokens with a positive `logit_bias`."""
    earlier: str = ""


Advance = tuple[Sequence[int], DraftBudget, Hint, Start | None]
"""The tokens chosen since the last time, a budget for the draft, the draft model's guess, and at first a `Start`.

A step sends hundreds, and a named tuple takes five times as long to pickle.
"""


class Close:
    """It is carried out at once. An `Advance` of the slot that has not begun is answered with `Failed`."""


class Retraction(Enum):
    """Why a guide took tokens back."""

    INVALID = auto()
    """The first mask no longer allows what they began."""
    NO_ROOM = auto()
    """The answer is being closed within `max_tokens`. It may also have been ended there, with nothing taken back."""
    RESPELT = auto()
    """Other tokens say the same in their place."""


class Edit(NamedTuple):
    """A change to the end of the model's context, and one to the end of the client's answer."""

    retraction: Retraction
    retracted: int
    """How many tokens leave the context."""
    inserted: Sequence[int]
    replaced: int
    """How many tokens leave the answer."""
    written: Sequence[int]
    meant_bytes: int = 0
    """How much of the replaced tokens is the value that `written` stands for."""
    adjustment: Adjustment | None = None

    @classmethod
    def retracting(cls, count: int, retraction: Retraction) -> "Edit":
        return cls(retraction, count, (), count, ())


class Advanced(NamedTuple):
    """The slot's masks are filled: one for the next token and one after each draft token."""

    draft: Draft = Draft()
    complete: bool = False
    """The answer is over, and it passed the final validation."""
    edit: Edit | None = None
    held: int = 0
    """How many of the answer's last tokens may still change."""


@dataclass(slots=True)
class Progress:
    """An answer so far, from which its matcher can be rebuilt."""

    tokens: list[int] = field(default_factory=list)
    """As the client gets them."""
    surplus: int = 0
    """How many more the model's context has."""
    edited: int = 0
    """How many lie before the end of the last edit that left the two apart."""
    held: int = 0

    def follow(self, advanced: Advanced) -> None:
        """`tokens` already has those that `advanced` is the reply to."""
        self.held = advanced.held
        if edit := advanced.edit:
            self.tokens[len(self.tokens) - edit.replaced :] = edit.written
            self.surplus += len(edit.inserted) - edit.retracted - len(edit.written) + edit.replaced
            if edit.retraction is Retraction.RESPELT:
                self.edited = len(self.tokens)


class Refused(NamedTuple):
    """The guide is at fault."""

    reason: str
    lasting: bool = True
    """Whether it would be refused again, whatever else the helper holds."""


class Failed(NamedTuple):
    """The guide is not at fault."""

    reason: str


Order = Prepare | CheckAnswer | Advance | Close
Envelope = tuple[int, Flow, Order]
"""A number, whose order it is, and the order. The number is the answer's slot, or negative if it has none."""
HelperReply = Prepared | Verdict | Advanced | Refused | Failed | None
"""None stands for `ACCEPTED`."""
Receipt = tuple[int, float, HelperReply]
"""Flows take turns, so replies come in any order. Each has its order's number, and the processor time that it took."""
ACCEPTED = Advanced()
"""The usual reply to an `Advance`."""
