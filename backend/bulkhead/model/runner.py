"""The seam between the engine and a device."""

from dataclasses import dataclass
from typing import Protocol

from bulkhead.model.batch import Batch, Sampled, SampleRows


class DeviceLostError(Exception):
    """No later step can succeed. Never treated as one request's error."""


@dataclass(frozen=True)
class Capacity:
    """What a loaded model can take, with the settings' blanks filled in."""

    vocabulary: int
    context: int
    blocks: int
    batch_tokens: int
    sequences: int
    free_rows: int
    """About how many tokens double the cost of a one-token step. Below it, drafts are nearly free."""
    asynchronous: bool = False
    """Whether `forward` returns while the device works, which leaves the processor to the masks."""


class Runner(Protocol):
    """A model and its KV cache. `forward` and `sample` may raise MemoryError or DeviceLostError, and be retried."""

    capacity: Capacity

    def copy_block(self, source: int, target: int) -> None:
        """In every layer. It allocates nothing, so it fails only with the device."""

    def forward(self, batch: Batch) -> None:
        """Write the batch's keys and values to the cache, and get ready to sample `batch.sampled`."""

    def sample(self, rows: SampleRows) -> Sampled:
        """Choose a token for each sampled row of the last batch. Not called when there is none."""
