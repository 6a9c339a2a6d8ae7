"""Chooses and sizes the runner for a model on the CPU."""

import logging
from functools import partial
from typing import Any

import torch
from transformers.activations import GELUTanh

from bulkhead.config.settings import Settings
from bulkhead.model import sizing
from bulkhead.model.adapters.hooks import AdapterHooks
from bulkhead.model.architecture import Architecture
from bulkhead.model.attention import PagedCache, TorchCache
from bulkhead.model.cpu import operations
from bulkhead.model.cpu.adapters import FusedAdapters
from bulkhead.model.cpu.fused import FusedRunner, can_fuse
from bulkhead.model.cpu.library import Library, libraries
from bulkhead.model.generic.forward import FlatForward
from bulkhead.model.generic.packing import Packer
from bulkhead.model.generic.runner import GenericRunner
from bulkhead.model.quantisation.operators import OperatorLinear
from bulkhead.model.quantisation.quantiser import Quantiser
from bulkhead.model.runner import Capacity, Runner, blocks_needed
from bulkhead.model.vision.tower import AttendTo, VisionTower, torch_attention
from bulkhead.system import usable_cores, usable_memory

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_CACHE_TOKENS = 16384
_SPARE_TOKENS = 4096
"""So that a sequence of the full length leaves room for others."""
_PROCESS_BYTES = 768 << 20
"""The least that the server's processes take beside the weights and the cache."""
_STEP_TOKENS_PER_THREAD = {0: 80, 8: 128, 4: 80}
"""By the bits of quantised weights. With 8, a step of 128 takes about as long as one of 80 in bf16."""
_FREE_ROWS = {0: 12, 8: 14, 4: 8}
"""By the bits of quantised weights: the rows whose products take as long as reading the weights. Up to about eight
threads, each also brings its own share of the memory's bandwidth; more of them bring only arithmetic."""
_SLOWEST_FLOPS = 5e9
"""Far below what one core does, even through PyTorch's operators."""


def choose_dtype(settings: Settings, architecture: Architecture) -> torch.dtype:
    """bf16 where the processor has it. Elsewhere only the native kernels make it fast, by reading half the bytes."""
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16") or torch.cpu.get_capabilities().get("bf16")
    stored_narrow = architecture.config.dtype in (torch.bfloat16, torch.float16) or architecture.quantisation
    native = settings.kernels == "auto" and libraries()
    return torch.bfloat16 if has_bf16 or (stored_narrow and native) else torch.float32


