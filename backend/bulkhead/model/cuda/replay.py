"""Replays transformers' own model code from graphs, for the steps that are small enough to be bound by launches."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from bulkhead.model.architecture import Architecture
from bulkhead.model.batch import Batch, Span, SpanContext
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.graphs import Record
from bulkhead.model.cuda.step import bucket_for, buckets
from bulkhead.model.generic.forward import Feed, FlatForward, Results, StepInputs
from bulkhead.model.runner import Capacity


class ReplayedForward:
    @torch.inference_mode()
    def __init__(
        self, device: Device, model: FlatForward, architecture: Architecture, capacity: Capacity, record: Record
    ) -> None:
        """Before any request, since it writes to block 0. Raises NotCapturable."""
        self._device = device
        self._model = model
        self._graphs: dict[int, Callable[[], list[torch.Tensor]]] = {}
        tables, context = [[0]] * len(capacity.windows), SpanContext(states={1: {}})
        features = (
            torch.zeros(1, architecture.hidden_size, device=device.where) if architecture.takes_features else None
        )
        for position in range(2):  # a recurrent layer's first token takes other code than its later ones
            batch = Batch.of([Span([0], position, tables, samples=1, context=context)])
            logits = model(batch := replace(batch, features=features, features_are_own=True)).logits
        sizes = buckets(min(capacity.batch_tokens, capacity.sequences) if capacity.recurrent else capacity.batch_tokens)
        self._logits = logits.new_empty((sizes[-1], logits.shape[1]))
        """All graphs write theirs here, or each would keep its own."""
        for bucket in reversed(sizes):  # the smaller ones reuse the memory of the largest
            self._graphs[bucket] = record(partial(self._run, model.begin(batch, None, bucket)))

    @torch.inference_mode()
    def __call__(self, batch: Batch, feed: Feed | None) -> Results:
        if not (bucket := bucket_for(batch, self._graphs)) or not self._model.can_pad(batch):
            return self._model(batch, feed)
        self._model.begin(batch, feed, bucket)
        tapped = [each[: len(batch.tokens)] for each in self._graphs[bucket]()]
        (wanted,) = self._device.upload_meanwhile([batch.with_logits])
        return Results(self._logits.index_select(0, wanted), torch.empty(0, 0), tapped)

    def _run(self, inputs: StepInputs) -> list[torch.Tensor]:
        """Every token gets logits, as nearly every one of a small step needs them."""
        output, tapped = self._model.run(inputs)
        self._logits[: len(inputs.tokens)] = output.logits[0]
        return tapped
