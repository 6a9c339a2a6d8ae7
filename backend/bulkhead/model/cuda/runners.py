"""Chooses and sizes the runner for a model on a GPU."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model import llama, sizing
from bulkhead.model.adapters.hooks import AdapterHooks
from bulkhead.model.architecture import Architecture
from bulkhead.model.attention import TorchCache
from bulkhead.model.cuda import memory
from bulkhead.model.cuda.cache import KernelCache
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.fused import FusedRunner
from bulkhead.model.cuda.graphs import Recorder
from bulkhead.model.cuda.guard import GuardedRunner
from bulkhead.model.cuda.kernels.experts import grouped_linear
from bulkhead.model.cuda.sampler import Sampler
from bulkhead.model.generic.experts import GroupedExperts, is_experts
from bulkhead.model.generic.forward import FlatForward
from bulkhead.model.generic.packing import Packer
from bulkhead.model.generic.runner import GenericRunner
from bulkhead.model.inspection.support import load_architecture
from bulkhead.model.layout import CacheLayout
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
    def __init__(self, settings: Settings, architecture: Architecture, where: torch.device) -> None:
        """`where` may be the CPU under TRITON_INTERPRET=1, if the settings give `kv_cache_tokens`."""
        self.dtype = choose_dtype(settings, architecture.config, where)
        self.quantiser = quantiser = Quantiser(settings, architecture)
        self._settings = settings
        self._architecture = architecture
        self._device = Device(where)
        # The attention kernel's tiles have no room for a latent's 576 elements, so keys and values are expanded.
        self._layout = sizing.cache_layout(settings, architecture, keeps_latents=False)
        self._has_kernels = settings.kernels != "torch" and not _predates_ampere(where)
        self._packer: Packer | None = None
        if quantiser.bits:
            pack = partial(OperatorLinear, where, self.dtype)
            self._packer = Packer(architecture, quantiser, pack, self.dtype, keeps_latents=False)
        is_plain = not (architecture.vision or quantiser.bits or settings.lora_modules)
        self._fuses = self._has_kernels and is_plain and llama.is_llama_shaped(architecture, self._layout)
        self._fused_layers: dict[int, llama.Layer] = {}
        if self._device.is_gpu:
            others = (architecture.weights - architecture.packable_weights) * self.dtype.itemsize
            spare, weight_bytes = self._device.spare_bytes(1), quantiser.packed_bytes(self.dtype) + others
            sizing.check_weights_fit(settings, architecture, self.dtype, weight_bytes, memory.FIXED_BYTES, spare)

    def prepare(self, name: str, layer: Any) -> None:
        with self._loading():
            layer.to(self._device.where)
            if self._packer:
                self._packer.prepare(name, layer)
            if self._fuses:
                index = layer.self_attn.layer_idx
                self._fused_layers[index] = llama.take_layer(layer, self._layout.layers[index].shape)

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
                runner.warm_up()
        return runner

    def capacity(self) -> Capacity:
        """Once the weights are on the device."""
        settings, architecture, layout = self._settings, self._architecture, self._layout
        batch_tokens = (settings.max_num_batched_tokens or 2048) + architecture.bidirectional_tokens
        measures = not settings.kv_cache_tokens or (self._device.is_gpu and architecture.recurrent_modules)
        share = settings.gpu_memory_utilization * settings.memory_share
        spare = self._device.spare_bytes(share) if measures else 1 << 30
        states = sizing.plan_states(settings, architecture, spare, usual_sequences=256)
        if settings.kv_cache_tokens:
            blocks = sizing.blocks_for_tokens(settings.kv_cache_tokens, layout)
        else:
            own = memory.footprint(architecture, layout, self.dtype, batch_tokens, states.sequences)
            image_bytes = _TOWER_BYTES + (settings.image_cache_mb << 20) if architecture.vision else 0
            models = [own.plus(states.bytes + image_bytes)]
            if settings.draft_model and architecture.ranks.is_first:
                models.append(self._draft_footprint(settings.draft_model, batch_tokens, states.sequences))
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
            feeds_tokens=self._has_kernels,
            windows=layout.windows,
            recurrent=bool(architecture.recurrent_modules),
            snapshots=states.snapshots,
            rope_scaling=architecture.rope_scaling,
            bidirectional_tokens=architecture.bidirectional_tokens,
        )

    def _draft_footprint(self, name: str, batch_tokens: int, sequences: int) -> memory.Footprint:
        draft = load_architecture(name)
        dtype, layout = choose_dtype(self._settings, draft.config, self._device.where), CacheLayout.of(draft.attention)
        without_weights = memory.footprint(draft, layout, dtype, batch_tokens + sequences, sequences)
        return without_weights.plus(draft.weights * dtype.itemsize)

    def _runner(self, model: Any, capacity: Capacity) -> Runner:
        device, architecture = self._device, self._architecture
        tokens = capacity.blocks * BLOCK_SIZE // len(capacity.windows)
        log.info("%s: %s, a KV cache of %d tokens", device.where, self.dtype, tokens)
        hooks = AdapterHooks(model, architecture, device.where, self.dtype) if self._settings.lora_modules else None
        if not self._has_kernels:
            if self._settings.kernels != "torch":
                log.warning("The kernels need compute capability 8.0, so PyTorch runs the model slowly")
            plain = TorchCache(self._layout, capacity.blocks, self.dtype, device.where)
            return GenericRunner(FlatForward(model, architecture, plain, device.where, hooks), capacity)

        cache = KernelCache(device, self._layout, capacity, self.dtype)
        if not self._fuses:
            for module in () if self._packer else filter(is_experts, model.modules()):
                module.forward = GroupedExperts(module, lambda layer: partial(grouped_linear, layer))
            forward = FlatForward(model, architecture, cache, device.where, hooks)
            sampler = Sampler(device, architecture.ranks)
            return GenericRunner(forward, capacity, sampler.queue, sampler.feed)
        layers = [layer for _, layer in sorted(self._fused_layers.items())]
        runner = FusedRunner(device, model, layers, cache, capacity, architecture.ranks)
        if device.is_gpu and not self._settings.enforce_eager:
            runner.capture(Recorder(device.where))
        return runner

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
