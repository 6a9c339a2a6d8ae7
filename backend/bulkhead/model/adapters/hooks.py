"""Adapters for a model that runs as transformers' modules: a hook adds their updates to each linear layer's output."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from bulkhead.model.architecture import Architecture
from bulkhead.model.batch import Batch
from bulkhead.model.runner import LowRank


@dataclass(frozen=True, eq=False)
class _Weights:
    updates: Mapping[str, LowRank]


class AdapterHooks:
    def __init__(self, model: Any, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that of the activations."""
        self.shapes: dict[str, tuple[int, int]] = {}
        self._device = device
        self._dtype = dtype
        self._rows: dict[_Weights, torch.Tensor | slice] = {}
        self._tokens = 0
        self._is_applied: dict[str, bool] = {}
        """By layer: whether each of its calls in this pass had all of the batch's tokens."""
        # These see other rows than the batch's tokens, or their weights are used without a call.
        apart = [f"{name}." for name in architecture.recurrent_modules]
        apart += [f"{layer.latent.module}.kv_b_proj." for layer in architecture.attention if layer.latent]
        for name, module in model.named_modules():
            if not isinstance(module, torch.nn.Linear | Conv1D) or module is model.get_output_embeddings():
                continue
            if not architecture.in_tower(name) and not f"{name}.".startswith(tuple(apart)):
                rows, columns = module.weight.shape
                self.shapes[name] = (columns, rows) if isinstance(module, Conv1D) else (rows, columns)
                module.register_forward_hook(partial(self._add, name))

    def pack(self, updates: Mapping[str, LowRank]) -> object:
        def placed(matrix: torch.Tensor) -> torch.Tensor:
            return matrix.T.contiguous().to(self._device, self._dtype)

        return _Weights({name: LowRank(placed(down), placed(up)) for name, (down, up) in updates.items()})

    def begin(self, batch: Batch, bucket: int | None = None) -> None:
        self._rows, self._tokens = {}, len(batch.tokens)
        self._is_applied.clear()
        for weights, rows in batch.adapter_rows().items():
            is_run = rows[-1] - rows[0] == len(rows) - 1
            self._rows[weights] = (
                slice(rows[0], rows[-1] + 1) if is_run else torch.from_numpy(rows).to(self._device, torch.long)
            )

    def finish(self) -> None:
        adapters, self._rows = self._rows, {}
        self._require_applied(name for weights in adapters for name in weights.updates)

    def _require_applied(self, names: Iterable[str]) -> None:
        """A layer that the model's code does not call as we expect must not leave an adapter half applied."""
        if missed := [name for name in names if not self._is_applied.get(name)]:
            raise NotImplementedError(f"the model does not call {missed[0]} on a batch, so it cannot be adapted")

    def _has_all_tokens(self, name: str, inputs: torch.Tensor) -> bool:
        self._is_applied[name] = self._is_applied.get(name, True) and inputs.shape[:-1].numel() == self._tokens
        return self._is_applied[name]

    def _add(self, name: str, module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        if not self._rows or not self._has_all_tokens(name, inputs[0]):
            return
        values, results = inputs[0].reshape(self._tokens, -1), output.view(self._tokens, -1)
        for weights, rows in self._rows.items():
            if update := weights.updates.get(name):
                results[rows] += values[rows].to(self._dtype) @ update.down @ update.up
