"""Adapters in the layout of kernels/low_rank.h, for the fused runner."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from bulkhead.model import llama
from bulkhead.model.batch import Batch
from bulkhead.model.cpu import library as native
from bulkhead.model.runner import LowRank

_QUERY, _OUTPUT, _GATE, _DOWN, _PROJECTIONS = 0, 3, 4, 6, 7
"""As in `Projection` of kernels/llama.h."""
_UP_BLOCK = 32


class _Place(NamedTuple):
    update: int
    first_column: int


@dataclass(frozen=True, eq=False)
class _Weights:
    updates: "ctypes.Array[native.LowRank]"
    held: list[torch.Tensor]
    """What those point to."""


class FusedAdapters:
    def __init__(self, dtype: torch.dtype) -> None:
        self.shapes: dict[str, tuple[int, int]] = {}
        self._dtype = dtype
        self._places: dict[str, _Place] = {}
        self._updates = 0

    def add_layer(self, prefix: str, layer: Any) -> None:
        products = {_QUERY: tuple(f"self_attn.{name}_proj" for name in "qkv"), _OUTPUT: ("self_attn.o_proj",)}
        if llama.mixture_of(layer) is None:
            gate_up, down = llama.mlp_names(layer)
            products |= {_GATE: gate_up, _DOWN: (down,)}
        self._updates += _PROJECTIONS
        for first, names in products.items():
            first_column = 0  # the results of one product lie side by side
            for update, name in enumerate(names, layer.self_attn.layer_idx * _PROJECTIONS + first):
                columns, _ = self.shapes[f"{prefix}.{name}"] = layer.get_submodule(name).weight.shape
                self._places[f"{prefix}.{name}"] = _Place(update, first_column)
                first_column += columns

    def pack(self, updates: Mapping[str, LowRank]) -> _Weights:
        weights = _Weights((native.LowRank * self._updates)(), [])
        for name, (down, up) in updates.items():
            extra = len(down) % 2
            down = functional.pad(down, (0, 0, 0, extra)).to(self._dtype).contiguous()
            up = functional.pad(up, (0, extra)).unflatten(0, (-1, _UP_BLOCK)).mT.to(self._dtype).contiguous()
            weights.held.extend([down, up])
            place, (columns, depth) = self._places[name], self.shapes[name]
            sizes = len(down), depth, columns, place.first_column, self._dtype == torch.float32
            weights.updates[place.update] = native.LowRank(native.address(down), native.address(up), *sizes)
        return weights


def adapter_addresses(batch: Batch, first_layer: int) -> np.ndarray | None:
    """For each token, that of its adapter's updates from that layer on, or 0. None if no token has one."""
    if not (adapters := batch.adapter_rows()):
        return None
    addresses = np.zeros(len(batch.tokens), np.uintp)
    for weights, rows in adapters.items():
        addresses[rows] = ctypes.addressof(weights.updates[first_layer * _PROJECTIONS])
    return addresses
