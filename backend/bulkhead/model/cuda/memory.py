"""How much of a GPU's memory is left for the KV cache."""

from typing import Any, NamedTuple

import torch
import transformers

from bulkhead.errors import ConfigError
from bulkhead.model.checkpoint import ModelDimensions

_FIXED_BYTES = 768 << 20  # graphs, cuBLAS workspaces, compiled kernels and the allocator's rounding
_BYTES_PER_LOGIT = 24  # the logit, the sampler's copy, and what logprobs take
_MAX_BLOCKS = 1 << 20  # a tiny model could afford more than the scheduler's lists should hold


class Footprint(NamedTuple):
    """What a model has yet to allocate."""

    fixed_bytes: int
    block_bytes: int


def footprint(config: Any, dtype: torch.dtype, batch_tokens: int, sequences: int, loaded: bool) -> Footprint:
    """The memory of a step is an estimate: one that needs more is retried smaller."""
    shape, text = ModelDimensions.of(config), config.get_text_config()
    inner = getattr(text, "intermediate_size", 4 * text.hidden_size) * getattr(text, "num_experts_per_tok", 1)
    activations = batch_tokens * (8 * text.hidden_size + 4 * inner) * dtype.itemsize
    logits = sequences * shape.vocabulary * _BYTES_PER_LOGIT
    weights = 0 if loaded else _parameters(config) * dtype.itemsize
    return Footprint(_FIXED_BYTES + activations + logits + weights, shape.block_bytes(dtype))


def affordable_blocks(spare_bytes: int, models: list[Footprint]) -> int:
    """Each of the models gets this many."""
    fixed_bytes, block_bytes = map(sum, zip(*models, strict=True))
    if spare_bytes < fixed_bytes + block_bytes:
        raise ConfigError(
            f"the GPU has no room for a KV cache: the weights leave {max(0, spare_bytes) >> 20} MiB, and "
            f"{fixed_bytes >> 20} MiB are needed besides; raise gpu_memory_utilization or lower max_num_seqs"
        )
    return min(_MAX_BLOCKS, (spare_bytes - fixed_bytes) // block_bytes)


def _parameters(config: Any) -> int:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()
