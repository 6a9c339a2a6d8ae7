"""Cuts a model into the stages of a pipeline. A stage is the whole model, with the other stages' layers emptied."""

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from bulkhead.model.architecture import Architecture
from bulkhead.model.generic.taps import Taps, decoder_layers, hidden_input
from bulkhead.model.inspection.skeleton import Skeleton
from bulkhead.model.inspection.support import trace_architecture
from bulkhead.model.inspection.trace import UnsupportedError
from bulkhead.model.parallel.ranks import Ranks
from bulkhead.model.parallel.verification import TRIAL_TOKENS, differs
from bulkhead.model.variants import variant_of


def split_layers(whole: Architecture, stages: int) -> list[range]:
    """Each stage gets about the same work, and the last one has the head as well."""
    count = len(whole.layers)
    if stages > count:
        raise UnsupportedError(f"it has only {count} layers")
    head = whole.vocabulary * whole.hidden_size / max(1, whole.active_weights / count)
    before_last = min(count - 1, round((count + head) * (stages - 1) / stages))
    ends = [before_last * stage // (stages - 1) for stage in range(stages)]
    return [range(start, end) for start, end in pairwise([*ends, count])]


def stage_of(whole: Architecture, ranks: Ranks) -> Architecture:
    """Its taps are those of `whole` that it computes, and then its own output if a stage follows."""
    split = split_layers(whole, ranks.stages)
    _verify(whole, split)
    layers = split[ranks.stage]
    traced = trace_architecture(
        variant_of(whole.model_class, _Stage, own_layers=layers), whole.config, whole.quantisation
    )
    taps = [tap for tap in whole.taps if tap >= layers.start and (tap < layers.stop or ranks.in_last_stage)]
    return replace(
        traced,
        has_other_parts=whole.has_other_parts,
        draft=whole.draft,
        stage=layers,
        taps=tuple(taps if ranks.in_last_stage else [*taps, layers.stop]),
        earlier_taps=sum(tap < layers.start for tap in whole.taps),
    )


class _Stage(torch.nn.Module):
    own_layers: range
    _keys_to_ignore_on_load_unexpected: set[str]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._features: torch.Tensor | None = None
        for layer in _bypass_others(self, self.own_layers, lambda: self._features):
            layer.is_absent = layer._is_hf_initialized = True
            for members in (layer._modules, layer._parameters, layer._buffers):
                members.clear()
        absent = (name for name, module in self.named_modules() if hasattr(module, "is_absent"))
        self._keys_to_ignore_on_load_unexpected |= {rf"(^|\.){re.escape(name.partition('.')[2])}\." for name in absent}

    def forward(self, features: torch.Tensor | None = None, **inputs: Any) -> Any:
        self._features = features
        return super().forward(**inputs)


def _bypass_others(model: Any, own: range, features: Callable[[], torch.Tensor | None]) -> list[Any]:
    """Returns the other layers, which now hand on their input. The last before `own` hands on `features` instead."""

    def hand_on(index: int, *args: Any, **kwargs: Any) -> torch.Tensor:
        hidden, given = hidden_input(args, kwargs), features()
        return given.to(hidden.dtype) if index == own.start - 1 and given is not None else hidden

    others = {index: layer for index, layer in enumerate(decoder_layers(model)) if index not in own}
    for index, layer in others.items():
        layer.forward = partial(hand_on, index)
    return list(others.values())


def _verify(whole: Architecture, split: list[range]) -> None:
    """A later stage gets only the hidden states. Some models' layers also read the tokens, or other layers' keys."""
    skeleton = Skeleton(whole.model_class, copy.deepcopy(whole.config))
    model, tokens = skeleton.model, torch.tensor([TRIAL_TOKENS])
    with torch.inference_mode(), skeleton:
        expected, hidden = model(input_ids=tokens, use_cache=False).logits, None
        taps = Taps(model, [layers.stop for layers in split])

        def handed_on() -> torch.Tensor | None:
            return hidden

        for stage, layers in enumerate(split):
            others = _bypass_others(model, layers, handed_on)
            logits = model(input_ids=torch.zeros_like(tokens) if stage else tokens, use_cache=False).logits
            hidden = taps.take()[stage][None]
            if hidden.shape != (*tokens.shape, whole.hidden_size):
                raise UnsupportedError("its layers hand on more than one hidden state for each token")
            for layer in others:
                del layer.forward
    if differs(logits, expected):
        raise UnsupportedError("its later layers need more than the hidden states of the layer before")
