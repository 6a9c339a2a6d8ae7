"""The values that pass between the engine and a model. Plain arrays, so that the engine needs no torch."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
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
    fed_row: int = -1
    """The row of the step before whose sampled token takes the place of the first of `tokens`, on the device."""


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
    fed: Ints  # [2, any]: the tokens that the step before samples, and its row for each
    spans: Sequence[Span]

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Batch":
        columns: Any = Span._make(zip(*spans, strict=True))  # each field holds that of every span
        lengths, first_positions, sampled, fed_rows = (
            np.fromiter(column, np.int32, len(spans))
            for column in (map(len, columns.tokens), columns.start, columns.sampled, columns.fed_row)
        )
        starts = np.zeros(len(spans) + 1, np.int32)
        lengths.cumsum(out=starts[1:])
        sequences = np.arange(len(spans), dtype=np.int32).repeat(lengths)
        places = np.arange(starts[-1], dtype=np.int32)
        positions = places + (first_positions - starts[:-1])[sequences]
        tables, is_fed = _stacked(columns.blocks), fed_rows >= 0
        return cls(
            tokens=np.fromiter(chain.from_iterable(columns.tokens), np.int32, len(places)),
            positions=positions,
            last_seen=_last_seen(spans, starts, positions) if any(columns.images) else positions.copy(),
            slots=_slots(tables, sequences, positions),
            sequences=sequences,
            starts=starts,
            block_tables=tables,
            sampled=places[places >= (starts[1:] - sampled)[sequences]],
            fed=np.stack([starts[:-1][is_fed], fed_rows[is_fed]]),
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
        if not self.spans[0].other_blocks:
            return [self]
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
    """The engine's tables are arrays, which are copied whole."""
    joined, lengths = array("i"), np.fromiter(map(len, tables), np.int32, len(tables))
    for table in tables:
        joined.extend(table)
    stacked = np.zeros((len(tables), lengths.max()), dtype=np.int32)
    stacked[np.arange(stacked.shape[1]) < lengths[:, None]] = joined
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

    @classmethod
    def of(cls, count: int, masks: Ints | None = None, **columns: ArrayLike) -> "SampleRows":
        """Greedy and with no adjustments, unless `columns` say otherwise. One value stands for every row."""
        floats = {"temperature": 0, "top_p": 1, "min_p": 0, "uniform": 0}
        integers = {"top_k": 0, "drafts": -1, "logprobs": -1, "mask_rows": -1}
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
    confirmed: list[bool]
    """Whether the row chose its draft token, which makes the next row valid."""
    logprobs: dict[int, Logprobs]
    """By row."""
