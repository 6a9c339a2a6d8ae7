"""What the engine's process and a helper say to each other, and the memory that they share."""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.speculation.chain import Budget, Draft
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


class Shared:
    """Masks are too large for a pipe. A page costs memory only once its slot has been used."""

    def __init__(self, setup: Setup, descriptor: int) -> None:
        words, rows = -(-setup.vocabulary.size // 32), setup.slots * setup.masks_per_slot
        size = 4 * (rows * words + setup.slots)
        os.ftruncate(descriptor, size)
        cells = np.frombuffer(mmap.mmap(descriptor, size), dtype=np.int32)
        self.masks = cells[: rows * words].reshape(rows, words)
        self.busy = cells[rows * words :]
        """By slot: whether a helper is working on it now, which names the suspect if that helper dies."""


class Prepare(NamedTuple):
    key: bytes
    guide: Guide


class Prepared(NamedTuple):
    plan: GuidePlan
    compile_seconds: float


class Start(NamedTuple):
    key: bytes
    plan: GuidePlan
    prompt: Sequence[int]


class Advance(NamedTuple):
    slot: int
    tokens: Sequence[int]
    """Those chosen since the last time; with `start`, all so far, which rebuilds the matcher."""
    budget: Budget
    hint: Sequence[int]
    start: Start | None


class Close(NamedTuple):
    slot: int


class Advanced(NamedTuple):
    """The slot's masks are filled: one for the next token and one after each draft token."""

    draft: Draft
    complete: bool
    """The answer is over, and it passed the final validation."""
    seconds: float


class Refused(NamedTuple):
    reason: str


Order = Prepare | Advance | Close
HelperReply = Prepared | Advanced | Refused
