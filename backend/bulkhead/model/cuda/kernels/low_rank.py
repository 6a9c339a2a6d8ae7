# mypy: allow-untyped-defs, allow-incomplete-defs
"""Adds the updates of any number of adapters to a layer's outputs, in two launches that are the same for any mix.

A tile is up to `TILE_TOKENS` neighbours with one adapter: its first token, their number, and the address of the
adapter's table. That has three words for each layer: the addresses of `down` and of `up`, and the rank, which may be 0.
"""

import torch
import triton
import triton.language as tl

from bulkhead.model.adapters.checkpoint import MAX_RANK

TILE_TOKENS = 16
RANK_STEP = 16
"""Ranks are padded to a multiple of this."""
_SPLITS, _DEPTH_STEP, _COLUMNS = 8, 128, 256


@triton.jit
def _update_of(tiles, layer, WORD: tl.constexpr):
    """The tile's first token, their number, the address of one of the layer's matrices, and the rank."""
    tile = tiles + 3 * tl.program_id(0)
    count = tl.load(tile + 1)
    words = tl.load(tile + 2).to(tl.pointer_type(tl.int64)) + 3 * layer
    return tl.load(tile), count, tl.load(words + WORD, count > 0, other=0), tl.load(words + 2, count > 0, other=0)


@triton.jit(do_not_specialize=["layer"])
def _down(
    inputs, reduced, tiles, layer, DEPTH: tl.constexpr, SPLITS: tl.constexpr, STEP: tl.constexpr,
    TOKENS: tl.constexpr, RANKS: tl.constexpr, MOST_RANKS: tl.constexpr,
):  # fmt: skip
    first, count, address, rank = _update_of(tiles, layer, 0)
    down, split = address.to(tl.pointer_type(inputs.dtype.element_ty)), tl.program_id(1)
    tokens, real = first + tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[:, None] < count
    for first_rank in range(0, rank.to(tl.int32), RANKS):
        ranks = first_rank + tl.arange(0, RANKS)[None, :]
        sums = tl.full([TOKENS, RANKS], 0, tl.float32)
        for start in range(split * STEP, DEPTH, SPLITS * STEP):
            depths = start + tl.arange(0, STEP)
            values = tl.load(inputs + tokens * DEPTH + depths[None, :], real & (depths < DEPTH)[None, :], other=0.0)
            weights = tl.load(down + ranks * DEPTH + depths[:, None], (depths < DEPTH)[:, None], other=0.0)
            sums = tl.dot(values, weights, sums, input_precision="ieee")
        tl.store(reduced + (tokens * SPLITS + split) * MOST_RANKS + ranks, sums, real)


@triton.jit(do_not_specialize=["layer"])
def _up(
    reduced, out, tiles, layer, WIDTH: tl.constexpr, STRIDE: tl.constexpr, SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr, TOKENS: tl.constexpr, RANKS: tl.constexpr, MOST_RANKS: tl.constexpr,
):  # fmt: skip
    first, count, address, rank = _update_of(tiles, layer, 1)
    if rank == 0:
        return
    up, columns = address.to(tl.pointer_type(out.dtype.element_ty)), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tokens, real = first + tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[:, None] < count
    places, real_columns = out + tokens * STRIDE + columns[None, :], (columns < WIDTH)[None, :]
    sums = tl.load(places, real & real_columns, other=0.0).to(tl.float32)
    for first_rank in range(0, rank.to(tl.int32), RANKS):
        ranks = first_rank + tl.arange(0, RANKS)
        values = tl.full([TOKENS, RANKS], 0, tl.float32)
        for split in tl.static_range(SPLITS):
            values += tl.load(reduced + (tokens * SPLITS + split) * MOST_RANKS + ranks[None, :], real, other=0.0)
        weights = tl.load(up + ranks[:, None] * WIDTH + columns[None, :], real_columns, other=0.0)
        sums = tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")
    tl.store(places, sums.to(out.dtype.element_ty), real & real_columns)


def add_updates(inputs: torch.Tensor, out: torch.Tensor, tiles: torch.Tensor, layer: int) -> None:
    """inputs: [tokens, depth], contiguous. out: [tokens, width], perhaps some columns of a wider tensor.

    Both have the type of the adapters' matrices, which are [rank, depth] and [rank, width].
    """
    (tokens, depth), width = inputs.shape, out.shape[1]
    reduced = inputs.new_empty((tokens, _SPLITS, MAX_RANK), dtype=torch.float32)
    sizes = TILE_TOKENS, RANK_STEP, MAX_RANK
    _down[(len(tiles), _SPLITS)](inputs, reduced, tiles, layer, depth, _SPLITS, _DEPTH_STEP, *sizes)
    _up[(len(tiles), triton.cdiv(width, _COLUMNS))](
        reduced, out, tiles, layer, width, out.stride(0), _SPLITS, _COLUMNS, *sizes
    )
