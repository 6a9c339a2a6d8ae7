"""From a whole model's architecture to that of one rank's share, or to the reason why it cannot be shared."""

import copy
from dataclasses import replace

import torch

from bulkhead.errors import ConfigError, first_line
from bulkhead.model.architecture import Architecture
from bulkhead.model.inspection.skeleton import Skeleton
from bulkhead.model.inspection.trace import Trace, UnsupportedError
from bulkhead.model.parallel.ranks import Ranks
from bulkhead.model.parallel.sharding import Sharder
from bulkhead.model.parallel.stages import stage_of
from bulkhead.model.parallel.verification import Recording
from bulkhead.model.weights import layers_of


class _ShapesOnly(Ranks):
    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.tile(self.size)


def share_of(name: str, whole: Architecture, ranks: Ranks) -> Architecture:
    share = whole
    for key, size, cut in (("pipeline", ranks.stages, stage_of), ("tensor", ranks.size, _share_of)):
        if size == 1:
            continue
        try:
            if whole.vision or whole.recurrent_modules:
                raise UnsupportedError(
                    f"a model with {'a vision tower' if whole.vision else 'recurrent layers'} needs 1"
                )
            share = cut(share, ranks)
        except Exception as error:
            known = isinstance(error, UnsupportedError)
            reason = error if known else f"its code fails on a share of its weights ({first_line(error)})"
            raise ConfigError(f"cannot serve {name!r} with a {key}_parallel_size of {size}: {reason}") from error
    return replace(share, ranks=ranks)


def _share_of(whole: Architecture, ranks: Ranks) -> Architecture:
    for layer in whole.attention:
        if layer.heads % ranks.size or layer.kv_heads % ranks.size:
            sizes = [size for size in range(1, 65) if layer.heads % size == layer.kv_heads % size == 0]
            raise UnsupportedError(
                f"{ranks.size} does not divide both its {layer.heads} attention heads and its {layer.kv_heads} "
                f"key-value heads; use one of {', '.join(map(str, sizes))}"
            )
    skeleton = Skeleton(whole.model_class, copy.deepcopy(whole.config))
    recording = Recording(skeleton, ranks)
    sharder = Sharder(whole.config, _ShapesOnly(ranks.rank, ranks.size))
    for prefix, module in layers_of(skeleton.model):
        sharder.shard_layer(prefix, module)
    if not sharder.split_weights:
        raise UnsupportedError("transformers declares no plan for splitting its layers")
    recording.verify_share()
    with torch.inference_mode(), skeleton:
        attention = Trace(skeleton, whole.context).attention
    others = sharder.split_weights - sharder.split_weights // ranks.size
    return replace(
        whole,
        attention=tuple(attention),
        weights=whole.weights - others,
        packable_weights=max(0, whole.packable_weights - others),
        active_weights=whole.active_weights // ranks.size,
    )
