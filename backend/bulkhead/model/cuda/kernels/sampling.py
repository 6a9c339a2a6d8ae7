# mypy: allow-untyped-defs, allow-incomplete-defs
"""The rules of `bulkhead.model.sampling` as kernels. No value of a request is used as an address unchecked."""

import torch
import triton
import triton.language as tl

from bulkhead.model.batch import NOT_FINITE, NOTHING_ALLOWED

_COLUMNS = 4096
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_NOTHING_ALLOWED = tl.constexpr(NOTHING_ALLOWED)


@triton.jit
def _mask(logits, sources, mask_rows, masks, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source, real = tl.load(sources + row).to(tl.int64), columns < WIDTH
    mask_row = tl.load(mask_rows + source).to(tl.int64)
    values = tl.load(logits + source * WIDTH + columns, real).to(tl.float32)
    if mask_row >= 0:
        words = tl.load(masks + mask_row * ((WIDTH + 31) // 32) + columns // 32, real, other=0)
        values = tl.where((words >> (columns % 32)) & 1 != 0, values, float("-inf"))
    tl.store(out + row * WIDTH + columns, values, real)


def masked(logits: torch.Tensor, which: torch.Tensor, mask_rows: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """A float32 copy of the rows `which`, with -inf where their masks forbid."""
    width = logits.shape[1]
    out = logits.new_empty((len(which), width), dtype=torch.float32)
    _mask[(len(which), triton.cdiv(width, _COLUMNS))](logits, which, mask_rows, masks, out, width, _COLUMNS)
    return out


@triton.jit(do_not_specialize=["count"])
def _adjust(values, rows, tokens, penalties, biases, count, WIDTH: tl.constexpr, ENTRIES: tl.constexpr):
    entries = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    token = tl.load(tokens + entries, entries < count, other=-1)
    real = (token >= 0) & (token < WIDTH)
    places = values + tl.load(rows + entries, real, other=0).to(tl.int64) * WIDTH + token
    value, penalty = tl.load(places, real, other=0.0), tl.load(penalties + entries, real, other=1.0)
    value = tl.where(value > 0, value / penalty, value * penalty) + tl.load(biases + entries, real, other=0.0)
    tl.store(places, value, real)


def adjust(
    values: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, penalties: torch.Tensor, biases: torch.Tensor
) -> None:
    """In place. The other tensors have one entry for each logit to change."""
    if count := len(tokens):
        _adjust[(triton.cdiv(count, 1024),)](values, rows, tokens, penalties, biases, count, values.shape[1], 1024)


@triton.jit
def _best(row, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """The largest value, with NaN counted as +inf, and its first place."""
    tops, places = tl.full([COLUMNS], float("-inf"), tl.float32), tl.full([COLUMNS], 0, tl.int32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = tl.load(row + columns, columns < WIDTH, other=float("-inf"))
        values = tl.where(values < float("inf"), values, float("inf"))
        places = tl.where(values > tops, columns, places)
        tops = tl.maximum(tops, values)
    top = tl.max(tops, 0)
    return top, tl.min(tl.where(tops == top, places, WIDTH), 0)


@triton.jit
def _masses(row, start, floor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Some weights as integers, whose sum does not depend on its order. Those below `floor` give 0."""
    columns = start + tl.arange(0, COLUMNS)
    weights = tl.load(row + columns, columns < WIDTH, other=0.0)
    return (tl.where(weights >= floor, weights, 0.0) * 1099511627776.0).to(tl.int64)  # 2**40


@triton.jit
def _total(row, floor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    sums = tl.full([COLUMNS], 0, tl.int64)
    for start in range(0, WIDTH, COLUMNS):
        sums += _masses(row, start, floor, WIDTH, COLUMNS)
    return tl.sum(sums, 0)


@triton.jit
def _threshold(row, target, BY_MASS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """The largest threshold at which the number, or the mass, of the weights that reach it is at least `target`.

    Floats in [0, 1] are ordered like their 30 low bits. Each pass over the row settles two of those.
    """
    found, digits = tl.full([], 0, tl.int32), tl.arange(0, 4)
    for index in range(15):
        shift = 28 - 2 * index
        candidates = found + (digits << shift)
        sums = tl.full([4, COLUMNS], 0, tl.int64)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            weights = tl.load(row + columns, columns < WIDTH, other=0.0)
            measures = (weights * 1099511627776.0).to(tl.int64) if BY_MASS else (columns < WIDTH).to(tl.int64)
            sums += tl.where(weights.to(tl.int32, bitcast=True) >= candidates[:, None], measures, 0)
        found = tl.max(tl.where(tl.sum(sums, 1) >= target, candidates, found), 0)
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _cut(row, floor, top_k, top_p, total, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """The least weight that top_k and then top_p keep. `total` is the mass of all weights that reach `floor`."""
    if top_k > 0:
        floor = tl.maximum(floor, _threshold(row, top_k, False, WIDTH, COLUMNS))
        total = _total(row, floor, WIDTH, COLUMNS)
    if top_p < 1:
        floor = tl.maximum(floor, _threshold(row, _share(total, top_p), True, WIDTH, COLUMNS))
    return floor


@triton.jit
def _share(total, top_p):
    return tl.maximum((total.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _gather(row, bound, kept, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Copy the weights that reach `bound` to `kept`, as far as it has room, and count them."""
    count = tl.full([], 0, tl.int32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        weights = tl.load(row + columns, columns < WIDTH, other=0.0)
        reach = (weights >= bound) & (weights > 0)
        places = count + tl.cumsum(reach.to(tl.int32), 0) - 1
        tl.store(kept + places, weights, reach & (places < COLUMNS))
        count += tl.sum(reach.to(tl.int32), 0)
    lanes = tl.arange(0, COLUMNS)
    tl.store(kept + lanes, 0.0, lanes >= count)
    return count


@triton.jit
def _draw(row, floor, uniform, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """The first token at which the running mass exceeds `uniform` of the whole: first its chunk, then its place."""
    point = (_total(row, floor, WIDTH, COLUMNS).to(tl.float64) * uniform.to(tl.float64)).to(tl.int64)
    chunk, running, before = tl.full([], 0, tl.int32), tl.full([], 0, tl.int64), tl.full([], 0, tl.int64)
    for start in range(0, WIDTH, COLUMNS):
        running += tl.sum(_masses(row, start, floor, WIDTH, COLUMNS), 0)
        chunk = tl.where(running <= point, start + COLUMNS, chunk)
        before = tl.where(running <= point, running, before)
    passed = before + tl.cumsum(_masses(row, chunk, floor, WIDTH, COLUMNS), 0) <= point
    return tl.minimum(chunk + tl.sum(passed.to(tl.int32), 0), WIDTH - 1)


@triton.jit
def _choose(
    values, temperatures, top_ks, top_ps, min_ps, uniforms, scratch, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    index = tl.program_id(0)
    row, temperature = values + index.to(tl.int64) * WIDTH, tl.load(temperatures + index)
    top, token = _best(row, WIDTH, COLUMNS)
    if top == float("inf"):
        token = tl.full([], _NOT_FINITE, tl.int32)
    elif top == float("-inf"):
        token = tl.full([], _NOTHING_ALLOWED, tl.int32)
    elif temperature > 0:
        kept, largest = scratch + index.to(tl.int64) * COLUMNS, tl.full([COLUMNS], 0, tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            weights = tl.exp((tl.load(row + columns, columns < WIDTH, other=float("-inf")) - top) / temperature)
            weights = tl.minimum(weights, 1.0)
            tl.store(row + columns, weights, columns < WIDTH)
            largest = tl.maximum(largest, weights)
        tl.store(kept + tl.arange(0, COLUMNS), largest)
        tl.debug_barrier()  # a thread may go on to read weights that another wrote
        floor, top_k, top_p = tl.load(min_ps + index), tl.load(top_ks + index), tl.load(top_ps + index)
        if (top_k > 0) | (top_p < 1):
            # The cut among each column's largest weight is at or below the true cut. Few weights reach it, so the
            # search, which takes 15 passes, runs on a copy of those.
            total = tl.full([], 0, tl.int64)
            if top_k > 0:
                bound = _threshold(kept, top_k, False, COLUMNS, COLUMNS)
            else:
                total = _total(row, floor, WIDTH, COLUMNS)
                bound = _threshold(kept, _share(total, top_p), True, COLUMNS, COLUMNS)
            tl.debug_barrier()
            count = _gather(row, tl.maximum(bound, floor), kept, WIDTH, COLUMNS)
            tl.debug_barrier()
            if count <= COLUMNS:
                floor = _cut(kept, floor, top_k, top_p, total, COLUMNS, COLUMNS)
            else:
                floor = _cut(row, floor, top_k, top_p, total, WIDTH, COLUMNS)
        token = _draw(row, floor, tl.load(uniforms + index), WIDTH, COLUMNS)
    tl.store(out + index, token)


def choose(
    values: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    min_p: torch.Tensor,
    uniform: torch.Tensor,
) -> torch.Tensor:
    """Each row's token, or NOT_FINITE or NOTHING_ALLOWED. Overwrites `values`."""
    rows, width = values.shape
    tokens = values.new_empty(rows, dtype=torch.int32)
    scratch = values.new_empty((rows, _COLUMNS))
    _choose[(rows,)](values, temperature, top_k, top_p, min_p, uniform, scratch, tokens, width, _COLUMNS, num_warps=16)
    return tokens
