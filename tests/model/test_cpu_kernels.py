"""Every build of the native kernels that this processor can run, against PyTorch."""

import numpy as np
import pytest
import torch

from bulkhead.config.settings import Settings
from bulkhead.model import sampling
from bulkhead.model.architecture import AttentionLayer
from bulkhead.model.attention import TorchCache, Variant
from bulkhead.model.batch import NOT_FINITE, NOTHING_ALLOWED, Batch, SampleRows, Span
from bulkhead.model.cpu import operations, runners
from bulkhead.model.cpu.library import libraries
from bulkhead.model.inspection.support import inspect
from bulkhead.model.layout import CacheLayout
from bulkhead.model.linear import Linear
from bulkhead.model.loading import build_runner
from support.models import VOCABULARY, tiny_model

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(params=libraries() or [None], ids=lambda library: library and library.name)
def library(request):
    assert request.param, "the CPU kernels were not built"
    torch.manual_seed(0)
    return request.param


def rows_for(count, vocabulary, allowed=None, adjustments=(), **values):
    """`allowed` is [count, vocabulary] of bool; `adjustments` are (token, penalty, bias), for every row."""

    def column(name, default, dtype):
        return np.broadcast_to(values.get(name, default), count).astype(dtype)

    bits = np.zeros((count, -(-vocabulary // 32) * 32), dtype=bool)
    bits[:, :vocabulary] = True if allowed is None else allowed
    tokens, penalties, biases = np.tile(np.array(adjustments).reshape(-1, 3), (count, 1)).T
    floats = {"temperature": 0, "top_p": 1, "min_p": 0, "uniform": 0.5}
    integers = {"top_k": 0, "drafts": -1, "logprobs": -1, "mask_rows": -1 if allowed is None else np.arange(count)}
    return SampleRows(
        **{name: column(name, default, np.float32) for name, default in floats.items()},
        **{name: column(name, default, np.int32) for name, default in integers.items()},
        masks=np.packbits(bits, axis=1, bitorder="little").view(np.int32),
        adjust_starts=np.arange(count + 1, dtype=np.int32) * len(adjustments),
        adjust_tokens=tokens.astype(np.int32),
        adjust_penalties=penalties.astype(np.float32),
        adjust_biases=biases.astype(np.float32),
    )


@DTYPES
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 16, 32), (7, 50, 21), (13, 576, 96), (300, 1536, 70)])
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
    poison = Batch.of([Span([0] * 192, 0, range(12), 0)])
    native.begin(poison)
    native.attend(0, *(torch.full((192, count, size), torch.nan) for count in (heads, kv_heads, kv_heads)), variant)

    steps = [[(0, 0, 37), (2, 0, 1)], [(0, 37, 1), (1, 32, 7), (3, 32, 1), (2, 1, 20)], [(0, 38, 17), (1, 39, 1)]]
    for step in steps:
        batch = Batch.of([Span([0] * count, start, tables[index], 0) for index, start, count in step])
        tensors = [
            torch.randn(len(batch.tokens), count, size).to(dtype).float() for count in (heads, kv_heads, kv_heads)
        ]
        native.begin(batch)
        reference.begin(batch)
        expected = reference.attend(0, *tensors, variant)
        torch.testing.assert_close(native.attend(0, *tensors, variant), expected, atol=2e-5, rtol=1e-4)


@DTYPES
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_fused_forward_with_dense_and_sparse_masks(library, dtype, family):
    allowed = np.random.default_rng(0).random((4, VOCABULARY)) < np.array([[1], [0.5], [0.0004], [0.0001]])
    rows, batch = rows_for(4, VOCABULARY, allowed, logprobs=3), Batch.of([Span(range(50, 90), 0, [2, 0, 1], 4)])
    results = []
    for kernels in ("auto", "torch"):
        model = tiny_model(family)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype).to(dtype if kernels == "auto" else torch.float32)
        settings = Settings(model="tiny", kernels=kernels, dtype=str(model.dtype).removeprefix("torch."))
        runner = build_runner(model, runners.Builder(settings, inspect("tiny", model.config), library))
        future = runner.submit(batch)
        results.append(future.result(rows))
    assert all(allowed[row, token] for row, token in enumerate(results[0].tokens))
    native, reference = ([value for row in result.logprobs.values() for _, value in row.top] for result in results)
    assert native == pytest.approx(reference, abs=1e-4 if dtype == torch.float32 else 0.1)


@pytest.fixture(params=[*libraries(), None], ids=lambda library: library.name if library else "torch")
def sample(request):
    return (lambda logits, rows: operations.sample(request.param, logits, rows)) if request.param else sampling.sample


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


@pytest.mark.parametrize("temperature", [0, 1e-5, 1])
def test_a_broken_row_fails_alone(sample, temperature):
    logits, allowed = torch.zeros(5, 40), np.ones((5, 40), dtype=bool)
    logits[:, 39] = 1e4
    logits[0, 7], logits[1, 7], logits[2, 7] = torch.nan, torch.inf, torch.nan
    allowed[2, 7] = allowed[3] = False
    result = sample(logits, rows_for(5, 40, allowed, temperature=temperature, top_p=0.9, drafts=[-1, -1, 39, 39, 38]))
    assert result.tokens == [NOT_FINITE, NOT_FINITE, 39, NOTHING_ALLOWED, 39]
    assert result.confirmed == [False, False, True, False, False]
