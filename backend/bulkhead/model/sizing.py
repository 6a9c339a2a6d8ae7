"""How the settings, the model and the memory decide the context length and the cache's size."""

import bisect
import logging
from functools import partial
from typing import NamedTuple

import torch

from bulkhead.config.settings import Settings
from bulkhead.errors import ConfigError
from bulkhead.model.architecture import Architecture
from bulkhead.model.layout import CacheLayout
from bulkhead.model.runner import Capacity, blocks_needed
from bulkhead.protocol.prompt import BLOCK_SIZE

log = logging.getLogger(__name__)

_SMALLER_FORMS = {"set dtype to bfloat16": 2.1, "set quantization to int8": 1.15, "set quantization to int4": 0.7}
"""With a little more than the bytes that each takes for a weight."""
USUAL_STATES = 3
"""For each sequence: before a step, after it, and after its draft."""
MOST_STATES = 5
"""With those of a second step in flight, or with two that are on their way to the prefix cache."""


class StatePlan(NamedTuple):
    sequences: int
    snapshots: int
    bytes: int


def check_weights_fit(
    settings: Settings,
    architecture: Architecture,
    dtype: torch.dtype,
    weight_bytes: int,
    other_bytes: int,
    memory_bytes: int,
) -> None:
    if weight_bytes + other_bytes > memory_bytes:
        is_quantised = settings.quantization or architecture.quantisation
        form = "quantised" if is_quantised else f"in {str(dtype).removeprefix('torch.')}"
        smaller = {} if architecture.quantisation else _SMALLER_FORMS
        fitting = (how for how, each in smaller.items() if each * architecture.weights + other_bytes <= memory_bytes)
        advice = next(fitting, "use a smaller model, or a device with more memory")
        if torch.cuda.is_available():
            advice += ", or share it among more GPUs with tensor_parallel_size or pipeline_parallel_size"
        per_rank = " for each rank" if architecture.ranks.world_size > 1 else ""
        raise ConfigError(
            f"{settings.model!r} does not fit: its {architecture.weights / 1e9:,.1f} billion weights{per_rank} take "
            f"{_gib(weight_bytes)} {form} "
            f"and serving takes at least {_gib(other_bytes)} more, but there are only {_gib(memory_bytes)}; {advice}"
        )


def cache_layout(settings: Settings, architecture: Architecture, keeps_latents: bool) -> CacheLayout:
    if (settings.max_model_len or 0) > architecture.context:
        raise ConfigError(
            f"max_model_len is {settings.max_model_len}, "
            f"but {settings.model!r} has only {architecture.context} positions; "
            "lower it, or leave it out"
        )
    layout = CacheLayout.of(architecture.attention, settings.max_model_len or architecture.context, keeps_latents)
    if any(layout.windows) and (settings.has_draft_runner or architecture.stage):
        sharer = "the pipeline's stages share" if architecture.stage else "what drafts for the model shares"
        log.info("Sliding-window layers keep all their blocks, since %s the block tables", sharer)
        return CacheLayout.of(architecture.attention, 0, keeps_latents)
    return layout


def blocks_for_tokens(tokens: int, layout: CacheLayout) -> int:
    """To hold that many tokens in every layer."""
    return -(-tokens // BLOCK_SIZE) * len(layout.windows)


def state_rows(capacity: Capacity) -> int:
    return MOST_STATES * capacity.sequences + capacity.snapshots


def plan_states(
    settings: Settings, architecture: Architecture, spare_bytes: int, usual_sequences: int, per_sequence: int
) -> StatePlan:
    """Recurrent states get up to half of the spare memory, and some of those are for the prefix cache."""
    if not architecture.recurrent_modules:
        return StatePlan(settings.max_num_seqs or usual_sequences, 0, 0)
    each = 4 * architecture.state_elements
    affordable = max(1, spare_bytes // 2 // each)
    sequences = settings.max_num_seqs or max(1, min(usual_sequences, affordable // (per_sequence + 1)))
    snapshots = max(2, min(4 * usual_sequences, affordable - per_sequence * sequences))
    log.info(
        "Recurrent states take %.3g MiB each: for %d sequences, and %d cached prefixes",
        each / 2**20,
        sequences,
        snapshots,
    )
    return StatePlan(sequences, snapshots, each * (per_sequence * sequences + snapshots))


def fit_context(
    settings: Settings, architecture: Architecture, layout: CacheLayout, blocks: int, batch_tokens: int
) -> int:
    """One sequence of the full length must fit the cache, or it could never finish."""
    wanted = settings.max_model_len or architecture.context
    needed = partial(blocks_needed, windows=layout.windows, batch_tokens=batch_tokens)
    room = bisect.bisect_right(range(1, wanted + 1), blocks, key=needed)
    if room < (settings.max_model_len or 1):
        raise ConfigError(f"the KV cache holds only {room} tokens: raise kv_cache_tokens or lower max_model_len")
    if room < wanted:
        log.warning("The context is cut from %d to the %d tokens that the KV cache holds", wanted, room)
    return room


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
