"""Every build of the native kernels that this processor can run, against PyTorch."""

import functools
import math

import numpy as np
import pytest
import torch

from bulkhead.config.settings import Settings
from bulkhead.model import sampling
from bulkhead.model.architecture import AttentionLayer
from bulkhead.model.attention import TorchCache, Variant
from bulkhead.model.batch import NOT_FINITE, NOTHING_ALLOWED, Batch, Span
from bulkhead.model.cpu import operations, runners
from bulkhead.model.cpu.library import libraries
from bulkhead.model.inspection.support import inspect
from bulkhead.model.layout import CacheLayout
from bulkhead.model.linear import Linear
from bulkhead.model.quantisation.matrix import Quantised, in_groups
from bulkhead.model.quantisation.rounding import LEVELS, quantise
from support.models import VOCABULARY, build_runner, tiny_model
from support.rows import rows_for

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
ATTENTION_ERROR = {torch.float32: 2e-5, torch.bfloat16: 1.5e-3}  # bf16 itself would round these values by up to 8e-3


@pytest.fixture(params=libraries() or [None], ids=lambda library: library and library.name)
def library(request):
    assert request.param, "the CPU kernels were not built"
    torch.manual_seed(0)
    return request.param


@DTYPES
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 16, 32), (7, 50, 21), (13, 576, 96), (300, 1536, 70), (150, 4000, 40)]
)
def test_linear(library, dtype, rows, depth, columns):
    weight, bias, inputs = (
        torch.randn(columns, depth).to(dtype),
        torch.randn(columns),
        torch.randn(rows, depth).to(dtype),
    )
    linear = operations.PackedLinear(library, operations.Arena(), Linear(weight, bias))
    result = linear(inputs.float())
    torch.testing.assert_close(result, inputs.float() @ weight.float().T + bias, atol=1e-3, rtol=1e-4)
    assert torch.equal(linear(inputs[-1:].float()), result[-1:]), "a row depends on its batch"


@DTYPES
@pytest.mark.parametrize("counts", [[1, 0, 0, 1], [0, 40, 3, 0], [200, 1, 7, 30]])
def test_grouped_linear(library, dtype, counts):
    weight, bias, inputs = torch.randn(4, 70, 50).to(dtype), torch.randn(4, 70), torch.randn(sum(counts), 50).to(dtype)
    linear = operations.PackedLinear(library, operations.Arena(), Linear(weight, bias))
    expected = [rows.float() @ weight[group].float().T + bias[group] for group, rows in enumerate(inputs.split(counts))]
    starts = torch.tensor([0, *counts]).cumsum(0, dtype=torch.int32)
    torch.testing.assert_close(linear(inputs.float(), starts), torch.cat(expected), atol=1e-3, rtol=1e-4)


@DTYPES
def test_a_packed_matrix_serves_as_an_embedding(library, dtype):
    weight, indices = torch.randn(70, 50).to(dtype), torch.tensor([[69, 0, 33]])
    linear = operations.PackedLinear(library, operations.Arena(), Linear(weight))
    assert torch.equal(linear.rows(indices), weight[indices].float())
    with pytest.raises(IndexError):
        linear.rows(indices + 1)


def test_gelu(library):
    inputs = torch.randn(3, 7, 48) * torch.tensor([0.1, 3, 300])[:, None, None]
    expected = torch.nn.functional.gelu(inputs, approximate="tanh")
    torch.testing.assert_close(operations.gelu(library, inputs), expected)


def random_quantised(shape, bits, has_zeros, is_shuffled=False):
    """Every code occurs, also the extremes that could overflow a narrow sum."""
    size = (math.prod(shape[:-1]), -(-shape[-1] // 32))
    codes = torch.randint(256, (*size, 4 * bits), dtype=torch.uint8)
    codes[0], codes[1] = 0, 255
    zeros = torch.randint(-9, 9, size).half() if has_zeros else None
    order = torch.randperm(shape[-1], dtype=torch.int32) if is_shuffled else None
    return Quantised(shape, codes, (torch.randn(size) / 100).half(), zeros, LEVELS if bits == 4 else None, order)


def rounded_rows(inputs, order=None):
    order = torch.arange(inputs.shape[1]) if order is None else order
    groups = in_groups(inputs[:, order])
    largest = groups.abs().amax(-1, keepdim=True)
    rounded = (groups.double() * (torch.tensor(127.0) / largest)).round().float() * largest / 127
    return rounded.flatten(1)[:, order.argsort()]


QUANTISED = pytest.mark.parametrize(("bits", "has_zeros"), [(8, False), (8, True), (4, False), (4, True)])


@QUANTISED
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 32, 32), (7, 50, 21), (13, 576, 96), (300, 4096, 70)])
def test_quantised_linear(library, bits, has_zeros, rows, depth, columns):
    weight, bias = random_quantised((columns, depth), bits, has_zeros, is_shuffled=rows == 13), torch.randn(columns)
    inputs = torch.randn(rows, depth) * torch.rand(rows, 1) * 9
    inputs[0] = -1
    linear = operations.PackedLinear(library, operations.Arena(), Linear(weight, bias))
    result = linear(inputs)
    torch.testing.assert_close(
        result, rounded_rows(inputs, weight.order) @ weight.dense().T + bias, atol=2e-3, rtol=1e-4
    )
    torch.testing.assert_close(linear.rows(torch.arange(columns)), weight.dense())
    beside_others = linear(
        torch.cat([inputs[-1:] * 1e9, inputs[-1:], inputs[-1:].index_fill(1, torch.tensor(3), math.nan)])
    )
    assert torch.equal(beside_others[1], result[-1]), "a row depends on its batch"
    assert beside_others[2].isnan().all(), "rounding hid a NaN"


