# mypy: allow-untyped-defs, allow-incomplete-defs
"""What a Llama-shaped layer does between its matrix products. Arithmetic is in float32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from bulkhead.model.cuda.step import Step

_GATE_COLUMNS = 1024


class HeadNorms(NamedTuple):
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None


@triton.jit
def _add_and_norm(stream, update, weight, summed, normed, epsilon, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr):
    columns = tl.arange(0, PADDED_WIDTH)
    offsets, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(stream + offsets, real, other=0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + offsets, real, other=0.0).to(tl.float32)
        tl.store(summed + offsets, row.to(summed.dtype.element_ty), real)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon)
    row *= tl.load(weight + columns, real, other=0.0).to(tl.float32)
    tl.store(normed + offsets, row.to(normed.dtype.element_ty), real)


def add_and_norm(
    stream: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The residual stream plus `update`, and the RMS norm of that. All are [tokens, width]."""
    tokens, width = stream.shape
    summed, normed = stream if update is None else torch.empty_like(stream), torch.empty_like(stream)
    _add_and_norm[(tokens,)](
        stream, update, weight, summed, normed, epsilon, width, triton.next_power_of_2(width), num_warps=8
    )
    return summed, normed


@triton.jit
def _rotate(
    source, target, rotation, norm, epsilon,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    """One token's heads. Column i of a head turns with column i + HALF."""
    heads, columns = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    offsets, inside = heads * (2 * HALF) + columns, columns < HALF
    real = (heads < HEADS) & inside
    low = tl.load(source + offsets, real, other=0.0).to(tl.float32)
    high = tl.load(source + offsets + HALF, real, other=0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= factor * tl.load(norm + columns, inside, other=0.0).to(tl.float32)
        high *= factor * tl.load(norm + columns + HALF, inside, other=0.0).to(tl.float32)
    cosines = tl.load(rotation + columns, inside, other=0.0)
    sines = tl.load(rotation + columns + HALF, inside, other=0.0)
    tl.store(target + offsets, (low * cosines - high * sines).to(target.dtype.element_ty), real)
    tl.store(target + offsets + HALF, (high * cosines + low * sines).to(target.dtype.element_ty), real)


@triton.jit
def _rotate_and_store(
    qkv, queries, key_cache, value_cache, positions, slots, rotations, query_norm, key_norm, epsilon,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr,
    HALF: tl.constexpr, PADDED_HALF: tl.constexpr, ROTATION_STRIDE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    rotation = rotations + tl.load(positions + token).to(tl.int64) * ROTATION_STRIDE
    query_width, kv_width = HEADS * 2 * HALF, KV_HEADS * 2 * HALF
    query = qkv + token * (query_width + 2 * kv_width)
    key, value = query + query_width, query + query_width + kv_width
    query_out, key_out = queries + token * query_width, key_cache + slot * kv_width
    _rotate(query, query_out, rotation, query_norm, epsilon, HEADS, PADDED_HEADS, HALF, PADDED_HALF)
    _rotate(key, key_out, rotation, key_norm, epsilon, KV_HEADS, PADDED_KV_HEADS, HALF, PADDED_HALF)
    columns = tl.arange(0, PADDED_KV_HEADS * 2 * PADDED_HALF)
    real = columns < kv_width
    tl.store(value_cache + slot * kv_width + columns, tl.load(value + columns, real), real)


def rotate_and_store(
    qkv: torch.Tensor, cache: torch.Tensor, step: Step, rotations: torch.Tensor, norms: HeadNorms, epsilon: float
) -> torch.Tensor:
    """Norm and rotate the queries and keys, put the keys and values in `cache`, and return the queries."""
    kv_heads, size = cache.shape[2:]
    heads = qkv.shape[1] // size - 2 * kv_heads
    queries = qkv.new_empty((len(qkv), heads, size))
    _rotate_and_store[(len(qkv),)](
        qkv, queries, cache[0], cache[1], step.positions, step.slots, rotations,
        norms.query_norm, norms.key_norm, epsilon,
        heads, triton.next_power_of_2(heads), kv_heads, triton.next_power_of_2(kv_heads),
        size // 2, triton.next_power_of_2(size // 2), rotations.stride(0),
    )  # fmt: skip
    return queries


@triton.jit
def _gate(gate_up, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source, real = gate_up + token * (2 * WIDTH) + columns, columns < WIDTH
    gates = tl.load(source, real, other=0.0).to(tl.float32)
    ups = tl.load(source + WIDTH, real, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, (gates / (1 + tl.exp(-gates)) * ups).to(out.dtype.element_ty), real)


def gate(gate_up: torch.Tensor) -> torch.Tensor:
    """SiLU of each row's first half, times its second half."""
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty((tokens, width))
    _gate[(tokens, triton.cdiv(width, _GATE_COLUMNS))](gate_up, out, width, _GATE_COLUMNS)
    return out
