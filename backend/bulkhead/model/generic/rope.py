"""Long and dynamic RoPE. transformers scales them by the batch's largest position; here each sequence has its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from bulkhead.model.batch import Batch
from bulkhead.model.generic.inputs import InputTensors
from bulkhead.model.runner import RopeScaling


class PerSequenceRope:
    """transformers reads the positions on the host, so for a padded step the rotations are computed ahead."""

    def __init__(self, model: Any, scaling: RopeScaling | None, inputs: InputTensors) -> None:
        self._scaling = scaling
        self._inputs = inputs
        self._calls: dict[str, Callable[[torch.Tensor], Any]] = {}
        """Each takes the positions. They are noted in the steps that are not padded."""
        self._ahead: dict[str, Any] = {}
        self.modules = [module for module in model.modules() if scaling and hasattr(module, "rope_type")]
        for index, module in enumerate(self.modules):
            module.forward = partial(self._run, index, module.forward)

    def begin(self, batch: Batch, position_ids: torch.Tensor) -> None:
        if not self._scaling:
            return
        kind, threshold = self._scaling
        least = np.array([batch.context(index).rope_length for index in range(len(batch.starts) - 1)])[batch.sequences]
        lengths = np.maximum(least, batch.positions + 1).clip(threshold, threshold + 1 if kind == "longrope" else None)
        self._rows = {int(length): torch.from_numpy(np.flatnonzero(lengths == length)) for length in np.unique(lengths)}
        self._order = torch.cat(list(self._rows.values())).argsort()
        for name, call in self._calls.items() if self._inputs.bucket else ():
            tensors, structure = tree_flatten(call(position_ids))
            fixed = [self._inputs.rows(f"{name} {index}", tensor[0])[None] for index, tensor in enumerate(tensors)]
            self._ahead[name] = tree_unflatten(fixed, structure)

    def _run(
        self,
        index: int,
        forward: Callable[..., Any],
        x: torch.Tensor,
        position_ids: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        name = f"rope {index} {args} {kwargs}"
        if self._inputs.bucket:
            return self._ahead[name]
        self._calls[name] = call = partial(self._rotations, forward, x.new_empty(0), args, kwargs)
        return call(position_ids)

    def _rotations(
        self, forward: Callable[..., Any], x: torch.Tensor, args: Any, kwargs: Any, position_ids: torch.Tensor
    ) -> Any:
        """`x` gives only the dtype and the device."""
        first = torch.zeros_like(position_ids[..., :1])
        forward(x, first, *args, **kwargs)  # dynamic RoPE only grows, until a short sequence resets it
        parts = [
            forward(x, torch.cat([position_ids[..., rows], first + length - 1], dim=-1), *args, **kwargs)
            for length, rows in self._rows.items()
        ]
        return tree_map(lambda *each: torch.cat([part[:, :-1] for part in each], dim=1)[:, self._order], *parts)
