"""Quantised products and adapters' updates against PyTorch."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from bulkhead.model.batch import Batch, Span, SpanContext
from bulkhead.model.cuda.adapters import KernelAdapters
from bulkhead.model.cuda.products import pack
from bulkhead.model.linear import Linear
from bulkhead.model.runner import LowRank
from support.devices import NARROW, ON_GPU, WHERE, assert_close
from support.matrices import FORMS, random_matrix

MANY_PROCESSORS = SimpleNamespace(where=WHERE, processors=132)


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_quantised_product_and_lookup(form, dtype):
    matrix, bias = random_matrix((72, 256), **FORMS[form]), torch.randn(72).to(dtype)
    packed, dense = pack(MANY_PROCESSORS, dtype, Linear(matrix, bias)), matrix.dense()
    for count in (1, 20, 70):
        inputs = torch.randn(count, 256).to(dtype)
        assert_close(packed(inputs.to(WHERE)), inputs.float() @ dense.T + bias)
    indices = torch.tensor([[71, 0, 5]])
    assert_close(packed.rows(indices.to(WHERE)), dense[indices])


@pytest.mark.parametrize(("form", "depth"), [("int8", 80), ("int4", 3104), ("AWQ", 2048)])
def test_a_depth_that_is_ragged_or_split(form, depth):
    matrix, bias, inputs = random_matrix((8, depth), **FORMS[form]), torch.randn(8), torch.randn(2, depth)
    packed = pack(MANY_PROCESSORS, torch.float32, Linear(matrix, bias))
    assert_close(packed(inputs.to(WHERE)), inputs @ matrix.dense().T + bias)


@pytest.mark.parametrize(("form", "depth"), [("int8", 64), ("MXFP4", 96), ("GPTQ", 2048), ("FP8", 128)])
def test_quantised_experts(form, depth):
    """One has no rows, one has several tiles, and the last rows belong to another rank."""
    matrix, bias, starts = random_matrix((3, 24, depth), **FORMS[form]), torch.randn(3, 24), [0, 2, 2, 21]
    inputs, packed = torch.randn(23, depth), pack(MANY_PROCESSORS, torch.float32, Linear(matrix, bias))
    out = packed(inputs.to(WHERE), torch.tensor(starts, dtype=torch.int32, device=WHERE))
    for expert, (start, end) in enumerate(pairwise(starts)):
        assert_close(out[start:end], inputs[start:end] @ matrix.dense()[expert].T + bias[expert])


@pytest.mark.skipif(ON_GPU, reason="it counts the interpreter's loads")
@pytest.mark.parametrize("form", [name for name, options in FORMS.items() if "levels" in options])
def test_one_stream_reads_little_more_than_half_a_byte_a_weight(form):
    """All loads count but those of the inputs and the 16 levels, which the programs share through the cache."""
    matrix, inputs = random_matrix((64, 2048), **FORMS[form]), torch.randn(1, 2048).half()
    packed, read = pack(MANY_PROCESSORS, torch.float16, Linear(replace(matrix, order=None))), []
    load, shared = interpreter.interpreter_builder.create_masked_load, [inputs, packed.matrix.table]
    shared = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in shared if each is not None]

    def counting(pointers, mask, *others):
        is_own = np.all([(pointers.data < start) | (pointers.data >= end) for start, end in shared], axis=0)
        read.append(np.count_nonzero(mask.data & is_own) * pointers.get_element_ty().primitive_bitwidth // 8)
        return load(pointers, mask, *others)

    with mock.patch.object(interpreter.interpreter_builder, "create_masked_load", counting):
        packed(inputs)
    assert 0.5 < sum(read) / (64 * 2048) <= 0.6


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW], ids=str)
@pytest.mark.parametrize("bucket", [None, 32])
def test_each_token_gets_its_own_adapters_update(dtype, bucket):
    torch.manual_seed(0)
    adapters, (width, depth) = KernelAdapters(WHERE, dtype), (300, 1100)
    for name in ("other", "layer"):
        adapters.add_layer(name, (width, depth))
    updates = [LowRank(torch.randn(rank, depth) / 30, torch.randn(width, rank) / 6) for rank in (3, 40)]
    narrow, wide = (adapters.pack({"layer": update}) for update in updates)
    spans = [(narrow, 2), (None, 1), (wide, 18), (narrow, 1), (adapters.pack({"other": updates[0]}), 2)]
    batch = Batch.of([Span([0] * count, 0, [[0, 0]], context=SpanContext(adapter=each)) for each, count in spans])
    inputs, out = (torch.randn(bucket or 24, size).to(dtype) for size in (depth, width + 16))
    expected = out.to(torch.float32, copy=True)
    for rows, (down, up) in zip(([0, 1, 21], range(3, 21)), updates, strict=True):
        expected[rows, 16:] += inputs[rows].float() @ down.T @ up.T
    adapters.begin(batch, bucket)
    adapters.add("layer", inputs.to(WHERE), (out := out.to(WHERE))[:, 16:])
    assert_close(out, expected)
