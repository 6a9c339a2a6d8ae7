# mypy: allow-untyped-defs, allow-incomplete-defs
"""Products that read weights of 8 and 4 bits as they are stored, for one matrix or for a mixture's experts.

PyTorch's own operators cover only evenly spaced levels in bfloat16, or need the activations rounded, and none groups.
A level is exact in any of the activations' types, so it goes into the product as it is, and its scale is applied after.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from bulkhead.model.cuda.kernels.experts import plan_tiles

_COLUMNS = 64
_PROGRAMS_PER_PROCESSOR = 2
_SPLIT_DEPTH = 1024
"""The least that a split has, which keeps the partial sums small beside the weights."""
_SUMMED = 1024
_TWO_TO_23 = tl.constexpr(1 << 23)
_BITS_OF_TWO_TO_23 = tl.constexpr(0x4B000000)
FLOAT8_FACTOR = 256
"""The kernel reads an E4M3 code as a float16 that is this much too small."""


class SpanMatrix(NamedTuple):
    """A span is the 32, 64 or 128 neighbours in a row that share a scale. A tile's codes lie in one run of memory."""

    codes: torch.Tensor  # uint8 [groups, spans, width, bytes]; with 4 bits, a span's second half is in the high ones
    scales: torch.Tensor  # [groups, spans, width]
    zeros: torch.Tensor | None  # int8, as `scales`
    bias: torch.Tensor | None  # [groups, width]
    bits: int
    table: torch.Tensor | None
    """Each code's level, in the activations' type. Without it, an integer's is the code less half of its range."""
    is_float8: bool


@triton.jit
def _levels(codes, offsets, table, FLOAT8: tl.constexpr):
    if FLOAT8:
        levels = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    elif table is not None:  # selecting from registers compiles to twice the instructions
        levels = tl.load(table + codes)
    else:  # a GPU converts integers to floats at an eighth of the rate at which it adds
        levels = (codes | _BITS_OF_TWO_TO_23).to(tl.float32, bitcast=True) - offsets
    return levels


@triton.jit(do_not_specialize=["count"])
def _quantised_product(
    inputs, codes, scales, zeros, table, biases, out, count, starts, tile_starts, tile_groups,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, SPANS: tl.constexpr,
    BYTES: tl.constexpr, HALVES: tl.constexpr, OFFSET: tl.constexpr, FLOAT8: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tile, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    group, first_row, end_row = tile * 0, tile * ROWS, count
    if starts is not None:
        group = tl.load(tile_groups + tile).to(tl.int64)
        if group >= GROUPS:
            return
        first_row = tl.load(starts + group) + (tile - tl.load(tile_starts + group)) * ROWS
        end_row = tl.load(starts + group + 1)
    # The weights are the left operand, whose tiles the tensor cores want to be the tall ones.
    rows, columns = first_row + tl.arange(0, ROWS)[None, :], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    real_rows, real_columns = rows < end_row, columns < WIDTH

    sums = tl.full([COLUMNS, ROWS], 0, tl.float32)
    share = tl.cdiv(SPANS, tl.num_programs(2))
    for span in range(split * share, tl.minimum(SPANS, (split + 1) * share)):
        places = (group * SPANS + span) * WIDTH + columns
        stored = tl.load(codes + places * BYTES + tl.arange(0, BYTES)[None, :], real_columns, other=0).to(tl.int32)
        offsets = tl.full([COLUMNS, 1], _TWO_TO_23 + OFFSET, tl.float32)
        if zeros is not None:
            offsets += tl.load(zeros + places, real_columns, other=0).to(tl.float32)
        products = tl.full([COLUMNS, ROWS], 0, tl.float32)
        for half in tl.static_range(HALVES):
            depths = (span * HALVES + half) * BYTES + tl.arange(0, BYTES)[:, None]
            values = tl.load(inputs + rows * DEPTH + depths, real_rows & (depths < DEPTH), other=0.0)
            own = stored >> 4 * half & 15 if HALVES == 2 else stored
            levels = _levels(own, offsets, table, FLOAT8).to(values.dtype)
            products = tl.dot(levels, values, products, input_precision="ieee")
        sums += products * tl.load(scales + places, real_columns, other=0.0).to(tl.float32)
    if biases is not None:
        sums += tl.load(biases + group * WIDTH + columns, real_columns & (split == 0), other=0.0).to(tl.float32)
    tl.store(out + (split * count + rows) * WIDTH + columns, sums.to(out.dtype.element_ty), real_rows & real_columns)


@triton.jit(do_not_specialize=["size", "splits"])
def _add_splits(parts, out, size, splits, COUNT: tl.constexpr):
    places = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    sums = tl.full([COUNT], 0, tl.float32)
    for split in range(splits):
        sums += tl.load(parts + split * size + places, places < size, other=0.0)
    tl.store(out + places, sums.to(out.dtype.element_ty), places < size)


def quantised_linear(
    matrix: SpanMatrix, inputs: torch.Tensor, starts: torch.Tensor | None, processors: int
) -> torch.Tensor:
    """inputs: [rows, depth], contiguous. With `starts`, as a `GroupedLinear`."""
    (groups, spans, width, size), (count, depth) = matrix.codes.shape, inputs.shape
    rows = min(64, max(16, triton.next_power_of_2(triton.cdiv(count, groups))))
    tile_starts, tile_groups = (None, None) if starts is None else plan_tiles(starts, count, rows)
    tiles = triton.cdiv(count, rows) if tile_groups is None else len(tile_groups)
    # A few rows give too few tiles to draw the memory's whole bandwidth, so the depth is split as well.
    column_tiles = triton.cdiv(width, _COLUMNS)
    splits = max(1, min(depth // _SPLIT_DEPTH, _PROGRAMS_PER_PROCESSOR * processors // (tiles * column_tiles)))
    out = inputs.new_empty((count, width))
    parts = out if splits == 1 else inputs.new_empty((splits, count, width), dtype=torch.float32)
    _quantised_product[(tiles, column_tiles, splits)](
        inputs, matrix.codes, matrix.scales, matrix.zeros, matrix.table, matrix.bias, parts, count,
        starts, tile_starts, tile_groups, groups, width, depth, spans,
        size, 8 // matrix.bits, 1 << matrix.bits - 1, matrix.is_float8, rows, _COLUMNS,
        num_stages=4 if rows == 16 else 3 if inputs.itemsize < 4 else 2,
    )  # fmt: skip
    if splits > 1:
        _add_splits[(triton.cdiv(out.numel(), _SUMMED),)](parts, out, out.numel(), splits, _SUMMED)
    return out
