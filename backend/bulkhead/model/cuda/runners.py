"""Chooses and sizes the runner for a model on a GPU."""

import logging
import math
from functools import partial
from typing import Any

import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model import llama
from bulkhead.model.attention import TorchCache
from bulkhead.model.checkpoint import ModelDimensions, load_config
from bulkhead.model.cuda import memory, sampler
from bulkhead.model.cuda.cache import KernelCache
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.fused import FusedRunner
from bulkhead.model.cuda.graphs import Recorder
from bulkhead.model.cuda.guard import GuardedRunner
from bulkhead.model.generic import GenericRunner
from bulkhead.model.runner import Capacity, Runner
from bulkhead.model.sizing import fit_context
from bulkhead.protocol.prompt import BLOCK_SIZE

log = logging.getLogger(__name__)


def choose_dtype(settings: Settings, config: Any, where: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    overflows_float16 = config.model_type.startswith(("gemma", "gpt_oss"))
    if _predates_ampere(where):  # and so has no bfloat16
        return torch.float32 if overflows_float16 else torch.float16
    return torch.float16 if config.dtype == torch.float16 and not overflows_float16 else torch.bfloat16


def build(model: Any, settings: Settings, where: torch.device) -> GuardedRunner:
    """`where` may be the CPU under TRITON_INTERPRET=1, if the settings give `kv_cache_tokens`."""
    device = Device(where)
    try:
        with device.in_use():
            model = model.to(where).requires_grad_(False)
            runner = GuardedRunner(device, _runner(device, model, settings, _capacity(device, model, settings)))
        if device.is_gpu:
            runner.warm_up()
    except MemoryError as error:
        advice = "lower kv_cache_tokens, gpu_memory_utilization or max_num_batched_tokens, or use a smaller model"
        raise ConfigError(f"{where} ran out of memory while loading {settings.model!r}: {advice}") from error
    return runner


def _runner(device: Device, model: Any, settings: Settings, capacity: Capacity) -> Runner:
    shape, dtype = ModelDimensions.of(model.config), model.dtype
    log.info("%s: %s, a KV cache of %d tokens", device.where, dtype, capacity.blocks * BLOCK_SIZE)
    if settings.kernels == "torch" or _predates_ampere(device.where):
        if settings.kernels != "torch":
            log.warning("The kernels need compute capability 8.0, so PyTorch runs the model slowly")
        plain = TorchCache(shape.layers, capacity.blocks, shape.kv_heads, shape.head_size, dtype, device.where)
        return GenericRunner(model, plain, capacity)

    cache = KernelCache(device, shape, capacity, dtype)
    if not llama.is_llama_shaped(model.config):
        return GenericRunner(model, cache, capacity, partial(sampler.sample, device))
    runner = FusedRunner(device, model, cache, capacity)
    if device.is_gpu and not settings.enforce_eager:
        runner.capture(Recorder(device.where))
    return runner


def _capacity(device: Device, model: Any, settings: Settings) -> Capacity:
    shape = ModelDimensions.of(model.config)
    batch_tokens, sequences = settings.max_num_batched_tokens or 2048, settings.max_num_seqs or 256
    if settings.kv_cache_tokens:
        blocks = math.ceil(settings.kv_cache_tokens / BLOCK_SIZE)
    else:
        models = [memory.footprint(model.config, model.dtype, batch_tokens, sequences, loaded=True)]
        if settings.draft_model:
            draft = load_config(settings.draft_model)
            dtype = choose_dtype(settings, draft, device.where)
            models.append(memory.footprint(draft, dtype, batch_tokens + sequences, sequences, loaded=False))
        blocks = memory.affordable_blocks(device.spare_bytes(settings.gpu_memory_utilization), models)
    return Capacity(
        vocabulary=shape.vocabulary,
        context=fit_context(settings, shape, blocks),
        blocks=blocks,
        batch_tokens=batch_tokens,
        sequences=sequences,
        # The matrix products alone would allow over 100, but each row also costs the host a mask and some Python.
        free_rows=48,
        attention_tokens=shape.attention_tokens,
        step_timeout_seconds=120,  # a step may have to compile a kernel
        asynchronous=True,
    )


def _predates_ampere(where: torch.device) -> bool:
    return where.type == "cuda" and torch.cuda.get_device_capability(where) < (8, 0)
