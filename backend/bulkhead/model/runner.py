"""The seam between the engine and a device."""

from collections.abc import Callable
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
    attention_tokens: int
    """About how long a context is when attending to it costs a token as much as the rest of the model does."""
    step_timeout_seconds: float
    """A step that takes longer has hung."""
    asynchronous: bool = False
    """Whether `submit` returns while the device works, which leaves the processor to the masks."""


@dataclass(frozen=True)
class StepFuture:
    """A forward pass that may still be running. It is valid until the runner's next `submit`."""

    result: Callable[[SampleRows], Sampled]
    """Waits for the pass, and chooses a token for each sampled row. It is not called for a batch that has none.

    The rows come only now, so that their masks can be filled while the device works.
    """


class Runner(Protocol):
    """A model and its KV cache. A step may raise MemoryError or DeviceLostError, and may be tried again."""

    capacity: Capacity

    def copy_block(self, source: int, target: int) -> None:
        """In every layer. It allocates nothing, so it fails only with the device."""

    def submit(self, batch: Batch) -> StepFuture:
        """Start the forward pass, which writes the batch's keys and values to the cache."""
