"""Long and dynamic RoPE. transformers scales them by the batch's largest position; here each sequence has its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from bulkhead.model.batch import Batch
from bulkhead.model.runner import RopeScaling


class PerSequenceRope:
    def __init__(self, model: Any, scaling: RopeScaling | None) -> None:
        self._scaling = scaling
        self.modules = [module for module in model.modules() if scaling and hasattr(module, "rope_type")]
        for module in self.modules:
            module.forward = partial(self._run, module.forward)

    def begin(self, batch: Batch) -> None:
        if not self._scaling:
            return
        kind, threshold = self._scaling
        least = np.array([batch.context(index).rope_length for index in range(len(batch.starts) - 1)])[batch.sequences]
        lengths = np.maximum(least, batch.positions + 1).clip(threshold, threshold + 1 if kind == "longrope" else None)
        self._rows = {int(length): torch.from_numpy(np.flatnonzero(lengths == length)) for length in np.unique(lengths)}
        self._order = torch.cat(list(self._rows.values())).argsort()

    def _run(
        self, forward: Callable[..., Any], x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        first = torch.zeros_like(position_ids[..., :1])
        forward(x, first, *args, **kwargs)  # dynamic RoPE only grows, until a short sequence resets it
        parts = [
            forward(x, torch.cat([position_ids[..., rows], first + length - 1], dim=-1), *args, **kwargs)
            for length, rows in self._rows.items()
        ]
        return tree_map(lambda *each: torch.cat([part[:, :-1] for part in each], dim=1)[:, self._order], *parts)
