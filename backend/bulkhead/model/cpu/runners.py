"""Chooses and sizes the runner for a model on the CPU."""

import logging
import math
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from bulkhead.config.settings import Settings
from bulkhead.model.attention import TorchCache
from bulkhead.model.checkpoint import ModelDimensions
from bulkhead.model.cpu import operations
from bulkhead.model.cpu.fused import FusedRunner, can_fuse
from bulkhead.model.cpu.library import Library, libraries
from bulkhead.model.generic import GenericRunner
from bulkhead.model.linear import Linear
from bulkhead.model.runner import Capacity, Runner
from bulkhead.model.sizing import fit_context
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.system import usable_cores, usable_memory

log = logging.getLogger(__name__)

_CACHE_TOKENS = 16384
_SPARE_TOKENS = 4096
"""So that a sequence of the full length leaves room for others."""
_SLOWEST_FLOPS = 5e9
"""Far below what one core does, even through PyTorch's operators."""


def best_dtype(settings: Settings, config: Any) -> torch.dtype:
    """bf16 where the processor has it. Elsewhere only the native kernels make it fast, by reading half the bytes."""
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16") or torch.cpu.get_capabilities().get("bf16")
    stored_narrow = config.dtype in (torch.bfloat16, torch.float16) or config.model_type == "gpt_oss"
    native = settings.kernels == "auto" and libraries()
    return torch.bfloat16 if has_bf16 or (stored_narrow and native) else torch.float32


def build(model: Any, settings: Settings, library: Library | None = None) -> Runner:
    """`library` picks a build of the kernels other than the fastest."""
    shape, dtype = ModelDimensions.of(model.config), model.dtype
    capacity = _capacity(settings, shape, dtype)
    threads = settings.num_threads or usable_cores()
    torch.set_num_threads(threads)
    library = library or next(iter(libraries()), None)
    if settings.kernels == "torch" or not library or dtype == torch.float16 or shape.head_size % operations.CHUNK:
        if not library:
            log.warning("The CPU kernels are missing, so PyTorch runs the model slowly: reinstall with a C++ compiler")
        plain = TorchCache(shape.layers, capacity.blocks, shape.kv_heads, shape.head_size, dtype, model.device)
        return GenericRunner(model, plain, capacity)

    log.info("CPU kernels: %s, %s, %d threads", library.name, dtype, threads)
    library.call("set_threads", threads)
    cache = operations.NativeCache(library, shape, capacity.blocks, dtype)
    runner: Runner
    if can_fuse(model.config):
        runner = FusedRunner(library, model, cache, capacity)
    else:
        _pack_projections(library, model)
        runner = GenericRunner(model, cache, capacity, partial(operations.sample, library))
    if model.config.model_type != "gpt_oss":  # whose experts are the only heavy work that is left to PyTorch
        torch.set_num_threads(1)  # idle OpenMP threads spin on the cores that the kernels need
    return runner


def _capacity(settings: Settings, shape: ModelDimensions, dtype: torch.dtype) -> Capacity:
    wanted = max(_CACHE_TOKENS, (settings.max_model_len or shape.context) + _SPARE_TOKENS)
    affordable = usable_memory() // 4 // shape.block_bytes(dtype) * BLOCK_SIZE
    blocks = math.ceil((settings.kv_cache_tokens or min(wanted, affordable)) / BLOCK_SIZE)
    # Larger steps are no more efficient, and a step's length is the gap between a stream's tokens.
    batch_tokens = settings.max_num_batched_tokens or 160
    return Capacity(
        vocabulary=shape.vocabulary,
        context=fit_context(settings, shape, blocks),
        blocks=blocks,
        batch_tokens=batch_tokens,
        sequences=settings.max_num_seqs or 64,
        free_rows=12,
        attention_tokens=shape.attention_tokens,
        step_timeout_seconds=max(20, round(2 * shape.layers * shape.layer_weights * batch_tokens / _SLOWEST_FLOPS)),
    )


def _pack_projections(library: Library, model: Any) -> None:
    arena = operations.Arena()
    for parent in [module for module in model.modules() if not isinstance(module, torch.nn.Linear | Conv1D)]:
        for name, child in list(parent.named_children()):
            if isinstance(child, torch.nn.Linear | Conv1D):
                weight = child.weight.T if isinstance(child, Conv1D) else child.weight
                setattr(parent, name, operations.PackedLinear(library, arena, Linear(weight, child.bias)))
