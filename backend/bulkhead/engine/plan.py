"""All that one step does. The scheduler makes it, the runner executes it, and `Committer.commit` takes its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bulkhead.engine.sequence import Sequence
from bulkhead.engine.slots import Bools, Slots
from bulkhead.model.batch import Batch, Ints


@dataclass(frozen=True)
class StepPlan:
    copies: list[tuple[int, int]]
    """Blocks to copy before the forward pass: from and to, in this order."""
    batch: Batch | None
    """The forward pass, if any sequence has tokens to run."""
    tower_tokens: Mapping[Sequence, int]
    """After the forward pass: how much work the vision tower does on the image that each sequence waits for."""
    is_retry: bool
    """Whether it runs one sequence of a failed step alone, to see if that one is to blame."""

    # One entry for each span of the batch:
    sequences: list[Sequence]
    slots: Ints
    epochs: NDArray[np.int64]
    starts: Ints
    """The position of the span's first token."""
    lengths: Ints
    samples: Ints
    """Its sampled rows: none inside a prompt, and otherwise one, and one more for each draft token."""

    @property
    def is_empty(self) -> bool:
        return not (self.sequences or self.tower_tokens or self.copies)

    @cached_property
    def first_rows(self) -> Ints:
        """Where each span's rows begin among the sampled ones."""
        return self.samples.cumsum(dtype=np.int32) - self.samples

    def live_spans(self, slots: Slots) -> Bools:
        """False where the sequence has since ended, been preempted or been rolled back."""
        return slots.epoch[self.slots] == self.epochs
