"""A `Packed` layer on a GPU, in the form in which its weights are stored."""

import torch
from torch.nn import functional

from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.kernels.experts import grouped_linear
from bulkhead.model.cuda.kernels.quantised import FLOAT8_FACTOR, SpanMatrix, quantised_linear
from bulkhead.model.linear import Linear, Packed
from bulkhead.model.quantisation.matrix import LINEAR_LEVELS, Quantised, one_in_a_byte


def pack(device: Device, dtype: torch.dtype, layer: Linear) -> Packed:
    """`dtype` is that of the activations."""
    if isinstance(layer.weight, Quantised):
        return QuantisedLinear(device, dtype, layer.weight.to(device.where), layer.bias)
    return PlainLinear(layer)


class PlainLinear:
    def __init__(self, layer: Linear) -> None:
        self._layer = Linear(layer.tensor.detach(), layer.bias)

    def __call__(self, inputs: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
        if starts is None:
            return self._layer(inputs.to(self._layer.tensor.dtype))
        return grouped_linear(self._layer, inputs, starts)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return functional.embedding(indices, self._layer.tensor)


class QuantisedLinear:
    def __init__(self, device: Device, dtype: torch.dtype, weight: Quantised, bias: torch.Tensor | None) -> None:
        self.matrix = _in_spans(weight, bias, dtype)
        self._processors = device.processors
        self._dtype = dtype
        self._width, self._depth = weight.shape[-2:]
        self._order = weight.order

    def __call__(self, inputs: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
        rows = inputs.reshape(-1, self._depth).to(self._dtype)
        rows = rows.contiguous() if self._order is None else rows.index_select(1, self._order)
        if not len(rows):
            return rows.new_empty((*inputs.shape[:-1], self._width))
        return quantised_linear(self.matrix, rows, starts, self._processors).view(*inputs.shape[:-1], self._width)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        def of_rows(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[0].index_select(1, indices.flatten()).transpose(0, 1)

        matrix, codes = self.matrix, of_rows(self.matrix.codes)
        if matrix.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=-1)
        if matrix.table is not None:
            levels = matrix.table[codes.long()].float()
        elif matrix.is_float8:
            levels = codes.view(torch.float8_e4m3fn).float() / FLOAT8_FACTOR
        else:
            levels = codes.float() - 2 ** (matrix.bits - 1)
        if matrix.zeros is not None:
            levels -= of_rows(matrix.zeros)[..., None]
        values = (levels * of_rows(matrix.scales)[..., None]).flatten(1)[:, : self._depth].to(self._dtype)
        return (values if self._order is None else values[:, self._order.argsort()]).reshape(*indices.shape, -1)


def _in_spans(weight: Quantised, bias: torch.Tensor | None, dtype: torch.dtype) -> SpanMatrix:
    """A checkpoint's groups are mostly longer than ours, whose scales then repeat."""

    def repeats(count: int) -> bool:
        shared = (each for each in (weight.scales, weight.zeros) if each is not None)
        runs = (each.unflatten(1, (-1, count)) for each in shared)
        return weight.scales.shape[1] % count == 0 and all(bool((run == run[..., :1]).all()) for run in runs)

    def by_span(tensor: torch.Tensor) -> torch.Tensor:
        """[rows, spans, ...] -> [groups, spans, width, ...]"""
        return tensor.unflatten(0, (-1, weight.shape[-2])).transpose(1, 2).contiguous()

    count = next(filter(repeats, (4, 2)), 1)
    codes = (one_in_a_byte(weight.codes) if weight.levels else weight.codes).unflatten(1, (-1, count)).flatten(2)
    if weight.levels:
        low, high = codes.chunk(2, dim=-1)
        codes = low | high << 4
    scales = weight.scales[:, ::count] * (FLOAT8_FACTOR if weight.is_float8 else 1)
    zeros = None if weight.zeros is None else by_span(weight.zeros[:, ::count].to(torch.int8))
    bias = None if bias is None else bias.to(codes.device).contiguous()
    is_even = weight.levels in (None, LINEAR_LEVELS)  # only those have zero points
    table = None if is_even else torch.tensor(weight.levels, dtype=dtype, device=codes.device)
    return SpanMatrix(by_span(codes), by_span(scales), zeros, bias, 4 if weight.levels else 8, table, weight.is_float8)
