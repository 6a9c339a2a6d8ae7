"""Chooses and sizes the runner for a model on a GPU."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model import llama, sizing
from bulkhead.model.adapters.hooks import AdapterHooks
from bulkhead.model.architecture import Architecture
from bulkhead.model.attention import PagedCache, TorchCache
from bulkhead.model.cuda import memory, products
from bulkhead.model.cuda.adapters import KernelAdapters, KernelHooks
from bulkhead.model.cuda.cache import KernelCache
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.fused import FusedLayer, FusedRunner, fuse_layer
from bulkhead.model.cuda.graphs import NotCapturable, Record, Recorder
from bulkhead.model.cuda.guard import GuardedRunner
from bulkhead.model.cuda.replay import ReplayedForward
from bulkhead.model.cuda.sampler import Sampler
from bulkhead.model.generic.experts import GroupedExperts, is_experts
from bulkhead.model.generic.forward import FlatForward
from bulkhead.model.generic.packing import Packer
from bulkhead.model.generic.runner import GenericRunner
from bulkhead.model.layout import CacheLayout
from bulkhead.model.linear import Linear, Packed, Role
from bulkhead.model.quantisation.operators import OperatorLinear
from bulkhead.model.quantisation.quantiser import Quantiser
from bulkhead.model.runner import Capacity, Runner
from bulkhead.model.vision.tower import VisionTower
from bulkhead.protocol.prompt import BLOCK_SIZE

log = logging.getLogger(__name__)

_TOWER_BYTES = 1 << 30
"""Kept free for the activations of a vision tower."""


def choose_dtype(settings: Settings, config: Any, where: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    overflows_float16 = config.model_type.startswith(("gemma", "gpt_oss"))
    if _predates_ampere(where):  # and so has no bfloat16
        return torch.float32 if overflows_float16 else torch.float16
    return torch.float16 if config.dtype == torch.float16 and not overflows_float16 else torch.bfloat16


class Builder:
    def __init__(
        self, settings: Settings, architecture: Architecture, where: torch.device, record: Record | None = None
    ) -> None:
        """`where` may be the CPU under TRITON_INTERPRET=1, if the settings give `kv_cache_tokens`.

        `record` takes the place of CUDA graphs there.
        """
        self.dtype = choose_dtype(settings, architecture.config, where)
        self.quantiser = quantiser = Quantiser(settings, architecture)
        self._settings = settings
        self._architecture = architecture
        self._device = Device(where)
        # The attention kernel's tiles have no room for a latent's 576 elements, so keys and values are expanded.
        self._layout = sizing.cache_layout(settings, architecture, keeps_latents=False)
        self._has_kernels = settings.kernels != "torch" and not _predates_ampere(where)
        self._record = record
        self._captures = self._has_kernels and not settings.enforce_eager and (self._device.is_gpu or bool(record))
        self._fuses = (
            self._has_kernels and not architecture.vision and llama.is_llama_shaped(architecture, self._layout)
        )
        self._fused_layers: dict[int, FusedLayer] = {}
        self._fused_adapters = KernelAdapters(where, self.dtype) if settings.lora_modules else None
        self._packer: Packer | None = None
        if quantiser.bits and not self._fuses:
            self._packer = Packer(architecture, quantiser, self._pack, self.dtype, keeps_latents=False)
        if self._device.is_gpu:
            others = (architecture.weights - architecture.packable_weights) * self.dtype.itemsize
            spare, weight_bytes = self._device.spare_bytes(1), quantiser.packed_bytes(self.dtype) + others
            sizing.check_weights_fit(settings, architecture, self.dtype, weight_bytes, memory.FIXED_BYTES, spare)

    def prepare(self, name: str, layer: Any) -> None:
        with self._loading():
            # transformers computes some layers' buffers only after all weights have loaded.
            layer._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(self._device.where))
            if self._packer:
                self._packer.prepare(name, layer)
            if self._fuses:
                index = layer.self_attn.layer_idx - self._architecture.layers.start
                shape = self._layout.layers[index].shape
                self._fused_layers[index] = fuse_layer(name, layer, shape, self._pack_as, self._fused_adapters)

    def finish(self, model: Any) -> GuardedRunner:
        with self._loading():
            if self._fuses:
                del model.model.layers
            model.to(self._device.where)
            if self._packer:
                self._packer.finish(model)
            runner = GuardedRunner(self._device, self._runner(model, self.capacity()))
            if self._architecture.vision:
                steps = runner.capacity.batch_tokens
                runner.tower = VisionTower(model, self._architecture, steps, on_device=self._device.in_use)
            if self._device.is_gpu:
                runner.warm_up(samples=self._architecture.ranks.is_leader)
        return runner

    def capacity(self) -> Capacity:
        """Once the weights are on the device."""
        settings, architecture, layout = self._settings, self._architecture, self._layout
        batch_tokens = (settings.max_num_batched_tokens or 2048) + architecture.bidirectional_tokens
        measures = not settings.kv_cache_tokens or (self._device.is_gpu and architecture.recurrent_modules)
        share = settings.gpu_memory_utilization * settings.memory_share
        spare = self._device.spare_bytes(share) if measures else 1 << 30
        states = sizing.plan_states(settings, architecture, spare, usual_sequences=256, per_sequence=sizing.MOST_STATES)
        if settings.kv_cache_tokens:
            blocks = sizing.blocks_for_tokens(settings.kv_cache_tokens, layout)
        else:
            image_bytes = _TOWER_BYTES + (settings.image_cache_mb << 20) if architecture.vision else 0
            own = memory.footprint(architecture, layout, self.dtype, batch_tokens, states.sequences)
            models = [own.plus(states.bytes + image_bytes)]
            if architecture.draft and architecture.ranks.is_leader:
                models.append(self._draft_footprint(architecture.draft, batch_tokens, states.sequences))
            blocks = architecture.ranks.least(memory.affordable_blocks(spare, models))
        return Capacity(
            vocabulary=architecture.vocabulary,
            context=sizing.fit_context(settings, architecture, layout, blocks, batch_tokens),
            blocks=blocks,
            batch_tokens=batch_tokens,
            sequences=states.sequences,
            # The matrix products alone would allow over 100, but each row also costs the host a mask and some Python.
            free_rows=96,
            attention_tokens=architecture.attention_tokens,
            step_timeout_seconds=120,  # a step may have to compile a kernel
            asynchronous=True,
            feeds_tokens=self._has_kernels and not architecture.stage,
            drafts_are_cheap=not (architecture.recurrent_modules and self._captures),  # no graph has their shape
            windows=layout.windows,
            recurrent=bool(architecture.recurrent_modules),
            snapshots=states.snapshots,
            rope_scaling=architecture.rope_scaling,
            bidirectional_tokens=architecture.bidirectional_tokens,
        )

    def _draft_footprint(self, draft: Architecture, batch_tokens: int, sequences: int) -> memory.Footprint:
        dtype, layout = choose_dtype(self._settings, draft.config, self._device.where), CacheLayout.of(draft.attention)
        without_weights = memory.footprint(draft, layout, dtype, batch_tokens + sequences, sequences)
        return without_weights.plus(draft.weights * dtype.itemsize)

    def _runner(self, model: Any, capacity: Capacity) -> Runner:
        device, architecture = self._device, self._architecture
        tokens = capacity.blocks * BLOCK_SIZE // len(capacity.windows)
        log.info("%s: %s, a KV cache of %d tokens", device.where, self.dtype, tokens)
        if not self._has_kernels:
            if self._settings.kernels != "torch":
                log.warning("The kernels need compute capability 8.0, so PyTorch runs the model slowly")
            plain = TorchCache(self._layout, capacity.blocks, self.dtype, device.where)
            return GenericRunner(self._forward(model, plain, AdapterHooks, capacity), capacity)

        cache = KernelCache(device, self._layout, capacity, self.dtype)
        record = (self._record or Recorder(device.where, architecture.ranks)) if self._captures else None
        if self._fuses:
            layers = [layer for _, layer in sorted(self._fused_layers.items())]
            fused = FusedRunner(
                device, model, architecture, layers, self._pack_as, self._fused_adapters, cache, capacity
            )
            if record:
                fused.capture(record)
            return fused
        for module in () if self._packer else filter(is_experts, model.modules()):
            module.forward = GroupedExperts(module, self._pack)
        forward, sampler = self._forward(model, cache, KernelHooks, capacity), Sampler(device, architecture.ranks)
        runner = GenericRunner(forward, capacity, sampler.queue, sampler.feed)
        try:
            runner.run = ReplayedForward(device, forward, architecture, capacity, record) if record else forward
        except NotCapturable as error:
            log.warning("The model's code reads tensors on the host, so it runs without CUDA graphs (%s)", error)
        return runner

    def _forward(self, model: Any, cache: PagedCache, hooks: type[AdapterHooks], capacity: Capacity) -> FlatForward:
        architecture, where = self._architecture, self._device.where
        adapters = hooks(model, architecture, where, self.dtype) if self._settings.lora_modules else None
        return FlatForward(model, architecture, cache, where, adapters, sizing.state_rows(capacity))

    def _pack(self, layer: Linear) -> Packed:
        if self._has_kernels:
            return products.pack(self._device, self.dtype, layer)
        return OperatorLinear(self._device.where, self.dtype, layer)

    def _pack_as(self, layer: Linear, role: Role) -> Packed:
        return self._pack(self.quantiser(layer, role))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with self._device.in_use():
                yield
        except MemoryError as error:
            advice = "lower kv_cache_tokens, gpu_memory_utilization or max_num_batched_tokens, or use a smaller model"
            where, name = self._device.where, self._settings.model
            raise ConfigError(f"{where} ran out of memory while loading {name!r}: {advice}") from error


def _predates_ampere(where: torch.device) -> bool:
    return where.type == "cuda" and torch.cuda.get_device_capability(where) < (8, 0)