@QUANTISED
def test_quantised_grouped_linear(library, bits, has_zeros):
    counts = [200, 0, 1, 30]
    weight, bias, inputs = random_quantised((4, 70, 50), bits, has_zeros), torch.randn(4, 70), torch.randn(231, 50)
    linear = operations.PackedLinear(library, operations.Arena(), Linear(weight, bias))
    expected = [rows @ weight.dense()[at].T + bias[at] for at, rows in enumerate(rounded_rows(inputs).split(counts))]
    starts = torch.tensor([0, *counts]).cumsum(0, dtype=torch.int32)
    torch.testing.assert_close(linear(inputs, starts), torch.cat(expected), atol=1e-3, rtol=1e-4)


def rotated_and_rounded(rows, limits_pairs=False):
    """What a side of a product in `ROTATED_INT8` stands for."""
    rotation = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]]).double()] * 5)
    spans = []
    for span in (in_groups(rows.double()) @ rotation).flatten(1).split(operations.SPAN, dim=1):
        sizes = torch.cat([span, span[:, ::2] + span[:, 1::2]], 1) if limits_pairs else span
        scale = sizes.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        spans.append((span / scale).round() * scale)
    return (in_groups(torch.cat(spans, 1)) @ rotation / 32).flatten(1).float()


@DTYPES
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 32, 32), (7, 50, 21), (29, 576, 96), (300, 4100, 70)])
def test_rotated_linear(library, dtype, rows, depth, columns):
    weight, bias, inputs = torch.randn(columns, depth).to(dtype), torch.randn(columns), torch.randn(rows, depth)
    weight += weight.sign()  # so that no input is taken for an outlier
    weight[:2] = inputs[1:2] = 0
    weight[0, ::32] = inputs[1:2, ::32] = 7  # every code is the largest, which would overflow a narrow sum
    linear = operations.PackedLinear(library, operations.Arena(), Linear(weight, bias, to_round=True))
    result, rounded = linear(inputs), rotated_and_rounded(weight)
    left = rotated_and_rounded(inputs, limits_pairs=library.name in ("avx2", "avx512"))
    # A value that lies between two codes may go either way.
    assert (result - left @ rounded.T - bias).abs().median() < 1e-4 * depth**0.5
    torch.testing.assert_close(result, inputs @ weight.float().T + bias, atol=0.16 * depth**0.5, rtol=0.01)
    assert (linear.rows(torch.arange(columns)) - rounded[:, :depth]).abs().median() < 1e-6
    last = inputs[-1:]
    beside_others = linear(torch.cat([last * 1e9, last, last.index_fill(1, torch.tensor(3), math.nan)]))
    assert torch.equal(beside_others[1], result[-1]), "a row depends on its batch"
    assert beside_others[2].isnan().all(), "rounding hid a NaN"


def test_a_huge_input_with_tiny_weights_is_left_out_of_the_rounding(library):
    weight, inputs = torch.randn(70, 300), torch.randn(40, 300)
    weight[:, [5, 290]] *= 1e-3
    inputs[:, [5, 290]] *= 5e3
    linear = operations.PackedLinear(library, operations.Arena(), Linear(weight, to_round=True))
    torch.testing.assert_close(linear(inputs), inputs @ weight.T, atol=1.5, rtol=0)
    assert torch.equal(linear.rows(torch.arange(70))[:, 290], weight[:, 290])


