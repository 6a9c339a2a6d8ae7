"""From settings to a runner on the right device."""

from contextlib import ExitStack
from typing import Any, Protocol

import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.architecture import Architecture
from bulkhead.model.cpu import runners as cpu
from bulkhead.model.inspection.support import load_architecture
from bulkhead.model.parallel.planning import share_of
from bulkhead.model.parallel.ranks import Ranks
from bulkhead.model.parallel.sharding import Sharder
from bulkhead.model.quantisation.formats import UnknownScheme
from bulkhead.model.quantisation.quantiser import Quantiser
from bulkhead.model.runner import Capacity, Runner
from bulkhead.model.weights import load_model
from bulkhead.protocol.prompt import BLOCK_SIZE


class Builder(Protocol):
    """Makes a runner for one device. Its constructor refuses a model whose weights cannot fit."""

    dtype: torch.dtype
    quantiser: Quantiser

    def prepare(self, name: str, layer: Any) -> None:
        """Convert one layer as soon as it is loaded, so that the whole model is never held twice."""

    def finish(self, model: Any) -> Runner: ...


def load_runner(settings: Settings, device_id: int = 0, architecture: Architecture | None = None) -> Runner:
    """`device_id` says which GPU to take, if one is taken."""
    architecture = architecture or load_architecture(settings.model, settings.revision)
    builder = make_builder(settings, architecture, choose_device(settings, device_id))
    name, references = settings.model, builder.quantiser.references
    sharder = Sharder(architecture.config, architecture.ranks, references) if architecture.ranks.size > 1 else None

    def prepare(prefix: str, layer: Any) -> None:
        if sharder:
            sharder.shard_layer(prefix, layer)
        builder.prepare(prefix, layer)

    try:
        with ExitStack() as files:
            model = load_model(name, settings.revision, architecture, builder.dtype, prepare, references, files)
            if sharder:
                sharder.drop_head(model)
            return builder.finish(model)
    except UnknownScheme as error:
        raise ConfigError(f"cannot serve {name!r}: {error}") from error


def load_share(settings: Settings, ranks: Ranks) -> Architecture:
    whole = load_architecture(settings.model, settings.revision)
    return share_of(settings.model, whole, ranks) if ranks.size > 1 else whole


def ranks_of(settings: Settings, device_id: int) -> list[Ranks]:
    """An instance takes its own GPU and those that follow it."""
    size, first = settings.tensor_parallel_size, choose_device(settings, device_id)
    if first.type == "cpu":
        return [Ranks(rank, size) for rank in range(size)]
    if device_id % size:
        raise ConfigError(
            f"with a tensor_parallel_size of {size}, the instance on GPU {device_id} would share another's GPUs: "
            "give llm/config.pbtxt `instance_group [{ kind: KIND_MODEL }]`, "
            f"or list only multiples of {size} in its `gpus`"
        )
    if device_id + size > torch.cuda.device_count():
        raise ConfigError(
            f"a tensor_parallel_size of {size} needs GPUs {device_id} to {device_id + size - 1}, "
            f"but PyTorch sees only {torch.cuda.device_count()}"
        )
    return [Ranks(rank, size, torch.device("cuda", device_id + rank)) for rank in range(size)]


def load_draft_architecture(name: str, vocabulary: int) -> Architecture:
    architecture = load_architecture(name)
    if architecture.vocabulary != vocabulary:
        raise ConfigError(
            f"the draft model {name!r} has {architecture.vocabulary} tokens, but the model has {vocabulary}; "
            "choose one with the same tokenizer"
        )
    if architecture.recurrent_modules:
        raise ConfigError(f"the draft model {name!r} has recurrent layers, which only the model itself may have")
    return architecture


def load_draft_runner(name: str, settings: Settings, target: Capacity, device_id: int = 0) -> Runner:
    """A draft model keeps its keys and values under the target's block tables, so it gets as many blocks."""
    sizes = {"kv_cache_tokens": target.blocks * BLOCK_SIZE, "max_model_len": target.context}
    sizes["max_num_batched_tokens"] = target.batch_tokens + target.sequences  # it also runs each newest token
    own = settings.model_copy(
        update={"model": name, "draft_model": name, "revision": None, "lora_modules": {}, **sizes}
    )
    return load_runner(own, device_id, load_draft_architecture(name, target.vocabulary))


def check_models(settings: Settings) -> None:
    """Refuse what the configs alone show that we cannot serve."""
    first = ranks_of(settings, 0)[0]
    make_builder(settings, architecture := load_share(settings, first), first.device)
    if settings.draft_model:
        load_draft_architecture(settings.draft_model, architecture.vocabulary)


def make_builder(settings: Settings, architecture: Architecture, device: torch.device) -> Builder:
    if device.type == "cpu":
        return cpu.Builder(settings, architecture)
    from bulkhead.model.cuda import runners as cuda  # brings triton, which a CPU build of PyTorch lacks

    return cuda.Builder(settings, architecture, device)


def choose_device(settings: Settings, device_id: int) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("a GPU was asked for, but PyTorch sees none: install its CUDA build, or set device to 'cpu'")
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    if on_gpu and device_id >= torch.cuda.device_count():
        raise ConfigError(f"the instance is on GPU {device_id}, but PyTorch sees only {torch.cuda.device_count()}")
    return torch.device("cuda", device_id) if on_gpu else torch.device("cpu")
