# mypy: allow-untyped-defs, allow-incomplete-defs
"""Paged attention for a flat batch. A decode, a draft and a prefill chunk differ only in how full their tiles are.

A tile is some consecutive tokens of one sequence. One program takes a tile, the query heads that share a KV head,
and one split of the context. Keys and values are stored as [slots, kv_heads, head_size].
"""

import torch
import triton
import triton.language as tl

from bulkhead.model.attention import Variant
from bulkhead.model.cuda.step import Step
from bulkhead.protocol.prompt import BLOCK_SIZE

_KEY_TILE_BYTES = 16 << 10  # keeps a program within the 99 KB of shared memory that the smaller GPUs have
_SPLIT_KEYS = tl.constexpr(1024)  # a context gets another split for each of these, as far as there are any


@triton.jit
def _store(
    keys, values, key_cache, value_cache, slots,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)
    real = (columns < WIDTH) & (slot >= 0)
    tl.store(key_cache + slot * STRIDE + columns, tl.load(keys + token * WIDTH + columns, real), real)
    tl.store(value_cache + slot * STRIDE + columns, tl.load(values + token * WIDTH + columns, real), real)


def store(keys: torch.Tensor, values: torch.Tensor, cache: torch.Tensor, step: Step) -> None:
    """keys, values: [tokens, kv_heads, head_size]. cache: one layer's keys and values."""
    width = keys.shape[1] * keys.shape[2]
    _store[(len(keys),)](
        keys.contiguous(), values.contiguous(), cache[0], cache[1], step.slots,
        width, triton.next_power_of_2(width), cache.stride(1),
    )  # fmt: skip


@triton.jit(do_not_specialize=["least_splits"])
def _attend(
    queries, key_cache, value_cache, sinks, tiles, tables, last_seen, out, log_totals, scale, least_splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFT_CAP: tl.constexpr,
    PAGE: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile, kv_head, split, splits = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    count = tl.load(tile + 1)
    if count == 0:
        return
    first_token, first_position, table = tl.load(tile), tl.load(tile + 2), tables + tl.load(tile + 3)

    rows, columns = tl.arange(0, ROWS), tl.arange(0, PADDED_SIZE)[None, :]
    heads = kv_head * GROUP + rows % GROUP
    positions = first_position + rows // GROUP
    places = (first_token + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    real_rows = rows // GROUP < count
    real = real_rows[:, None] & (columns < SIZE)
    query = tl.load(queries + places[:, None] * SIZE + columns, real, other=0.0)

    lasts = tl.load(last_seen + first_token + rows // GROUP, real_rows, other=0)
    begin, end = 0, tl.load(last_seen + first_token + count - 1) + 1
    if WINDOW > 0:
        begin = tl.maximum(first_position - WINDOW + 1, 0)
    if CHUNK > 0:
        begin = first_position // CHUNK * CHUNK
    used = tl.minimum(splits, tl.maximum(least_splits, (end - begin + _SPLIT_KEYS - 1) // _SPLIT_KEYS))
    share = (end - begin + used * KEYS - 1) // (used * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)
    if log_totals is not None:  # noqa: SIM102  # the first condition is settled at compile time
        if begin >= end:
            tl.store(log_totals + places * splits + split, float("-inf"), real_rows)
            return

    # The running softmax. `top` starts finite, so that a row that sees no key of this split gives 0 and not NaN.
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.full([ROWS], 0, tl.float32)
    mixed = tl.full([ROWS, PADDED_SIZE], 0, tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), top)
        total = tl.where(split == 0, total + 1, total)

    for start in range(begin, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        slots = tl.load(table + seen // PAGE, seen < end, other=0).to(tl.int64) * PAGE + seen % PAGE
        offsets = slots[:, None] * STRIDE + kv_head * SIZE + columns
        # A slot past the end may hold another request's NaN, which a weight of 0 would not remove.
        written = (seen < end)[:, None] & (columns < SIZE)
        key = tl.load(key_cache + offsets, written, other=0.0)
        value = tl.load(value_cache + offsets, written, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP - 2 * SOFT_CAP / (tl.exp(scores * (2 / SOFT_CAP)) + 1)  # cap * tanh(scores / cap)
        visible = (seen[None, :] <= lasts[:, None]) & (seen < end)[None, :]
        if WINDOW > 0:
            visible &= positions[:, None] - seen[None, :] < WINDOW
        if CHUNK > 0:
            visible &= positions[:, None] // CHUNK == seen[None, :] // CHUNK
        scores = tl.where(visible, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        top = new_top

    total = tl.where(total == 0, 1.0, total)
    places = places * splits + split
    tl.store(out + places[:, None] * SIZE + columns, (mixed / total[:, None]).to(out.dtype.element_ty), real)
    if log_totals is not None:
        tl.store(log_totals + places, top + tl.log(total), real_rows)


@triton.jit
def _merge(parts, log_totals, out, SPLITS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr):
    place = tl.program_id(0).to(tl.int64)
    splits, columns = place * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED_SIZE)
    logs = tl.load(log_totals + splits)
    weights = tl.exp(logs - tl.max(logs, 0))
    written = (logs != float("-inf"))[:, None] & (columns < SIZE)[None, :]
    part = tl.load(parts + splits[:, None] * SIZE + columns[None, :], written, other=0.0)
    mixed = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + place * SIZE + columns, mixed.to(out.dtype.element_ty), columns < SIZE)


def attend(queries: torch.Tensor, cache: torch.Tensor, step: Step, variant: Variant) -> torch.Tensor:
    """queries: [tokens, heads, head_size], whose own keys and values are already in `cache`."""
    queries = queries.contiguous()
    (tokens, heads, size), kv_heads = queries.shape, cache.shape[2]
    padded_size = max(16, triton.next_power_of_2(size))
    out = parts = torch.empty_like(queries)
    log_totals = None
    if step.splits > 1:
        parts = queries.new_empty((tokens, heads, step.splits, size), dtype=torch.float32)
        log_totals = queries.new_empty((tokens, heads, step.splits), dtype=torch.float32)
    _attend[(len(step.tiles), kv_heads, step.splits)](
        queries, cache[0], cache[1], variant.sinks, step.tiles, step.tables, step.last_seen, parts, log_totals,
        float(variant.scale), step.least_splits,
        KV_HEADS=kv_heads, GROUP=heads // kv_heads, SIZE=size, PADDED_SIZE=padded_size,
        WINDOW=variant.window or 0, CHUNK=variant.chunk or 0, SOFT_CAP=float(variant.soft_cap or 0),
        PAGE=BLOCK_SIZE, STRIDE=cache.stride(1), ROWS=step.tile_rows,
        KEYS=min(64, max(16, _KEY_TILE_BYTES // (padded_size * queries.itemsize))),
        num_warps=8 if step.tile_rows * padded_size > 64 * 128 else 4, num_stages=2,
    )  # fmt: skip
    if step.splits > 1:
        _merge[(tokens * heads,)](parts, log_totals, out, step.splits, size, padded_size)
    return out
