"""Runs a Llama-shaped model wholly in the native kernels: between the products, activations are float32."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bulkhead.model import llama
from bulkhead.model.architecture import FINAL_HIDDEN, Architecture
from bulkhead.model.batch import Batch, Features, Floats, Ints, SampleRows
from bulkhead.model.cpu import library as native
from bulkhead.model.cpu import operations
from bulkhead.model.cpu.adapters import adapter_addresses
from bulkhead.model.layout import CacheLayout
from bulkhead.model.linear import Linear, Role, placeholder
from bulkhead.model.outputs import target_logprobs
from bulkhead.model.runner import AdapterHost, Capacity, PendingTokens, Tower
from bulkhead.protocol.request import Logprobs

_GRANITE_CONSTANTS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")


def can_fuse(architecture: Architecture, layout: CacheLayout) -> bool:
    if not llama.is_llama_shaped(architecture, layout, with_variants=True):
        return False
    config = architecture.config.get_text_config()
    inner = getattr(config, "shared_intermediate_size", config.intermediate_size)
    sizes = config.hidden_size, inner, getattr(config, "moe_intermediate_size", 0), layout.layers[0].shape.head_size
    return all(size % 32 == 0 for size in sizes)


class FusedRunner:
    def __init__(
        self,
        library: native.Library,
        pack: Callable[[Linear, Role], operations.PackedLinear],
        cache: operations.NativeCache,
        capacity: Capacity,
        architecture: Architecture,
    ) -> None:
        """It runs once it has had `add_layer` for each layer, and `finish`."""
        self.capacity = capacity
        self.tower: Tower | None = None
        self.adapters: AdapterHost | None = None
        self._library = library
        self._pack_linear = pack
        self._cache = cache
        self._own_layers, self._taps = architecture.layers, architecture.taps
        self._layers = (native.LlamaLayer * len(cache.layout.layers))()
        self._held: list[object] = []  # what the native structures point to

    def add_layer(self, module: Any) -> None:
        index = module.self_attn.layer_idx - self._own_layers.start
        self._layers[index] = self._describe(llama.take_layer(module, self._cache.layout.layers[index].shape), index)

    def finish(self, model: Any) -> None:
        decoder = model.get_decoder()
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        packed_embedding = self._pack(Linear(embedding), Role.VOCABULARY)
        embedding.data = placeholder(embedding)
        self._final_norm = decoder.norm.weight.detach().to(torch.float32, copy=True)
        # The stream is kept divided by Granite's multiplier of the updates, which the norms take out again.
        embedded, update, logit_divisor = (getattr(decoder.config, name, 1) for name in _GRANITE_CONSTANTS)
        self._model = native.Llama(
            packed_embedding,
            packed_embedding if head is embedding else self._pack(Linear(head), Role.VOCABULARY),
            ctypes.addressof(self._layers),
            self._hold(self._final_norm / logit_divisor),
            self._hold(llama.rotations(model, self.capacity.context)),
            len(self._layers),
            decoder.config.rms_norm_eps / update**2,
            embedded / update,
        )
        head.data = placeholder(head)
        self._stream_divisor = update
        self._stream = torch.empty(self.capacity.batch_tokens, decoder.config.hidden_size, dtype=torch.float32)
        self._logits = torch.empty(self.capacity.batch_tokens, self._model.head.columns, dtype=torch.float32)

    def copy_block(self, source: int, target: int) -> None:
        self._cache.copy_block(source, target)

    def forward(self, batch: Batch) -> "FusedRunner":
        """It is its own `Forward`, and computes logits only when asked, so that it can skip those that a mask bans."""
        if len(batch.tokens) > len(self._stream):
            raise ValueError(f"a batch of {len(batch.tokens)} tokens is over the limit of {len(self._stream)}")
        batch = replace(batch, tokens=batch.tokens.copy())
        for place, image in batch.image_rows():
            batch.tokens[place], self._stream[place] = -1, image.features[:, 0]
        if batch.features is not None:
            batch.tokens[:], self._stream[: len(batch.tokens)] = -1, batch.features / self._stream_divisor
        self._batch, self._kept = batch, np.union1d(batch.with_logits, batch.hidden)
        self._tapped: list[torch.Tensor] = []
        first, end = self._own_layers.start, self._own_layers.stop
        for tap in self._taps:
            if (last := min(tap, end)) > first or not self._tapped:
                self._run(batch, range(first, last), np.arange(len(batch.tokens), dtype=np.int32))
                batch.tokens[:], first = -1, last
            rows = self._stream[: len(batch.tokens)]
            self._tapped.append(self._normed(rows) if tap == FINAL_HIDDEN else rows * self._stream_divisor)
        if first < end:
            self._run(batch, range(first, end), self._kept)
        else:
            self._stream[: len(self._kept)] = self._stream[self._kept]
        return self

    def _run(self, batch: Batch, layers: range, kept: Ints) -> None:
        """A token of -1 goes on from its row of the stream."""
        model, skipped = native.Llama.from_buffer_copy(self._model), layers.start - self._own_layers.start
        model.layers += skipped * ctypes.sizeof(native.LlamaLayer)
        model.layer_count = len(layers)
        work = native.Batch.of(batch), kept, len(kept), adapter_addresses(batch, first_layer=skipped)
        self._library.call("forward", self._cache.is_integer, model, *work, self._stream)

    def sample(self, rows: SampleRows) -> PendingTokens:
        logits = self._logits_of(self._batch.sampled, rows)
        return operations.sample(self._library, logits, rows, self.capacity.vocabulary)

    def logprobs(self) -> list[Logprobs]:
        logits = self._logits_of(self._batch.scored, SampleRows.of(len(self._batch.scored)))
        return target_logprobs(logits[:, : self.capacity.vocabulary], self._batch)

    def hidden_states(self) -> Floats:
        return self._normed(self._residuals(self._batch.hidden)).numpy()

    def features(self) -> Features:
        return torch.cat(self._tapped, dim=1)

    def _normed(self, residuals: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(residuals, self._final_norm.shape, self._final_norm, self._model.epsilon)

    def _residuals(self, tokens: Ints) -> torch.Tensor:
        """The kernel leaves those of the kept tokens in the stream's first rows."""
        if len(tokens) == len(self._kept):
            return self._stream[: len(tokens)]
        return self._stream[self._kept.searchsorted(tokens)]

    def _logits_of(self, tokens: Ints, rows: SampleRows) -> torch.Tensor:
        logits = self._logits[: len(tokens)]
        self._library.call("logits", self._model, self._residuals(tokens), native.SampleRows.of(rows), logits)
        return logits

    def _describe(self, layer: llama.Layer, index: int) -> native.LlamaLayer:
        def interleaved(gate_then_up: torch.Tensor, axis: int) -> torch.Tensor:
            """Each panel gets some gate columns and their up columns, so that it can apply the activation itself."""
            parts = gate_then_up.unflatten(axis, (2, -1, self._library.panel_width // 2))
            return parts.transpose(axis - 2, axis - 1).flatten(axis - 2, axis)

        bias, router = layer.gate_up.bias, native.Router()
        gate_up = Linear(interleaved(layer.gate_up.tensor, -2), None if bias is None else interleaved(bias, -1))
        if layer.router:
            matrix = self._pack(layer.router.matrix, Role.SENSITIVE)
            router = native.Router(matrix, len(gate_up.tensor), layer.router.chosen, layer.router.normalises)
        return native.LlamaLayer(
            self._pack(layer.qkv, Role.ATTENTION_INPUT),
            *map(self._pack, (layer.output, gate_up, layer.down)),
            router,
            self._cache.describe(index, layer.variant),
            *map(self._hold, (layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm)),
            layer.rotates,
        )

    def _pack(self, layer: Linear, role: Role = Role.LAYER) -> native.Matrix:
        linear = self._pack_linear(layer, role)
        self._held.append(linear)
        return linear.matrix

    def _hold(self, tensor: torch.Tensor | None) -> int | None:
        copy = None if tensor is None else tensor.to(torch.float32, copy=True)  # a view would pin the checkpoint's map
        self._held.append(copy)
        return native.address(copy)
