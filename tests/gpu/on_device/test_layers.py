from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from bulkhead.model.cuda.kernels import experts, layers
from bulkhead.model.linear import Linear
from support.devices import NARROW, WHERE, assert_close

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, *NARROW], ids=str)


def random(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(WHERE, dtype)


def norm(values, weight):
    return functional.rms_norm(values.float(), weight.shape, weight.float(), 0.01)


def test_add_and_norm(dtype):
    (stream, update), weight = random(dtype, 2, 3, 576), random(dtype, 576)
    summed, normed = layers.add_and_norm(stream, update, weight, 0.01)
    assert_close(summed, stream + update)
    assert_close(normed, norm(stream.float() + update, weight))
    assert_close(layers.add_and_norm(stream, None, weight, 0.01)[1], norm(stream, weight))


def test_gate(dtype):
    gate_up = random(dtype, 3, 2 * 1100) * 3
    assert_close(layers.gate(gate_up), functional.silu(gate_up[:, :1100].float()) * gate_up[:, 1100:])


@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_store(dtype, normed):
    qkv, angles = random(dtype, 3, 9 + 3 + 3, 48), random(torch.float32, 10, 24)
    weights = random(dtype, 2, 48) if normed else (None, None)
    positions, slots = (torch.tensor(values, dtype=torch.int32, device=WHERE) for values in ([9, 4, 0], [5, 2, -1]))
    memory = torch.zeros(2, 2, 8, 3, 48, dtype=dtype, device=WHERE)
    step = SimpleNamespace(positions=positions, slots=slots)
    layer = SimpleNamespace(query_norm=weights[0], key_norm=weights[1])
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    queries = layers.rotate_and_store(qkv.flatten(1), memory[1], step, rotations, layer, 0.01)

    def rotated(heads, weight):
        values = norm(heads, weight) if normed else heads.float()
        turned = torch.complex(*values.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)[[9, 4], None]
        return torch.cat([turned.real, turned.imag], dim=-1)

    assert_close(queries[:2], rotated(qkv[:2, :9], weights[0]))
    expected = torch.zeros_like(memory)  # padding writes nowhere, not even just before its layer
    expected[1, 0, [5, 2]], expected[1, 1, [5, 2]] = rotated(qkv[:2, 9:12], weights[1]).to(dtype), qkv[:2, 12:]
    assert_close(memory, expected)


@pytest.mark.parametrize("counts", [[1, 0, 0, 1], [0, 70, 3, 17]])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_linear(dtype, counts, transposed):
    weight = random(dtype, 4, 80, 70).transpose(1, 2) if transposed else random(dtype, 4, 70, 80)
    bias, inputs = random(dtype, 4, 70), random(dtype, sum(counts), 80) / 8
    starts = torch.tensor([0, *counts], device=WHERE).cumsum(0, dtype=torch.int32)
    expected = [rows.float() @ weight[group].float().T + bias[group] for group, rows in enumerate(inputs.split(counts))]
    assert_close(experts.grouped_linear(Linear(weight, bias), inputs, starts), torch.cat(expected))
