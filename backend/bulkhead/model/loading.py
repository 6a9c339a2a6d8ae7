"""From settings to a runner on the right device."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol

import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.architecture import Architecture
from bulkhead.model.cpu import runners as cpu
from bulkhead.model.drafting import find_draft_source, guess_cost, guessed_tokens
from bulkhead.model.inspection.support import load_architecture
from bulkhead.model.parallel.planning import share_of
from bulkhead.model.parallel.ranks import Ranks
from bulkhead.model.parallel.sharding import Sharder, drop_unused_ends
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
    architecture = architecture or load_whole(settings)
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
            if architecture.ranks.world_size > 1:
                drop_unused_ends(model, architecture.ranks)
            return builder.finish(model)
    except UnknownScheme as error:
        raise ConfigError(f"cannot serve {name!r}: {error}") from error


def load_whole(settings: Settings) -> Architecture:
    """With the taps that its draft head needs."""
    whole = load_architecture(settings.model, settings.revision)
    source = find_draft_source(settings, whole)
    return replace(whole, taps=source.taps, draft=source.architecture) if source else whole


def load_share(settings: Settings, ranks: Ranks) -> Architecture:
    return share_of(settings.model, load_whole(settings), ranks)


def place_rank(settings: Settings, number: int, device_id: int) -> Ranks:
    size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    device = choose_device(settings, device_id)
    return Ranks(number % size, size, device, stages - 1 - number // size, stages, settings.nnodes)


def ranks_of(settings: Settings, device_id: int) -> list[Ranks]:
    """Those on this machine. An instance takes its own GPU and those that follow it."""
    count = settings.world_size // settings.nnodes
    if choose_device(settings, device_id).type == "cuda":
        if device_id % count:
            raise ConfigError(
                f"with {count} ranks on this machine, the instance on GPU {device_id} would share another's GPUs: "
                "give llm/config.pbtxt `instance_group [{ kind: KIND_MODEL }]`, "
                f"or list only multiples of {count} in its `gpus`"
            )
        if device_id + count > torch.cuda.device_count():
            raise ConfigError(
                f"an instance with {count} ranks on this machine needs GPUs {device_id} to {device_id + count - 1}, "
                f"but PyTorch sees only {torch.cuda.device_count()}"
            )
    return [place_rank(settings, number, device_id + number) for number in range(count)]


def are_free(settings: Settings, ranks: list[Ranks]) -> bool:
    """Whether the devices of these ranks can take the model while the instance that it replaces still runs."""
    if settings.nnodes > 1:  # the other machines' ranks follow one instance at a time
        return False
    share = settings.gpu_memory_utilization * settings.memory_share
    memory = (torch.cuda.mem_get_info(each.device) for each in ranks if each.device.type == "cuda")
    return all(free >= share * total for free, total in memory)


def load_draft_runner(settings: Settings, whole: Architecture, target: Capacity, device_id: int = 0) -> Runner | None:
    """It keeps its keys and values under the target's block tables, so it gets as many blocks."""
    if not (draft := whole.draft):
        return None
    own: dict[str, Any] = {
        "model": settings.draft_model or settings.model,
        "lora_modules": {},
        "max_model_len": target.context,
        "kv_cache_tokens": target.blocks * BLOCK_SIZE,
        "max_num_batched_tokens": target.batch_tokens + target.sequences,  # it also runs each newest token
    }
    if settings.draft_method != "mtp":
        own |= {"revision": None}
    if settings.quantization not in ("int8", "int4"):  # any other only describes the model's checkpoint
        own |= {"quantization": None}
    settings = settings.model_copy(update=own)
    runner = load_runner(settings, device_id, draft)
    tokens = guessed_tokens(settings.model, draft.vocabulary, target.vocabulary)
    runner.capacity = replace(
        runner.capacity,
        vocabulary=target.vocabulary,
        is_head=draft.is_head,
        token_ids=tokens,
        guess_cost=guess_cost(draft, whole),
    )
    return runner


def check_models(settings: Settings) -> None:
    """Refuse what the configs alone show that we cannot serve."""
    leader = ranks_of(settings, 0)[0]
    make_builder(settings, load_share(settings, leader), leader.device)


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