def choose_threads(settings: Settings) -> int:
    return settings.num_threads or max(1, usable_cores() * settings.nnodes // settings.world_size)


class Builder:
    def __init__(self, settings: Settings, architecture: Architecture, library: Library | None = None) -> None:
        """`library` picks a build of the kernels other than the fastest."""
        self.dtype = dtype = choose_dtype(settings, architecture)
        self._architecture = architecture
        self._threads = choose_threads(settings)
        torch.set_num_threads(self._threads)
        if not libraries():
            log.warning("The CPU kernels are missing, so PyTorch runs the model slowly: reinstall with a C++ compiler")
        native = settings.kernels == "auto" and dtype != torch.float16
        self._library = library = (library or next(iter(libraries()), None)) if native else None
        self.quantiser = quantiser = Quantiser(settings, architecture, for_cpu_kernels=bool(library))
        self._layout = layout = sizing.cache_layout(settings, architecture, keeps_latents=bool(library))
        self._capacity = self._plan_capacity(settings)
        self._fused: FusedRunner | None = None
        self._packer: Packer | None = None
        self._takes_adapters = bool(settings.lora_modules)
        self._fused_adapters = FusedAdapters(dtype)
        if library:
            self._cache = operations.NativeCache(library, layout, self._capacity.blocks, dtype)
            pack = partial(operations.PackedLinear, library, operations.Arena())
            self._packer = Packer(architecture, quantiser, pack, torch.float32, keeps_latents=True)
            if can_fuse(architecture, layout) and architecture.ranks.size == 1:
                self._fused = FusedRunner(
                    library, lambda layer, role: pack(quantiser(layer, role)), self._cache, self._capacity, architecture
                )
        elif quantiser.bits:
            by_pytorch = partial(OperatorLinear, _CPU, dtype)
            self._packer = Packer(architecture, quantiser, by_pytorch, dtype, keeps_latents=False)

    def prepare(self, name: str, layer: Any) -> None:
        if self._fused and not self._architecture.in_tower(name):
            self._fused_adapters.add_layer(name, layer)
            self._fused.add_layer(layer)
        elif self._packer:
            self._packer.prepare(name, layer)

    def finish(self, model: Any) -> Runner:
        runner = self._runner(model)
        if self._architecture.vision:
            attend_to: AttendTo = torch_attention
            if self._library:
                attend_to = partial(operations.FullAttention, self._library, self._cache.is_integer)
            for name, module in model.named_modules():
                if self._library and isinstance(module, GELUTanh) and self._architecture.in_tower(name):
                    module.forward = partial(operations.gelu, self._library)
            runner.tower = VisionTower(model, self._architecture, self._capacity.batch_tokens, attend_to)
        return runner

    def _runner(self, model: Any) -> Runner:
        architecture, capacity, library = self._architecture, self._capacity, self._library
        if self._fused:
            self._fused.finish(model)
            self._fused.adapters = self._fused_adapters
        if self._packer and (architecture.vision or not self._fused):
            self._packer.finish(model)
        if not library:
            plain = TorchCache(self._layout, capacity.blocks, self.dtype, _CPU)
            return GenericRunner(self._forward(model, plain, self.dtype), capacity)

        weights = f"int{self.quantiser.bits}" if self.quantiser.bits else self.dtype
        log.info("CPU kernels: %s, %s, threads: %d", library.name, weights, self._threads)
        library.call("set_threads", self._threads)
        if 2 * architecture.packable_weights > architecture.weights:
            torch.set_num_threads(1)  # idle OpenMP threads spin on the cores that the kernels need
        else:
            log.warning("Most weights lie outside transformers' linear layers and experts, so PyTorch runs them slowly")
        if self._fused:
            return self._fused
        forward = self._forward(model, self._cache, torch.float32)
        return GenericRunner(forward, capacity, partial(operations.sample, library))

    def _forward(self, model: Any, cache: PagedCache, activations: torch.dtype) -> FlatForward:
        hooks = AdapterHooks(model, self._architecture, _CPU, activations) if self._takes_adapters else None
        return FlatForward(model, self._architecture, cache, _CPU, hooks, sizing.state_rows(self._capacity))

    def _plan_capacity(self, settings: Settings) -> Capacity:
        architecture, layout = self._architecture, self._layout
        unpacked = architecture.weights - architecture.packable_weights
        unpacked_bytes = unpacked * (4 if self._library else self.dtype.itemsize)
        weight_bytes = self.quantiser.packed_bytes(self.dtype) + unpacked_bytes
        memory = int(usable_memory() * settings.memory_share) // architecture.ranks.on_machine
        sizing.check_weights_fit(settings, architecture, self.dtype, weight_bytes, _PROCESS_BYTES, memory)
        spare = min(memory // 4, memory - weight_bytes - _PROCESS_BYTES)
        states = sizing.plan_states(settings, architecture, spare, usual_sequences=64, per_sequence=sizing.USUAL_STATES)
        # Larger steps are hardly more efficient, and a step's length is the gap between a stream's tokens.
        usual_tokens = min(_STEP_TOKENS_PER_THREAD[self.quantiser.bits] * max(2, self._threads), 2048)
        batch_tokens = (settings.max_num_batched_tokens or usual_tokens) + architecture.bidirectional_tokens
        if settings.kv_cache_tokens:
            blocks = sizing.blocks_for_tokens(settings.kv_cache_tokens, layout)
        else:
            longest = blocks_needed(settings.max_model_len or architecture.context, layout.windows, batch_tokens)
            wanted = max(
                sizing.blocks_for_tokens(_CACHE_TOKENS, layout),
                longest + sizing.blocks_for_tokens(_SPARE_TOKENS, layout),
            )
            blocks = min(wanted, max(spare // 2, spare - states.bytes) // layout.block_bytes(self.dtype))
        blocks, batch_tokens = map(architecture.ranks.least, (blocks, batch_tokens))
        return Capacity(
            vocabulary=architecture.vocabulary,
            context=sizing.fit_context(settings, architecture, layout, blocks, batch_tokens),
            blocks=blocks,
            batch_tokens=batch_tokens,
            sequences=states.sequences,
            free_rows=_FREE_ROWS[self.quantiser.bits] * max(8, self._threads) // 8,
            attention_tokens=architecture.attention_tokens,
            step_timeout_seconds=max(20, round(2 * architecture.active_weights * batch_tokens / _SLOWEST_FLOPS)),
            windows=layout.windows,
            recurrent=bool(architecture.recurrent_modules),
            snapshots=states.snapshots,
            rope_scaling=architecture.rope_scaling,
            bidirectional_tokens=architecture.bidirectional_tokens,
        )
