"""The values that pass between the engine and a model. Plain arrays, so that the engine needs no torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class ImageRows(NamedTuple):
    """Tokens in a row of one span, which stand for a part of an image."""

    offset: int
    features: ImageFeatures
    bidirectional: bool
    """Whether each also sees the later ones."""


class Span(NamedTuple):
    """One sequence's share of a batch."""

    tokens: Sequence[int]
    start: int
    """The position of the first token; everything before it is in the cache."""
    blocks: Sequence[int]
    sampled: int
    """How many of the last tokens need logits."""
    other_blocks: Sequence[Sequence[int]] = ()
    """The block tables of the layer groups after the first."""
    states: Mapping[int, RecurrentState] = {}
    """By position. The one at `start` is read, and the later ones are filled."""
    rope_length: int = 0
    """RoPE that follows a sequence's length takes it to be at least this."""
    images: Sequence[ImageRows] = ()
    prompt_positions: Ints | None = None
    """[axes, prompt tokens], where RoPE follows the layout of images. Later tokens go on from the largest."""


@dataclass(frozen=True)
class Batch:
    """Prefill chunks, decodes and drafts of many sequences, end to end with no padding."""

    tokens: Ints  # [tokens]
    positions: Ints  # [tokens]
    last_seen: Ints  # [tokens]: the last position that each attends to
    slots: Ints  # [tokens]: block * BLOCK_SIZE + offset, where the token's key and value go
    sequences: Ints  # [tokens]: which sequence each belongs to
    starts: Ints  # [sequences + 1]: where each sequence's tokens begin
    block_tables: Ints  # [sequences, most blocks], padded with 0
    sampled: Ints  # [rows]: the tokens that need logits
    spans: Sequence[Span]

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Batch":
        lengths = [len(span.tokens) for span in spans]
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        sequences = np.repeat(np.arange(len(spans), dtype=np.int32), lengths)
        offsets = np.array([span.start for span in spans], dtype=np.int32) - starts[:-1]
        positions = np.arange(starts[-1], dtype=np.int32) + offsets[sequences]
        tables = _stacked([span.blocks for span in spans])
        ends = zip(spans, starts[1:].tolist(), strict=True)
        return cls(
            tokens=np.array([token for span in spans for token in span.tokens], dtype=np.int32),
            positions=positions,
            last_seen=_last_seen(spans, starts, positions),
            slots=_slots(tables, sequences, positions),
            sequences=sequences,
            starts=starts,
            block_tables=tables,
            sampled=np.array([row for span, end in ends for row in range(end - span.sampled, end)], dtype=np.int32),
            spans=spans,
        )

    def image_rows(self) -> Iterator[tuple[slice, ImageFeatures]]:
        """By their place in the batch."""
        for index, span in enumerate(self.spans):
            for rows in span.images:
                first = int(self.starts[index]) + rows.offset
                yield slice(first, first + len(rows.features)), rows.features

    def by_group(self) -> list["Batch"]:
        """This batch with the block tables of each layer group."""
        others = map(_stacked, zip(*(span.other_blocks for span in self.spans), strict=True))
        return [self] + [
            replace(self, block_tables=tables, slots=_slots(tables, self.sequences, self.positions))
            for tables in others
        ]


def _last_seen(spans: Sequence[Span], starts: Ints, positions: Ints) -> Ints:
    last_seen = positions.copy()
    for index, span in enumerate(spans):
        for offset, features, bidirectional in span.images:
            if bidirectional:
                first = starts[index] + offset
                last_seen[first : first + len(features)] = span.start + offset + len(features) - 1
    return last_seen


def _stacked(tables: Sequence[Sequence[int]]) -> Ints:
    stacked = np.zeros((len(tables), max(map(len, tables))), dtype=np.int32)
    for row, table in zip(stacked, tables, strict=True):
        row[: len(table)] = table
    return stacked


def _slots(tables: Ints, sequences: Ints, positions: Ints) -> Ints:
    return tables[sequences, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


@dataclass(frozen=True)
class SampleRows:
    """How to choose a token from each row of logits. Arrays are [rows] unless noted; every id is in range."""

    temperature: Floats  # 0 is greedy
    top_k: Ints  # 0 is off
    top_p: Floats
    min_p: Floats
    uniform: Floats  # the row's random number, in [0, 1)
    drafts: Ints  # the token that was drafted for this position, or -1
    logprobs: Ints  # how many alternatives to report beside the chosen token, or -1 for no report
    mask_rows: Ints  # the row of `masks`, or -1
    masks: Ints  # [any, ceil(vocabulary / 32)]
    # Row r changes the logits of adjust_tokens[adjust_starts[r]:adjust_starts[r + 1]], which are distinct:
    # a positive logit is divided by the penalty and a negative one multiplied, then the bias is added.
    adjust_starts: Ints
    adjust_tokens: Ints
    adjust_penalties: Floats
    adjust_biases: Floats


@dataclass(frozen=True)
class Sampled:
    tokens: list[int]
    confirmed: list[bool]
    """Whether the row chose its draft token, which makes the next row valid."""
    logprobs: dict[int, Logprobs]
    """By row."""