def test_rotated_grouped_linear(library):
    counts, weight, inputs = [200, 0, 1, 30], torch.randn(4, 70, 300), torch.randn(231, 300)
    weight[range(4), :, [3, 80, 9, 299]] *= 1e-3  # each has its own outlier
    each = [operations.PackedLinear(library, operations.Arena(), Linear(matrix, to_round=True)) for matrix in weight]
    linear = operations.PackedLinear(library, operations.Arena(), Linear(weight, to_round=True))
    expected = torch.cat([alone(rows) for alone, rows in zip(each, inputs.split(counts), strict=True)])
    assert torch.equal(linear(inputs, torch.tensor([0, *counts]).cumsum(0, dtype=torch.int32)), expected)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.006), (4, 0.08)])
def test_rounding_keeps_each_group_close_whatever_its_size(bits, error):
    torch.manual_seed(0)
    weight = torch.randn(3, 200, 320) * torch.logspace(-2, 2, 10).repeat_interleave(32)
    weight[0, 0] = 0
    errors = in_groups((quantise(weight, bits).dense() - weight).flatten(0, 1)).square().sum((0, 2))
    assert (errors / in_groups(weight.flatten(0, 1)).square().sum((0, 2))).sqrt().max() < error


@pytest.mark.parametrize("bits", [8, 4])
def test_weights_near_zero_are_rounded_to_zero(bits):
    torch.manual_seed(0)
    weight = torch.randn(200, 320)
    weight[:, 70] /= 10_000
    assert not quantise(weight, bits).dense()[:, 70].any()


@DTYPES
@pytest.mark.parametrize("options", [{}, {"window": 300}, {"chunk": 200}, {"sinks": True, "soft_cap": 1.5}])
def test_attention_over_many_segments_does_not_depend_on_how_it_is_split(library, dtype, options):
    variant = Variant(0.3, **options | ({"sinks": torch.randn(6)} if "sinks" in options else {}))
    layout, table = CacheLayout.of([AttentionLayer(6, 2, 32)]), torch.randperm(50).tolist()
    native = operations.NativeCache(library, layout, 50, dtype)
    reference = TorchCache(layout, 50, torch.float32, torch.device("cpu"))
    tensors = [torch.randn(790, count, 32).to(dtype).float() for count in (6, 2, 2)]

    def attend(cache, start, end):
        cache.begin(Batch.of([Span([0] * (end - start), start, [table], 0)]))
        return cache.attend(0, *(tensor[start:end] for tensor in tensors), variant)

    whole = attend(native, 0, 790)
    torch.testing.assert_close(whole, attend(reference, 0, 790), atol=ATTENTION_ERROR[dtype], rtol=1e-4)
    for start, end in ((789, 790), (509, 515)):
        assert torch.equal(attend(native, start, end), whole[start:end])


@pytest.mark.parametrize("case", ["alike", "tiny", "huge", "outlier", "zero", "nan key", "nan value"])
def test_the_integer_cache_holds_extreme_heads(library, case):
    queries, keys, values = torch.randn(3, 300, 1, 64)
    if case == "alike":  # every product has the same sign, and the largest size
        queries[:], keys[:], values[:] = 0.5, 0.5, -3
    elif case == "outlier":  # as Qwen2's key bias makes them
        keys[..., 5] += 200
    elif case.startswith("nan"):
        (keys if case == "nan key" else values)[290, 0, 7] = math.nan
    else:
        values *= {"tiny": 1e-20, "huge": 1e20, "zero": 0}[case]
    layout, batch = CacheLayout.of([AttentionLayer(1, 1, 64)]), Batch.of([Span([0] * 300, 0, [range(19)], 0)])
    cache = operations.NativeCache(library, layout, 19, torch.bfloat16)
    cache.begin(batch)
    result = cache.attend(0, queries, keys, values, Variant(0.125))[:, 0]
    sound = 290 if case.startswith("nan") else 300
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(each[:sound, 0].double() for each in (queries, keys, values)), is_causal=True
    )
    assert (result[:sound] - expected).abs().max() <= 2e-3 * expected.abs().max()
    assert result[sound:].isnan().all()


@DTYPES
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (2, 2, 80), (32, 1, 16)])
@pytest.mark.parametrize(
    "options", [{}, {"window": 21}, {"chunk": 12}, {"soft_cap": 1.5}, {"sinks": True, "window": 5}]
)
def test_attention_over_ragged_batches_with_a_shared_prefix(library, dtype, heads, kv_heads, size, options):
    variant = Variant(size**-0.5, **options | ({"sinks": torch.randn(heads)} if "sinks" in options else {}))
    layout = CacheLayout.of([AttentionLayer(heads, kv_heads, size), AttentionLayer(4, 4, 64)])
    native = operations.NativeCache(library, layout, 12, dtype)
    reference = TorchCache(layout, 12, torch.float32, torch.device("cpu"))
    tables = [[3, 1, 5, 7], [3, 1, 0], [9, 2], [3, 1, 4]]
    poison = Batch.of([Span([0] * 192, 0, [range(12)], 0)])
    native.begin(poison)
    native.attend(0, *(torch.full((192, count, size), torch.nan) for count in (heads, kv_heads, kv_heads)), variant)

    steps = [[(0, 0, 37), (2, 0, 1)], [(0, 37, 1), (1, 32, 7), (3, 32, 1), (2, 1, 20)], [(0, 38, 17), (1, 39, 1)]]
    for step in steps:
        batch = Batch.of([Span([0] * count, start, [tables[index]], 0) for index, start, count in step])
        tensors = [
            torch.randn(len(batch.tokens), count, size).to(dtype).float() for count in (heads, kv_heads, kv_heads)
        ]
        native.begin(batch)
        reference.begin(batch)
        expected = reference.attend(0, *tensors, variant)
        torch.testing.assert_close(
            native.attend(0, *tensors, variant), expected, atol=ATTENTION_ERROR[dtype], rtol=1e-4
        )


