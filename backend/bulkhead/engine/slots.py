"""The state that every step reads, as arrays with one row for each open sequence.

A sequence keeps its slot from its arrival to its end, so a step writes only what has changed and builds its batch by
indexing. Positions only move through the methods here, and always lie in this order:

    computed <= scheduled,  computed < length <= max_length
"""

import contextlib
import math
import mmap
from collections.abc import Sequence
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from bulkhead.model.batch import Ints, ranges
from bulkhead.model.runner import Capacity
from bulkhead.protocol.prompt import BLOCK_SIZE

Bools = NDArray[np.bool_]

_MAP_NORESERVE = 0x4000


class MaskState(IntEnum):
    """Whether a sequence waits for its mask."""

    READY = 0
    """It has its masks, or needs none."""
    DUE_IN_STEP = auto()
    """It runs while its mask is filled, and the step waits briefly before it samples."""
    DUE_BEFORE_STEP = auto()
    """Its masks come with a draft at any moment, so the next step waits briefly before it is scheduled."""
    LATE = auto()
    """It is left out of steps, but keeps its place and its blocks."""
    STALLED = auto()
    """It has been late for long, and is preempted as soon as another sequence needs the room."""


class Slots:
    def __init__(self, size: int, capacity: Capacity) -> None:
        self.size = size
        self._free = list(reversed(range(size)))
        self.tokens = _lazy_zeros(size, capacity.context)
        """The prompt, the answer up to `length`, and then the draft up to `draft_end`."""
        self.prompt_length = self.column()
        self.length = self.column()
        self.max_length = self.column()
        self.draft_end = self.column()
        self.sampling_cost = self.column()
        """What each sampled row costs beyond the forward pass, in tokens of a step's budget."""
        self.computed = self.column()
        """How many tokens are in the KV cache. This one counter covers prefill, decode and recomputation."""
        self.scheduled = self.column()
        """What `computed` will be if the steps in flight succeed and accept all of their drafts."""
        self.last_row = self.column()
        """The sequence's last sampled row in the newest step, from which the next step's first token is fed."""
        self.last_step = np.zeros(size, np.int64)
        self.epoch = np.zeros(size, np.int64)
        """Rises when the work in flight is given up. A step's rows count only while it is as in the step's plan."""
        # `KVCacheManager` writes these:
        self.block_tables = _lazy_zeros(len(capacity.windows), size, -(-capacity.context // BLOCK_SIZE))
        self.allocated = self.column()
        """How many positions have a block in every table."""
        # `MaskTracker` writes these:
        self.mask_state = np.zeros(size, np.int8)
        self.mask_row = self.column()
        """The first of its masks: one for the next token and one after each draft token. -1 without a guide."""

    def column(self) -> Ints:
        return np.zeros(self.size, np.int32)

    def occupy(self, prompt: Sequence[int], max_tokens: int, sampling_cost: int) -> int:
        slot = self._free.pop()
        self.tokens[slot, : len(prompt)] = prompt
        self.prompt_length[slot] = self.length[slot] = len(prompt)
        self.max_length[slot] = len(prompt) + max_tokens
        self.draft_end[slot], self.mask_row[slot], self.sampling_cost[slot] = 0, -1, sampling_cost
        return slot

    def vacate(self, slot: int) -> None:
        self.mask_state[slot] = MaskState.READY
        self._free.append(slot)

    def tokens_of(self, slot: int) -> memoryview:
        """A view of the prompt and the answer. Drafts are not in it, so they never reach the prefix cache."""
        return self.tokens[slot, : self.length.item(slot)].data

    def read(self, slots: Ints, starts: Ints, counts: Ints) -> Ints:
        """That many tokens of each, end to end."""
        return self.tokens[slots.repeat(counts), ranges(starts, counts)]

    def room(self, slots: Ints | int) -> Ints:
        """How many more tokens each answer may have."""
        return self.max_length[slots] - self.length[slots]

    def generated(self, slots: Ints | int) -> Ints:
        return self.length[slots] - self.prompt_length[slots]

    def pending(self, slots: Ints | int) -> Ints:
        """How many tokens each must run before it samples again. A token that a step in flight samples counts."""
        return np.maximum(1, self.length[slots] - self.scheduled[slots])

    def unscheduled_draft(self, slots: Ints | int) -> Ints:
        """How many draft tokens follow the pending ones."""
        return np.maximum(0, self.draft_end[slots] - np.maximum(self.length[slots], self.scheduled[slots] + 1))

    def in_flight(self, slots: Ints) -> Bools:
        return self.scheduled[slots] > self.computed[slots]

    def has_mask_in_time(self, slots: Ints | int) -> Bools:
        return self.mask_state[slots] <= MaskState.DUE_IN_STEP.value

    def set_draft(self, slot: int, draft: Sequence[int]) -> None:
        """It leaves room for the token that is sampled after it."""
        start = self.length.item(slot)
        self.draft_end[slot] = end = min(start + len(draft), self.max_length.item(slot) - 1)
        if end > start:
            self.tokens[slot, start:end] = draft[: end - start]

    def drop_drafts(self, slots: Ints | int) -> None:
        self.draft_end[slots] = 0

    def append(self, slots: Ints, counts: Ints, tokens: Ints) -> None:
        """`tokens` are end to end. What is left of a draft stays if the draft foresaw all of them."""
        owners, positions = slots.repeat(counts), ranges(self.length[slots], counts)
        self.drop_drafts(owners[self.tokens[owners, positions] != tokens])
        self.tokens[owners, positions] = tokens
        self.length[slots] += counts

    def truncate(self, slot: int, length: int, replacement: Sequence[int]) -> None:
        self.tokens[slot, length : length + len(replacement)] = replacement
        self.length[slot] = length + len(replacement)
        self.drop_drafts(slot)

    def launch(self, step: int, slots: Ints, lengths: Ints, samples: Ints) -> None:
        """A step will run that many more tokens of each, and sample after that many."""
        self.last_step[slots] = step
        self.scheduled[slots] += lengths
        self.last_row[slots] = samples.cumsum() - 1

    def roll_back(self, slots: Ints | int, computed: int | None = None) -> None:
        """Give up their part of every step in flight, and perhaps go back to an earlier position.

        What those steps write lies past the sequence's end, and the device runs steps in order, so nobody reads it.
        """
        if computed is not None:
            self.computed[slots] = computed
        self.scheduled[slots] = self.computed[slots]
        self.epoch[slots] += 1


def _lazy_zeros(*shape: int) -> Ints:
    """Only the pages that are written take memory. NumPy would ask for huge pages, which span several rows."""
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.int32).reshape(shape)
