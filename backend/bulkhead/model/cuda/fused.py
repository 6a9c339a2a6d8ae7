"""Runs a Llama-shaped model as matrix products and our kernels, replayed from a graph when the step is small."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from bulkhead.model import llama
from bulkhead.model.architecture import FINAL_HIDDEN, Architecture, AttentionLayer
from bulkhead.model.attention import Variant
from bulkhead.model.batch import Batch, Span
from bulkhead.model.cuda.adapters import KernelAdapters
from bulkhead.model.cuda.cache import KernelCache
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.graphs import Record
from bulkhead.model.cuda.kernels.attention import attend
from bulkhead.model.cuda.kernels.layers import HeadNorms, add_and_norm, gate, rotate_and_store
from bulkhead.model.cuda.sampler import Sampler
from bulkhead.model.cuda.step import Step, bucket_for, buckets
from bulkhead.model.generic.inputs import InputTensors
from bulkhead.model.linear import Linear, Packed, Role
from bulkhead.model.outputs import TensorOutputs
from bulkhead.model.runner import AdapterHost, Capacity, Forward, Tower

Pack = Callable[[Linear, Role], Packed]
Projection = Callable[[torch.Tensor], torch.Tensor]
_Hidden = tuple[torch.Tensor, list[torch.Tensor]]
"""After the final norm, and at each tap."""


class FusedLayer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: Projection
    head_norms: HeadNorms
    rotates: bool
    variant: Variant
    output: Projection
    mlp_norm: torch.Tensor
    gate_up: Projection
    down: Projection


def fuse_layer(
    prefix: str, module: Any, shape: AttentionLayer, pack: Pack, adapters: KernelAdapters | None
) -> FusedLayer:
    def projection(matrix: Linear, parts: Sequence[str], role: Role = Role.LAYER) -> Projection:
        if not adapters:
            return pack(matrix, role)
        for part in parts:
            adapters.add_layer(f"{prefix}.{part}", tuple(module.get_submodule(part).weight.shape))
        return partial(_adapted, pack(matrix, role), adapters, [f"{prefix}.{part}" for part in parts])

    layer, (gate_up, down) = llama.take_layer(module, shape), llama.mlp_names(module)
    return FusedLayer(
        attention_norm=layer.attention_norm,
        qkv=projection(layer.qkv, [f"self_attn.{name}_proj" for name in "qkv"], Role.ATTENTION_INPUT),
        head_norms=HeadNorms(layer.query_norm, layer.key_norm),
        rotates=layer.rotates,
        variant=layer.variant,
        output=projection(layer.output, ["self_attn.o_proj"]),
        mlp_norm=layer.mlp_norm,
        gate_up=projection(layer.gate_up, gate_up),
        down=projection(layer.down, [down]),
    )


def _adapted(product: Packed, adapters: KernelAdapters, names: list[str], inputs: torch.Tensor) -> torch.Tensor:
    out = product(inputs)
    for name, columns in zip(names, out.split([adapters.shapes[name][0] for name in names], dim=1), strict=True):
        adapters.add(name, inputs, columns)
    return out


class FusedRunner:
    def __init__(
        self,
        device: Device,
        model: Any,
        architecture: Architecture,
        layers: list[FusedLayer],
        pack: Pack,
        adapters: KernelAdapters | None,
        cache: KernelCache,
        capacity: Capacity,
    ) -> None:
        self.capacity = capacity
        self.tower: Tower | None = None
        self.adapters: AdapterHost | None = adapters
        self._adapters = adapters
        self._architecture = architecture
        self._sampler = Sampler(device, architecture.ranks)
        self._inputs = InputTensors(device.where)
        self._cache = cache
        (self._steps,) = cache.steps.values()
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        self._embedding = pack(Linear(embedding), Role.VOCABULARY)
        self._head = self._embedding if head is embedding else pack(Linear(head), Role.VOCABULARY)
        self._layers = layers
        self._norm, self._epsilon = model.model.norm.weight, float(model.config.rms_norm_eps)
        self._rotations = llama.rotations(model, capacity.context)
        ones = torch.ones_like(self._rotations[0]).chunk(2)[0]
        self._no_rotations = torch.cat([ones, ones - 1]).expand_as(self._rotations)
        self._graphs: dict[int, Callable[[], _Hidden]] = {}

    @torch.inference_mode()
    def capture(self, record: Record) -> None:
        """Before any request, since it writes to block 0. The largest goes first, and the others reuse its memory."""
        features = torch.zeros_like(self._norm)[None] if self._architecture.takes_features else None
        batch = replace(Batch.of([Span([0], 0, [[0]])]), features=features)
        for bucket in reversed(buckets(self.capacity.batch_tokens)):
            self._graphs[bucket] = record(partial(self._run_layers, *self._begin(batch, bucket)))

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        self._cache.copy_block(source, target)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Forward:
        step, features = self._begin(batch, bucket := bucket_for(batch, self._graphs))
        self._sampler.feed(batch, step.tokens)
        hidden, tapped = self._graphs[bucket]() if bucket else self._run_layers(step, features)
        # Outside the graph, since the number of wanted rows does not follow from the number of tokens.
        wanted, count = hidden.index_select(0, step.wanted), len(batch.with_logits)
        tapped = [each[: len(batch.tokens)] for each in tapped]
        return TensorOutputs(batch, self._head(wanted[:count]), wanted[count:], tapped, self._sampler.queue)

    def _begin(self, batch: Batch, bucket: int | None) -> tuple[Step, torch.Tensor | None]:
        self._inputs.bucket, features = bucket, batch.features
        if self._adapters:
            self._adapters.begin(batch, bucket)
        if features is not None:
            features = self._inputs.rows("features", features.to(self._norm.dtype).contiguous())
        return self._steps.write(batch, bucket), features

    def _run_layers(self, step: Step, features: torch.Tensor | None) -> _Hidden:
        """Rows of padding hold anything, but no operation mixes them with the others."""
        stream, update = self._embedding.rows(step.tokens) if features is None else features, None
        numbers, taps, ranks = self._architecture.layers, self._architecture.taps, self._architecture.ranks
        tapped = []
        for number, layer, cache in zip(numbers, self._layers, self._cache.layers, strict=True):
            stream, normed = add_and_norm(stream, update, layer.attention_norm, self._epsilon)
            if number in taps:
                tapped.append(stream)
            rotations = self._rotations if layer.rotates else self._no_rotations
            queries = rotate_and_store(layer.qkv(normed), cache, step, rotations, layer.head_norms, self._epsilon)
            update = ranks.sum(layer.output(attend(queries, cache, step, layer.variant).flatten(1)))
            stream, normed = add_and_norm(stream, update, layer.mlp_norm, self._epsilon)
            update = ranks.sum(layer.down(gate(layer.gate_up(normed))))
        stream, normed = add_and_norm(stream, update, self._norm, self._epsilon)
        return normed, tapped + [
            hidden for tap, hidden in ((numbers.stop, stream), (FINAL_HIDDEN, normed)) if tap in taps
        ]
