# mypy: allow-untyped-defs, allow-incomplete-defs
"""A product with one matrix for each group of rows. The groups' sizes stay on the device, so the host never waits."""

import torch
import triton
import triton.language as tl

from bulkhead.model.linear import Linear

_COLUMNS, _DEPTH = 64, 64


@triton.jit
def _grouped_product(
    inputs, weights, biases, out, starts, tile_starts, tile_groups,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    GROUP_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, DEPTH_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    group = tl.load(tile_groups + tile).to(tl.int64)
    if group >= GROUPS:
        return
    rows = tl.load(starts + group).to(tl.int64) + (tile - tl.load(tile_starts + group)) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real_rows, real_columns = (rows < tl.load(starts + group + 1))[:, None], (columns < WIDTH)[None, :]
    matrix = weights + group * GROUP_STRIDE + columns[None, :] * COLUMN_STRIDE

    sums = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for start in range(0, DEPTH, STEP):
        depths = start + tl.arange(0, STEP)
        left = tl.load(
            inputs + rows[:, None] * DEPTH + depths[None, :], real_rows & (depths < DEPTH)[None, :], other=0.0
        )
        right = tl.load(matrix + depths[:, None] * DEPTH_STRIDE, real_columns & (depths < DEPTH)[:, None], other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if biases is not None:
        sums += tl.load(biases + group * WIDTH + columns[None, :], real_columns, other=0.0).to(tl.float32)
    tl.store(out + rows[:, None] * WIDTH + columns[None, :], sums.to(out.dtype.element_ty), real_rows & real_columns)


def grouped_linear(layer: Linear, inputs: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """With `layer` given, a `GroupedLinear`."""
    groups, width, depth = layer.tensor.shape
    inputs = inputs.to(layer.tensor.dtype).contiguous()
    out = inputs.new_empty((len(inputs), width))
    rows = 64 if len(inputs) > 16 * groups else 16
    tile_starts, tile_groups = plan_tiles(starts, len(inputs), rows)
    _grouped_product[(len(tile_groups), triton.cdiv(width, _COLUMNS))](
        inputs, layer.tensor, layer.bias, out, starts, tile_starts, tile_groups,
        groups, width, depth, *layer.tensor.stride(), rows, _COLUMNS, _DEPTH, num_stages=2,
    )  # fmt: skip
    return out


def plan_tiles(starts: torch.Tensor, rows: int, tile_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's first tile, and each tile's group. There are tiles to spare, whose group is past the last."""
    counts = (starts.diff() + tile_rows - 1) // tile_rows
    ends = counts.cumsum(0)
    tiles = torch.arange(rows // tile_rows + min(len(counts), rows), device=starts.device)
    return ends - counts, torch.searchsorted(ends, tiles, right=True)
