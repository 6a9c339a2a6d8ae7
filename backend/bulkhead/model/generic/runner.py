"""The runner for every model that has no fused layers."""

from collections.abc import Callable
from functools import partial

import torch

from bulkhead.model import sampling
from bulkhead.model.batch import Batch, Sampled, SampleRows
from bulkhead.model.generic.forward import FlatForward
from bulkhead.model.runner import Capacity, StepFuture, Tower


class GenericRunner:
    def __init__(
        self,
        forward: FlatForward,
        capacity: Capacity,
        sample: Callable[[torch.Tensor, SampleRows], Sampled] = sampling.sample,
    ) -> None:
        self.capacity = capacity
        self.tower: Tower | None = None
        self._forward = forward
        self._sample = torch.inference_mode()(sample)

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        self._forward.cache.copy_block(source, target)

    def submit(self, batch: Batch) -> StepFuture:
        return StepFuture(partial(self._sample, self._forward(batch)))
