"""The seam between the engine and a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from bulkhead.model.batch import Batch, Features, Floats, ImageFeatures, Ints, Sampled, SampleRows
from bulkhead.protocol.prompt import BLOCK_SIZE, TokenPrompt
from bulkhead.protocol.request import Logprobs


class DeviceLostError(Exception):
    """No later step can succeed. Never treated as one request's error."""


class RopeScaling(NamedTuple):
    """Rotary frequencies that change once a sequence is longer than `threshold`."""

    kind: Literal["longrope", "dynamic"]
    threshold: int

    def length_of(self, prompt_tokens: int, tokens: int) -> int:
        """The length that decides how a sequence's cached keys were rotated, or 0 below the threshold.

        Long RoPE changes for the whole sequence at once. Dynamic RoPE is set by the prompt, then follows each token.
        """
        if self.kind == "longrope":
            return self.threshold + 1 if tokens > self.threshold else 0
        return prompt_tokens if prompt_tokens > self.threshold else 0


def blocks_needed(tokens: int, windows: Sequence[int | None], batch_tokens: int) -> int:
    """The most that a sequence of this length holds at once."""
    whole, step = -(-tokens // BLOCK_SIZE), -(-batch_tokens // BLOCK_SIZE)
    return sum(min(whole, -(-window // BLOCK_SIZE) + 1 + step) if window else whole for window in windows)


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
    """Whether `forward` returns while the device works, which leaves the processor to the masks."""
    feeds_tokens: bool = False
    """Whether a step can take tokens from the one before, by `Span.fed_row`, before the host has read them."""
    windows: tuple[int | None, ...] = (None,)
    """How far back each group of layers attends; None is all the way. A sequence has a block table for each."""
    recurrent: bool = False
    """Whether some layers keep a state for each sequence."""
    snapshots: int = 0
    """How many such states the prefix cache may keep."""
    rope_scaling: RopeScaling | None = None
    bidirectional_tokens: int = 0
    """How many of an image's tokens see each other. They run in one step, and `batch_tokens` has that many to spare."""
    drafts_are_cheap: bool = True
    """False where one draft slows its whole step several times. Only a draft model or head then turns them on."""
    stages: int = 1
    """With several, the runner is the last stage of a `Pipeline`."""
    is_head: bool = False
    """Whether it drafts from the model's hidden states, which it takes as `Batch.features`."""
    guess_cost: float = 1 / 3
    """For a draft model or head: what one of its passes costs, as a share of a step."""
    token_ids: tuple[int, ...] = ()
    """For a head that can guess only some tokens: the one that each of its samples stands for."""


class PendingTokens(NamedTuple):
    """Sampling that may still be running on the device. It stays valid after the runner's next forward pass."""

    wait: Callable[[], Sampled]


def already(sampled: Sampled) -> PendingTokens:
    """For a device that samples at once."""
    return PendingTokens(lambda: sampled)


class Forward(Protocol):
    """A forward pass that may still be running. It is valid until the runner's next one."""

    def sample(self, rows: SampleRows) -> PendingTokens:
        """Choose a token after each of the batch's `sampled` tokens, of which there must be some.

        The rows come only now, so that their masks can be filled while the device works.
        """

    def logprobs(self) -> list[Logprobs]:
        """Of the batch's `targets`, with no mask or penalty."""

    def hidden_states(self) -> Floats:
        """[hidden, hidden size]: after the final norm, for the batch's `hidden` tokens."""

    def features(self) -> Features:
        """For every token, the hidden states at `Architecture.taps`, side by side. They outlast the next pass."""


class Tower(Protocol):
    """A model's vision tower. Any thread may call it, but `encode` only while no step runs."""

    def encode(self, inputs: Mapping[str, np.ndarray], pace: Callable[[float], None]) -> ImageFeatures:
        """Calls `pace` before each piece of its work, with the piece's cost in tokens of a step."""

    def positions(self, prompt: TokenPrompt) -> Ints | None:
        """[axes, tokens], if RoPE follows the layout of images. Raises ValueError for a prompt that it cannot take."""


class LowRank(NamedTuple):
    """An adapter's update of one linear layer: `up @ down` is added to its weight."""

    down: Any  # a tensor, [rank, in]
    up: Any  # [out, rank]


class AdapterHost(Protocol):
    """The side of a runner that takes LoRA adapters. Any thread may call it, also while a step runs."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, int]]:
        """By name, the outputs and inputs of each linear layer that can have an update."""

    def pack(self, updates: Mapping[str, LowRank]) -> object:
        """Returns the value for `SpanContext.adapter`."""


class Runner(Protocol):
    """A model and its KV cache. A step may raise MemoryError or DeviceLostError, and may be tried again."""

    capacity: Capacity
    tower: Tower | None
    adapters: AdapterHost | None

    def copy_block(self, source: int, target: int) -> None:
        """In every layer. It allocates nothing, so it fails only with the device."""

    def forward(self, batch: Batch) -> Forward:
        """Start the forward pass, which writes the batch's keys and values to the cache."""


class Pipeline(Runner, Protocol):
    """Its `copy_block` and `forward` run only the last stage. They must repeat what was sent ahead, in that order."""

    def send_ahead(self, copies: Sequence[tuple[int, int]], batch: Batch) -> None:
        """Have the earlier stages copy those blocks and run the batch. It does not wait for them."""