@DTYPES
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_fused_forward_with_dense_and_sparse_masks(library, dtype, family):
    allowed = np.random.default_rng(0).random((4, VOCABULARY)) < np.array([[1], [0.5], [0.0004], [0.0001]])
    rows, batch = rows_for(4, VOCABULARY, allowed, logprobs=3), Batch.of([Span(range(50, 90), 0, [[2, 0, 1]], 4)])
    results = []
    for kernels in ("auto", "torch"):
        model = tiny_model(family)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype).to(dtype if kernels == "auto" else torch.float32)
        settings = Settings(model="tiny", kernels=kernels, dtype=str(model.dtype).removeprefix("torch."))
        runner = build_runner(model, runners.Builder(settings, inspect("tiny", model.config), library))
        results.append(runner.forward(batch).sample(rows).wait())
    assert all(allowed[row, token] for row, token in enumerate(results[0].tokens))
    native, reference = ([value for row in result.logprobs.values() for _, value in row.top] for result in results)
    assert native == pytest.approx(reference, abs=1e-4 if dtype == torch.float32 else 0.1)


@pytest.fixture(params=[*libraries(), None], ids=lambda library: library.name if library else "torch")
def sample(request):
    if not request.param:
        return sampling.sample
    return lambda logits, rows: operations.sample(request.param, logits, rows).wait()


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.8, "min_p": 0.05}, {"top_k": 5000}],
)
def test_a_sweep_of_the_random_number_gives_the_distribution_that_sorting_gives(sample, options):
    count, rng = 2000, np.random.default_rng(1)
    logits, allowed = rng.normal(0, 2, 75), rng.random(75) < 0.7
    allowed[[3, 4, 5]] = True
    adjustments = [(3, 2.0, 0.0), (4, 1.0, 3.0), (5, 1.0, -np.inf)]
    uniform = (np.arange(count) + 0.5) / count
    rows = rows_for(count, 75, allowed, adjustments, temperature=0.8, uniform=uniform, **options)
    tokens = sample(torch.tensor(logits, dtype=torch.float32).expand(count, -1), rows).tokens

    for token, penalty, bias in adjustments:
        logits[token] = logits[token] * penalty ** -np.sign(logits[token]) + bias
    weights = np.exp(logits / 0.8) * allowed
    weights[weights < options.get("min_p", 0) * weights.max()] = 0
    order = np.argsort(-weights)
    weights[order[options.get("top_k", 75) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= options.get("top_p", 1) * weights.sum()]] = 0
    assert np.bincount(tokens, minlength=75) == pytest.approx(count * weights / weights.sum(), abs=1.01)


@pytest.mark.parametrize("options", [{"top_k": 40}, {"top_p": 0.9}, {"top_k": 40, "top_p": 0.95}])
def test_cuts_of_a_large_vocabulary_are_those_of_pytorch(library, options):
    logits = torch.randn(60, 20_000) * torch.linspace(0.5, 12, 60)[:, None]
    rows = rows_for(60, 20_000, temperature=0.8, uniform=np.linspace(0.999, 0.5, 60), **options)
    assert operations.sample(library, logits, rows).wait().tokens == sampling.sample(logits, rows).tokens


@pytest.mark.parametrize("temperature", [0, 1e-5, 1])
def test_a_broken_row_fails_alone(sample, temperature):
    logits, allowed = torch.zeros(5, 40), np.ones((5, 40), dtype=bool)
    logits[:, 39] = 1e4
    logits[0, 7], logits[1, 7], logits[2, 7] = torch.nan, torch.inf, torch.nan
    allowed[2, 7] = allowed[3] = False
    result = sample(logits, rows_for(5, 40, allowed, temperature=temperature, top_p=0.9))
    assert result.tokens == [NOT_FINITE, NOT_FINITE, 39, NOTHING_ALLOWED, 39]
