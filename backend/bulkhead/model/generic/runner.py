"""The runner for every model that has no fused layers."""

from collections.abc import Callable

import torch

from bulkhead.model import sampling
from bulkhead.model.batch import Batch
from bulkhead.model.generic.forward import Feed, FlatForward, Results
from bulkhead.model.outputs import Sampler, TensorOutputs
from bulkhead.model.runner import AdapterHost, Capacity, Forward, Tower, already


class GenericRunner:
    def __init__(
        self, model: FlatForward, capacity: Capacity, sampler: Sampler | None = None, feed: Feed | None = None
    ) -> None:
        """By default it samples in plain PyTorch."""
        self.capacity = capacity
        self.tower: Tower | None = None
        self.adapters: AdapterHost | None = model.adapters
        self.run: Callable[[Batch, Feed | None], Results] = model
        """On a GPU, one that replays graphs takes its place."""
        self._model = model
        self._sampler = sampler or (lambda logits, rows: already(sampling.sample(logits, rows)))
        self._feed = feed

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        self._model.cache.copy_block(source, target)

    def forward(self, batch: Batch) -> Forward:
        return TensorOutputs(batch, *self.run(batch, self._feed), self._sampler)
