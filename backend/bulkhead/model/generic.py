"""Runs transformers' own model code on a flat batch and a paged cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bulkhead.model import sampling
from bulkhead.model.attention import PagedCache
from bulkhead.model.batch import Batch, Sampled, SampleRows
from bulkhead.model.runner import Capacity, StepFuture


class GenericRunner:
    def __init__(
        self,
        model: Any,
        cache: PagedCache,
        capacity: Capacity,
        sample: Callable[[torch.Tensor, SampleRows], Sampled] = sampling.sample,
    ) -> None:
        self.capacity = capacity
        self._model = model
        self._device = model.device
        self._cache = cache
        self._sample = torch.inference_mode()(sample)

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        self._cache.copy_block(source, target)

    @torch.inference_mode()
    def submit(self, batch: Batch) -> StepFuture:
        tokens, positions, sampled = (
            torch.from_numpy(array).to(self._device, torch.long, non_blocking=True)
            for array in (batch.tokens, batch.positions, batch.sampled)
        )
        self._cache.begin(batch)
        # Through the causal-LM wrapper, not lm_head, so that a family's logit scaling and capping apply.
        logits = self._model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=sampled,
            paged_cache=self._cache,
        ).logits[0]
        return StepFuture(partial(self._sample, logits))
