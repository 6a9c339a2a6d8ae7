"""The values that pass between the engine and a model. Plain arrays, so that the engine needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.protocol.request import Logprobs

NOT_FINITE = -1
"""In place of a sampled token: an allowed logit was NaN or infinite."""
NOTHING_ALLOWED = -2
"""In place of a sampled token: the mask and the bans left none."""

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

RecurrentState = dict[str, Any]
"""What the recurrent layers know of a sequence at one position. The runner fills it, and it never changes after."""


ImageFeatures = Any
"""The vision tower's output: a tensor on the device, with a row for each of an image's tokens."""


Features = Any
"""Hidden states that one runner hands to another: a tensor on the device, with a row for each token."""


class ImageRows(NamedTuple):
    """A run of a span's tokens that stands for part of an image."""

    offset: int
    """Of the run's first token in its span."""
    features: ImageFeatures
    bidirectional: bool
    """Whether each token of the run also attends to the later ones."""


class SpanContext(NamedTuple):
    """What only some models need to know of a sequence."""

    states: Mapping[int, RecurrentState] = {}
    """Recurrent states by position. The one at the span's start is read, and the later ones are filled."""
    rope_length: int = 0
    """RoPE that scales with a sequence's length takes the length to be at least this."""
    images: Sequence[ImageRows] = ()
    prompt_positions: Ints | None = None
    """[axes, prompt tokens], where RoPE follows the layout of images. Later tokens go on from the largest."""
    adapter: object = None
    """From the runner's `AdapterHost.pack`."""


