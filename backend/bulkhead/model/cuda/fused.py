"""Runs a Llama-shaped model as matrix products and our kernels, replayed from a graph when the step is small."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from bulkhead.model import llama
from bulkhead.model.batch import Batch, Span
from bulkhead.model.cuda.cache import KernelCache
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.graphs import Pass
from bulkhead.model.cuda.kernels.attention import attend
from bulkhead.model.cuda.kernels.layers import add_and_norm, gate, rotate_and_store
from bulkhead.model.cuda.sampler import Sampler
from bulkhead.model.cuda.step import Step, buckets
from bulkhead.model.linear import Linear
from bulkhead.model.outputs import TensorOutputs
from bulkhead.model.parallel.ranks import Ranks
from bulkhead.model.runner import AdapterHost, Capacity, Forward, Tower


class FusedRunner:
    def __init__(
        self,
        device: Device,
        model: Any,
        layers: list[llama.Layer],
        cache: KernelCache,
        capacity: Capacity,
        ranks: Ranks,
    ) -> None:
        self.capacity = capacity
        self.tower: Tower | None = None
        self.adapters: AdapterHost | None = None
        self._ranks = ranks
        self._sampler = Sampler(device, ranks)
        self._cache = cache
        (self._steps,) = cache.steps.values()
        self._embedding, self._head = model.get_input_embeddings().weight, Linear(model.lm_head.weight)
        self._layers = layers
        self._norm, self._epsilon = model.model.norm.weight, float(model.config.rms_norm_eps)
        self._rotations = llama.rotations(model, capacity.context)
        ones = torch.ones_like(self._rotations[0]).chunk(2)[0]
        self._no_rotations = torch.cat([ones, ones - 1]).expand_as(self._rotations)
        self._graphs: dict[int, Pass] = {}

    @torch.inference_mode()
    def capture(self, record: Callable[[Pass], Pass]) -> None:
        """Before any request, since it writes to block 0. The largest goes first, and the others reuse its memory."""
        batch = Batch.of([Span([0], 0, [[0]])])
        for bucket in reversed(buckets(self.capacity.batch_tokens)):
            self._graphs[bucket] = record(partial(self._run_layers, self._steps.write(batch, bucket)))

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        self._cache.copy_block(source, target)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Forward:
        bucket = min((size for size in self._graphs if size >= len(batch.tokens)), default=None)
        step = self._steps.write(batch, bucket)
        self._sampler.feed(batch, step.tokens)
        hidden = self._graphs[bucket]() if bucket else self._run_layers(step)
        # Outside the graph, since the number of wanted rows does not follow from the number of tokens.
        wanted = hidden.index_select(0, step.wanted)
        count = len(batch.with_logits)
        return TensorOutputs(batch, self._head(wanted[:count]), wanted[count:], self._sampler.queue)

    def _run_layers(self, step: Step) -> torch.Tensor:
        """[tokens, hidden]. Rows of padding hold anything, but no operation mixes them with the others."""
        stream, update = functional.embedding(step.tokens, self._embedding), None
        for layer, cache in zip(self._layers, self._cache.layers, strict=True):
            stream, normed = add_and_norm(stream, update, layer.attention_norm, self._epsilon)
            rotations = self._rotations if layer.rotates else self._no_rotations
            queries = rotate_and_store(layer.qkv(normed), cache, step, rotations, layer, self._epsilon)
            update = self._ranks.sum(layer.output(attend(queries, cache, step, layer.variant).flatten(1)))
            stream, normed = add_and_norm(stream, update, layer.mlp_norm, self._epsilon)
            update = self._ranks.sum(layer.down(gate(layer.gate_up(normed))))
        return add_and_norm(stream, update, self._norm, self._epsilon)[1]
