"""From settings to a runner on the right device."""

from typing import Any

import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.checkpoint import load_config, load_model
from bulkhead.model.cpu import runners as cpu
from bulkhead.model.runner import Capacity, Runner
from bulkhead.protocol.prompt import BLOCK_SIZE


def load_runner(settings: Settings, device_id: int = 0) -> Runner:
    """`device_id` says which GPU to take, if one is taken."""
    config = load_config(settings.model, settings.revision)
    device = choose_device(settings, device_id)
    model = load_model(settings.model, settings.revision, config, _dtype(settings, config, device))
    return build_runner(model, settings, device)


def load_draft_runner(name: str, settings: Settings, target: Capacity, device_id: int = 0) -> Runner:
    """A draft model keeps its keys and values under the target's block tables, so it gets as many blocks."""
    sizes = {"kv_cache_tokens": target.blocks * BLOCK_SIZE, "max_model_len": target.context}
    sizes["max_num_batched_tokens"] = target.batch_tokens + target.sequences  # it also runs each newest token
    runner = load_runner(settings.model_copy(update={"model": name, "revision": None, **sizes}), device_id)
    if (size := runner.capacity.vocabulary) != target.vocabulary:
        raise ConfigError(f"the draft model {name!r} has {size} tokens, but the model has {target.vocabulary}")
    return runner


def build_runner(model: Any, settings: Settings, device: torch.device) -> Runner:
    """Takes `model` apart where a fused runner replaces its layers."""
    if device.type == "cpu":
        return cpu.build(model, settings)
    from bulkhead.model.cuda import runners as cuda  # brings triton, which a CPU build of PyTorch lacks

    return cuda.build(model, settings, device)


def choose_device(settings: Settings, device_id: int) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("a GPU was asked for, but PyTorch sees none: install its CUDA build, or set device to 'cpu'")
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    if on_gpu and device_id >= torch.cuda.device_count():
        raise ConfigError(f"the instance is on GPU {device_id}, but PyTorch sees only {torch.cuda.device_count()}")
    return torch.device("cuda", device_id) if on_gpu else torch.device("cpu")


def _dtype(settings: Settings, config: Any, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        from bulkhead.model.cuda import runners as cuda

        return cuda.choose_dtype(settings, config, device)
    return cpu.best_dtype(settings, config) if settings.dtype == "auto" else getattr(torch, settings.dtype)
