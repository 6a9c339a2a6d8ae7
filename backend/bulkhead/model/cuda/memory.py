"""How much of a GPU's memory is left for the KV cache."""

from typing import NamedTuple

import torch

from bulkhead.errors import ConfigError
from bulkhead.model.architecture import Architecture
from bulkhead.model.cuda.step import BUCKETS
from bulkhead.model.layout import CacheLayout

FIXED_BYTES = 768 << 20  # graphs, cuBLAS workspaces, compiled kernels and the allocator's rounding
_BYTES_PER_LOGIT = 24  # the logit, the sampler's copy, and what logprobs take
_COPIES_IN_GRAPHS = 3  # of a graph's logits: the head's, those that a family scales or caps, and the kept ones
_MAX_BLOCKS = 1 << 20  # a tiny model could afford more than the scheduler's lists should hold


class Footprint(NamedTuple):
    """What a model has yet to allocate."""

    fixed_bytes: int
    block_bytes: int

    def plus(self, fixed_bytes: int) -> "Footprint":
        return Footprint(self.fixed_bytes + fixed_bytes, self.block_bytes)


def footprint(
    architecture: Architecture, layout: CacheLayout, dtype: torch.dtype, batch_tokens: int, sequences: int
) -> Footprint:
    """Without the weights. The memory of a step is an estimate: one that needs more is retried smaller."""
    text = architecture.config.get_text_config(decoder=True)
    layer_outputs = architecture.active_weights // len(architecture.layers) // text.hidden_size
    activations = batch_tokens * (4 * text.hidden_size + 2 * layer_outputs) * dtype.itemsize
    logits = sequences * architecture.vocabulary * _BYTES_PER_LOGIT
    logits += min(batch_tokens, BUCKETS[-1]) * architecture.vocabulary * dtype.itemsize * _COPIES_IN_GRAPHS
    return Footprint(FIXED_BYTES + activations + logits, layout.block_bytes(dtype))


def affordable_blocks(spare_bytes: int, models: list[Footprint]) -> int:
    """Each of the models gets this many."""
    fixed_bytes, block_bytes = map(sum, zip(*models, strict=True))
    if spare_bytes < fixed_bytes + block_bytes:
        raise ConfigError(
            f"the GPU has no room for a KV cache: the weights leave {max(0, spare_bytes) >> 20} MiB, and "
            f"{fixed_bytes >> 20} MiB are needed besides; raise gpu_memory_utilization or lower max_num_seqs"
        )
    return min(_MAX_BLOCKS, (spare_bytes - fixed_bytes) // block_bytes)
