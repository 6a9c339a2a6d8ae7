"""Adapters on the kernels. Their addresses are data of the step, so one graph serves any mix of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bulkhead.model.adapters.hooks import AdapterHooks
from bulkhead.model.architecture import Architecture
from bulkhead.model.batch import Batch
from bulkhead.model.cuda.kernels.low_rank import RANK_STEP, TILE_TOKENS, add_updates
from bulkhead.model.generic.inputs import InputTensors
from bulkhead.model.runner import LowRank


@dataclass(frozen=True, eq=False)
class _Weights:
    table: torch.Tensor
    """As kernels/low_rank.py reads it."""
    updates: Mapping[str, LowRank]
    """What that points to."""


class KernelAdapters:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.shapes: dict[str, tuple[int, int]] = {}
        self._numbers: dict[str, int] = {}
        self._device = device
        self._dtype = dtype
        self._inputs = InputTensors(device)
        self._tiles: torch.Tensor | None = None

    def add_layer(self, name: str, shape: tuple[int, int]) -> None:
        self.shapes[name], self._numbers[name] = shape, len(self._numbers)

    def pack(self, updates: Mapping[str, LowRank]) -> _Weights:
        def placed(matrix: torch.Tensor) -> torch.Tensor:
            return (
                functional.pad(matrix, (0, 0, 0, -len(matrix) % RANK_STEP)).to(self._device, self._dtype).contiguous()
            )

        held = {name: LowRank(placed(down), placed(up.T)) for name, (down, up) in updates.items()}
        table = np.zeros((len(self._numbers), 3), np.int64)
        for name, (down, up) in held.items():
            table[self._numbers[name]] = down.data_ptr(), up.data_ptr(), len(down)
        return _Weights(torch.from_numpy(table).to(self._device), held)

    def begin(self, batch: Batch, bucket: int | None) -> None:
        tiles = []
        for weights, rows in batch.adapter_rows().items():
            for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
                firsts, address = run[::TILE_TOKENS].tolist(), weights.table.data_ptr()
                tiles += [(first, min(TILE_TOKENS, run.item(-1) + 1 - first), address) for first in firsts]
        self._inputs.bucket = bucket
        self._tiles = (
            self._inputs.indices("tiles", np.array(tiles, np.int64).reshape(-1, 3)) if tiles or bucket else None
        )

    def add(self, name: str, inputs: torch.Tensor, out: torch.Tensor) -> None:
        """Add the batch's updates of that layer to its outputs."""
        if self._tiles is None:
            return
        converted = out.to(self._dtype)  # a few layers, such as some routers, run in float32
        add_updates(inputs.to(self._dtype).contiguous(), converted, self._tiles, self._numbers[name])
        if converted is not out:
            out += converted - out.to(self._dtype)


class KernelHooks(AdapterHooks):
    """For transformers' modules. A graph runs no hook, so what the last pass without one showed of them still holds."""

    def __init__(self, model: Any, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, architecture, device, dtype)
        self._kernels = KernelAdapters(device, dtype)
        self._adapters: list[_Weights] = []
        for name, shape in self.shapes.items():
            self._kernels.add_layer(name, shape)

    def pack(self, updates: Mapping[str, LowRank]) -> object:
        return self._kernels.pack(updates)

    def begin(self, batch: Batch, bucket: int | None = None) -> None:
        self._kernels.begin(batch, bucket)
        self._adapters, self._tokens = list(batch.adapter_rows()), bucket or len(batch.tokens)
        if bucket:
            self.finish()
        else:
            self._is_applied.clear()

    def finish(self) -> None:
        adapters, self._adapters = self._adapters, []
        self._require_applied(name for weights in adapters for name in weights.updates)

    def _add(self, name: str, module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        if self._has_all_tokens(name, inputs[0]):
            self._kernels.add(name, inputs[0].reshape(self._tokens, -1), output.view(self._tokens, -1))
