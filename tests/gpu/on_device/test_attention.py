import pytest
import torch

from bulkhead.model.architecture import AttentionLayer
from bulkhead.model.attention import TorchCache, Variant
from bulkhead.model.batch import Batch, ImageRows, Span, SpanContext
from bulkhead.model.cuda.cache import KernelCache
from bulkhead.model.cuda.device import Device
from bulkhead.model.layout import CacheLayout
from bulkhead.model.runner import Capacity
from support.devices import NARROW, ON_GPU, WHERE, assert_close, scattered_blocks

RAGGED = [(150, 1), (0, 19), (63, 3), (0, 1)]
"""Tokens in the cache and new tokens: a decode, a whole prompt, a draft across a block's edge, a one-token prompt."""


def check(spans, heads=4, kv_heads=2, size=32, dtype=torch.float32, processors=1, sinks=False, images=(), **options):
    """Compare with the reference, in a cache whose unwritten slots are NaN. Returns the step that ran."""
    torch.manual_seed(0)
    blocks = sum((old + new) // 16 + 2 for old, new in spans)
    device = Device(WHERE)
    device.processors = processors
    capacity = Capacity(1, 16 * blocks, blocks, sum(new for _, new in spans), len(spans), 1, 1, 1)
    layout = CacheLayout.of([AttentionLayer(heads, kv_heads, size), AttentionLayer(heads, kv_heads, size + 16)])
    cache, reference = KernelCache(device, layout, capacity, dtype), TorchCache(layout, blocks, dtype, WHERE)
    variant = Variant(size**-0.5, sinks=torch.randn(heads).to(WHERE, dtype) + 2 if sinks else None, **options)
    tables = scattered_blocks([old + new for old, new in spans], blocks)
    cache.layers[0].fill_(torch.nan)
    past = Batch.of([Span([0] * old, 0, [table], 0) for (old, _), table in zip(spans, tables, strict=True)])
    slots = torch.from_numpy(past.cache_slots()).to(WHERE, torch.long)
    cache.layers[0][:, slots] = torch.randn(2, len(slots), kv_heads, size).to(WHERE, dtype)
    reference._layers[0].copy_(cache.layers[0])

    new_spans = [Span([0] * new, old, [table], 0) for (old, new), table in zip(spans, tables, strict=True)]
    batch = Batch.of([*new_spans[:-1], new_spans[-1]._replace(context=SpanContext(images=images))])
    # Heads first in memory, as transformers hands them over.
    inputs = [
        torch.randn(n, len(batch.tokens), size).to(WHERE, dtype).transpose(0, 1) for n in (heads, *[kv_heads] * 2)
    ]
    cache.begin(batch)
    reference.begin(batch)
    assert_close(cache.attend(0, *inputs, variant), reference.attend(0, *inputs, variant))
    torch.testing.assert_close(cache.layers[0], reference._layers[0], rtol=0, atol=0, equal_nan=True)
    return cache.steps[0, heads, kv_heads].write(batch)


VARIANTS = [{}, {"window": 20}, {"window": 1}, {"chunk": 13}, {"soft_cap": 1.5}, {"sinks": True}]
EVERYTHING = {"window": 100, "soft_cap": 2.0, "sinks": True}


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_ragged_batch(variant):
    assert check(RAGGED, **variant).splits == 1


@pytest.mark.parametrize("variant", [{}, EVERYTHING], ids=str)
def test_contexts_cut_into_splits_of_which_some_are_empty(variant):
    assert check([(300, 1), (126, 4), (0, 1)], heads=2, kv_heads=1, processors=6, **variant).splits == 4


def test_a_long_context_is_split_in_a_step_that_fills_the_device():
    step = check([(2100, 1), (1030, 2), (5, 3)], heads=2, kv_heads=1, sinks=True)
    assert (step.least_splits, step.splits) == (1, 8)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 16), (9, 3, 64), (7, 1, 80), (20, 1, 16), (2, 1, 256)])
def test_head_layouts(heads, kv_heads, size):
    check([(40, 1), (14, 7)], heads, kv_heads, size)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_types(dtype):
    check(RAGGED, dtype=dtype, **EVERYTHING)
    assert check([(200, 2)], dtype=dtype, processors=2).splits == 2


@pytest.mark.parametrize("variant", [{}, {"window": 20}], ids=str)
@pytest.mark.parametrize("processors", [1, 40])
def test_the_tokens_of_an_image_see_each_other(variant, processors):
    images = [ImageRows(2, torch.empty(70), True), ImageRows(73, torch.empty(5), True)]
    check([(9, 1), (190, 80)], heads=2, kv_heads=1, processors=processors, images=images, **variant)


def test_a_large_step_has_tall_tiles():
    assert check([(5, 500), (70, 1), (0, 30)], heads=1, kv_heads=1, window=90).tile_rows == 64


@pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize("spans", [[(20000, 1)], [(700, 1)] * 40, [(3000, 900), (0, 300), (500, 1)]], ids=len)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_real_sizes(spans, size):
    check(spans, heads=32, kv_heads=8, size=size, dtype=torch.bfloat16, processors=132)
