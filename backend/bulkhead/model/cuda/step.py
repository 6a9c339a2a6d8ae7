"""A batch as the kernels read it, in one buffer that stays where it is so that CUDA graphs can point into it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from bulkhead.model.architecture import AttentionLayer
from bulkhead.model.batch import Batch, Ints
from bulkhead.model.cuda.device import ALIGNMENT, Device
from bulkhead.model.runner import Capacity
from bulkhead.protocol.prompt import BLOCK_SIZE

BUCKETS = (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, 513, 32))
"""The token counts that get a graph. A larger step keeps the GPU busy for longer than it takes to launch."""

_PROGRAMS_PER_PROCESSOR = 4
_MAX_SPLITS = 32
_LONG_SPLITS = 8
_LONG_CONTEXT = 2048


@dataclass(frozen=True)
class Step:
    tokens: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    last_seen: torch.Tensor  # [tokens]
    slots: torch.Tensor  # [tokens], -1 for padding
    tiles: torch.Tensor  # [tiles, 4]: first token, number of tokens (0 for padding), first position, start in `tables`
    tables: torch.Tensor  # [sequences, blocks]
    wanted: torch.Tensor  # [any]: the tokens that need logits, and then those whose hidden states are wanted
    tile_rows: int
    """A tile has a row for each token and each query head that shares a KV head."""
    splits: int
    """Into how many parts a long context can be cut, so that it does not set the step's pace."""
    least_splits: int
    """Into how many parts each context is cut, so that a small batch still fills the GPU."""


def buckets(batch_tokens: int) -> list[int]:
    """Those that a batch within the limit can need."""
    return [size for smaller, size in zip((0, *BUCKETS), BUCKETS, strict=False) if smaller < batch_tokens]


def bucket_for(batch: Batch, captured: Iterable[int]) -> int | None:
    return min((size for size in captured if size >= len(batch.tokens)), default=None)


class StepBuffer:
    def __init__(self, device: Device, shape: AttentionLayer, capacity: Capacity) -> None:
        self._device = device
        self._group, self._kv_heads = shape.heads // shape.kv_heads, shape.kv_heads
        self._has_long_contexts = capacity.context > _LONG_CONTEXT
        tokens = max(capacity.batch_tokens, *buckets(capacity.batch_tokens))
        tables = capacity.sequences * -(-capacity.context // BLOCK_SIZE)
        self._buffer = torch.zeros(11 * tokens + tables + 7 * ALIGNMENT, dtype=torch.int32, device=device.where)

    def write(self, batch: Batch, bucket: int | None = None, group: int = 0) -> Step:
        """With `bucket`, all that a graph reads has the same address, and the same launch sizes, for every batch."""
        size = bucket or len(batch.tokens)
        tile_rows = max(16 if size <= BUCKETS[-1] else 64, 1 << (self._group - 1).bit_length())
        tables = batch.block_tables[group, :, : batch.positions.max() // BLOCK_SIZE + 1]
        tiles = _tiles(batch, tile_rows // self._group, tables.shape[1])
        arrays = {
            "tokens": _padded(batch.tokens, size, 0),
            "positions": _padded(batch.positions, size, 0),
            "last_seen": _padded(batch.last_seen, size, 0),
            "slots": _padded(batch.cache_slots(group), size, -1),
            "tiles": _padded(tiles, bucket or len(tiles), 0),
            "tables": tables,
            "wanted": np.concatenate([batch.with_logits, batch.hidden]),
        }
        wanted = self._device.processors * _PROGRAMS_PER_PROCESSOR // (size * self._kv_heads)
        least_splits = min(_MAX_SPLITS, 1 << max(0, wanted.bit_length() - 1))
        splits = max(least_splits, _LONG_SPLITS if size <= BUCKETS[-1] and self._has_long_contexts else 1)
        tensors = dict(zip(arrays, self._device.upload_into(self._buffer, list(arrays.values())), strict=True))
        return Step(**tensors, tile_rows=tile_rows, splits=splits, least_splits=least_splits)


def _tiles(batch: Batch, tile_tokens: int, table_width: int) -> Ints:
    offsets = np.arange(len(batch.tokens)) - batch.starts[batch.sequences]
    firsts = np.flatnonzero(offsets % tile_tokens == 0)
    counts = np.diff(firsts, append=len(batch.tokens))
    columns = (firsts, counts, batch.positions[firsts], batch.sequences[firsts] * table_width)
    return np.stack(columns, axis=1).astype(np.int32)


def _padded(array: Ints, length: int, filler: int) -> Ints:
    padded = np.full((length, *array.shape[1:]), filler, dtype=np.int32)
    padded[: len(array)] = array
    return padded