class Span(NamedTuple):
    """One sequence's tokens in a batch, and what it wants back. The scheduler builds the same by columns."""

    tokens: Sequence[int]
    start: int
    """The position of the first token. Everything before it is in the cache."""
    block_tables: Sequence[Sequence[int]]
    """One for each group of layers."""
    samples: int = 0
    """A token is sampled after each of this many last tokens."""
    targets: Mapping[int, int] = {}
    """By offset in `tokens`: a token whose logprob is wanted, as the one that follows."""
    hidden_states: int = 0
    """The final hidden state is wanted for this many last tokens."""
    context: SpanContext = SpanContext()
    fed_row: int = -1
    """The row of the previous step whose sampled token replaces the first of `tokens`, on the device."""


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, end to end."""
    if not np.count_nonzero(lengths != 1):  # as in most steps
        return starts
    ends = lengths.cumsum(dtype=np.int32)
    return np.arange(ends[-1], dtype=np.int32) + (starts - ends + lengths).repeat(lengths)


def _no_tokens() -> Ints:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class Batch:
    """Prefill chunks, decodes and drafts of many sequences, end to end with no padding."""

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    last_seen: Ints  # [tokens]: the last position that each attends to
    sequences: Ints  # [tokens]: which sequence each belongs to
    starts: Ints  # [sequences + 1]: where each sequence's tokens begin
    block_tables: Ints  # [layer groups, sequences, most blocks]; entries past a sequence's end are any block
    contexts: Mapping[int, SpanContext]  # by sequence, for those that have one
    fed: Ints  # [2, any]: the tokens that the previous step samples, and its row for each
    # What is wanted back, as ascending indices into `tokens`:
    sampled: Ints
    scored: Ints = field(default_factory=_no_tokens)
    targets: Ints = field(default_factory=_no_tokens)  # the token to score after each of `scored`
    alternatives: int = 0  # how many of the likeliest tokens to report beside each target
    hidden: Ints = field(default_factory=_no_tokens)
    # For a draft head, and for a pipeline's later stages:
    features: Features = None
    features_are_own: bool = False  # whether they come from the head's last pass, and not from the model

    @classmethod
    def from_columns(
        cls,
        tokens: Ints,
        *,
        first_positions: Ints,
        lengths: Ints,
        samples: Ints,
        fed_rows: Ints,
        block_tables: Ints,
        contexts: Mapping[int, SpanContext],
    ) -> "Batch":
        """`tokens` are end to end. The other arrays have one entry for each span."""
        starts = np.zeros(len(lengths) + 1, np.int32)
        lengths.cumsum(out=starts[1:])
        positions, is_fed = ranges(first_positions, lengths), fed_rows >= 0
        batch = cls(
            tokens=tokens,
            positions=positions,
            last_seen=positions.copy(),
            sequences=np.arange(len(lengths), dtype=np.int32).repeat(lengths),
            starts=starts,
            block_tables=block_tables,
            contexts=contexts,
            fed=np.array([starts[:-1][is_fed], fed_rows[is_fed]]),
            sampled=ranges(starts[1:] - samples, samples),
        )
        for place, image in batch.image_rows():
            if image.bidirectional:
                batch.last_seen[place] = positions[place.stop - 1]
        return batch

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Batch":
        column = partial(np.array, dtype=np.int32)
        width = max(len(table) for span in spans for table in span.block_tables)
        block_tables = np.zeros((len(spans[0].block_tables), len(spans), width), np.int32)
        for index, span in enumerate(spans):
            for group, table in enumerate(span.block_tables):
                block_tables[group, index, : len(table)] = table
        batch = cls.from_columns(
            column([token for span in spans for token in span.tokens]),
            first_positions=column([span.start for span in spans]),
            lengths=column([len(span.tokens) for span in spans]),
            samples=column([span.samples for span in spans]),
            fed_rows=column([span.fed_row for span in spans]),
            block_tables=block_tables,
            contexts={index: span.context for index, span in enumerate(spans)},
        )
        targets = [(index, *target) for index, span in enumerate(spans) for target in sorted(span.targets.items())]
        hidden_states = column([span.hidden_states for span in spans])
        return replace(
            batch,
            scored=column([batch.starts[index] + offset for index, offset, _ in targets]),
            targets=column([token for _, _, token in targets]),
            hidden=ranges(batch.starts[1:] - hidden_states, hidden_states),
        )

    @property
    def with_logits(self) -> Ints:
        """The sampled tokens, and then the scored ones."""
        return np.concatenate([self.sampled, self.scored])

    def without_outputs(self) -> "Batch":
        """The same work, where only the cache is to be filled."""
        return replace(self, sampled=_no_tokens(), scored=_no_tokens(), targets=_no_tokens(), hidden=_no_tokens())

    def cache_slots(self, group: int = 0) -> Ints:
        """[tokens]: where each token's key and value go in a group of layers, as block * BLOCK_SIZE + offset."""
        blocks = self.block_tables[group, self.sequences, self.positions // BLOCK_SIZE]
        return blocks * BLOCK_SIZE + self.positions % BLOCK_SIZE

    def places(self) -> list[slice]:
        """Of each sequence's tokens."""
        return list(map(slice, self.starts[:-1].tolist(), self.starts[1:].tolist()))

    def context(self, sequence: int) -> SpanContext:
        return self.contexts.get(sequence, SpanContext())

    def adapter_rows(self) -> dict[Any, Ints]:
        """For each adapter in the batch, its tokens' places."""
        spans: dict[object, list[int]] = {}
        for sequence, context in self.contexts.items():
            if context.adapter:
                spans.setdefault(context.adapter, []).append(sequence)
        lengths = np.diff(self.starts) if spans else self.starts
        return {adapter: ranges(self.starts[own], lengths[own]) for adapter, own in spans.items()}

    def image_rows(self) -> list[tuple[slice, ImageRows]]:
        """With their places among the batch's tokens."""
        rows = []
        for sequence, context in self.contexts.items():
            for image in context.images:
                first = int(self.starts[sequence]) + image.offset
                rows.append((slice(first, first + len(image.features)), image))
        return rows


@dataclass(frozen=True)
class SampleRows:
    """How to choose a token from each row of logits. Arrays are [rows] unless noted; every id is in range."""

    temperature: Floats  # 0 is greedy
    top_k: Ints  # 0 is off
    top_p: Floats
    min_p: Floats
    uniform: Floats  # the row's random number, in [0, 1)
    logprobs: Ints  # how many alternatives to report beside the chosen token, or -1 for no report
    mask_rows: Ints  # the row of `masks`, or -1
    masks: Ints  # [any, ceil(vocabulary / 32)]
    # Row r changes the logits of adjust_tokens[adjust_starts[r]:adjust_starts[r + 1]], which are distinct:
    # a positive logit is divided by the penalty and a negative one multiplied, then the bias is added.
    adjust_starts: Ints
    adjust_tokens: Ints
    adjust_penalties: Floats
    adjust_biases: Floats

    @classmethod
    def of(cls, count: int, masks: Ints | None = None, **columns: ArrayLike) -> "SampleRows":
        """Greedy and with no adjustments, unless `columns` say otherwise. One value stands for every row."""
        floats = {"temperature": 0, "top_p": 1, "min_p": 0, "uniform": 0}
        integers = {"top_k": 0, "logprobs": -1, "mask_rows": -1}
        arrays: dict[str, Any] = {
            name: np.full(count, columns.pop(name, default), dtype)
            for defaults, dtype in ((floats, np.float32), (integers, np.int32))
            for name, default in defaults.items()
        }
        arrays["adjust_starts"] = np.array(columns.pop("adjust_starts", np.zeros(count + 1)), np.int32)
        for name, dtype in (("adjust_tokens", "i4"), ("adjust_penalties", "f4"), ("adjust_biases", "f4")):
            arrays[name] = np.array(columns.pop(name, ()), dtype)
        if columns:
            raise TypeError(f"there is no column {', '.join(columns)}")
        return cls(masks=np.zeros((1, 1), np.int32) if masks is None else masks, **arrays)


@dataclass(frozen=True)
class Sampled:
    tokens: list[int]
    logprobs: dict[int, Logprobs]
    """By row."""
