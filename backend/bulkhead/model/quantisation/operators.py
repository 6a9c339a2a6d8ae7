"""A matrix that stays quantised on any device. PyTorch's operators expand it for each product."""

from itertools import pairwise

import torch
from torch.nn import functional

from bulkhead.model.linear import Linear

_EXPANDED_WEIGHTS = 1 << 23
"""At a time, which bounds the memory that a product takes."""


class OperatorLinear:
    """A `Packed` layer whose activations keep their dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype, layer: Linear) -> None:
        weight = layer.weight.to(device)
        self._weight = weight.detach().contiguous() if isinstance(weight, torch.Tensor) else weight
        self._bias = None if layer.bias is None else layer.bias.to(device)
        self._dtype = dtype
        self._columns, self._depth = layer.weight.shape[-2:]

    def __call__(self, inputs: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
        if starts is None:
            return self._product(inputs, 0)
        out = inputs.new_empty((len(inputs), self._columns), dtype=self._dtype)
        for group, (start, end) in enumerate(pairwise(starts.tolist())):
            if start < end:
                out[start:end] = self._product(inputs[start:end], group)
        return out

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self._dense(indices.flatten()).view(*indices.shape, self._depth)

    def _product(self, inputs: torch.Tensor, group: int) -> torch.Tensor:
        first, end = group * self._columns, (group + 1) * self._columns
        step = self._columns if isinstance(self._weight, torch.Tensor) else max(1, _EXPANDED_WEIGHTS // self._depth)
        inputs = inputs.to(self._dtype)
        parts = [
            functional.linear(inputs, self._dense(slice(at, min(at + step, end)))) for at in range(first, end, step)
        ]
        out = torch.cat(parts, dim=-1)
        return out if self._bias is None else out + self._bias.flatten()[first:end]

    def _dense(self, index: torch.Tensor | slice) -> torch.Tensor:
        if isinstance(self._weight, torch.Tensor):
            return self._weight.flatten(0, -2)[index].to(self._dtype)
        return self._weight.rows(index).dense(self._dtype)
