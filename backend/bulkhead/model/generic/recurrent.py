"""Convolutions and recurrences, which must see each sequence alone and go on from its own state."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only
from transformers.cache_utils import Cache, LinearAttentionLayer

from bulkhead.model.architecture import Architecture
from bulkhead.model.batch import Batch
from bulkhead.model.generic.inputs import InputTensors
from bulkhead.model.generic.states import SCRATCH_ROW, StatePool


class _Segment(NamedTuple):
    """The tokens of a span between two of its states, which are given as rows of the pool."""

    first_token: int
    source: int
    target: int


class _Call(NamedTuple):
    """Segments of one length, which run as one batch."""

    tokens: torch.Tensor  # [segments, length]
    sources: torch.Tensor | None  # [segments]; None at the start of their sequences
    targets: torch.Tensor


class _ModuleCache(Cache):
    def __init__(self, state: Any, layers: int, stepwise: bool) -> None:
        super().__init__(layers=[state] * layers)
        self._stepwise = stepwise

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A module computes the states that it is asked to keep token by token."""
        return sys.maxsize if self._stepwise else 0


class RecurrentLayers:
    def __init__(self, model: Any, architecture: Architecture, inputs: InputTensors, states: int) -> None:
        self._config = model.config.get_text_config(decoder=True)
        self._stepwise = architecture.stepwise
        self._inputs = inputs
        self._pool = StatePool(states)
        self.modules = [model.get_submodule(name) for name in architecture.recurrent_modules]
        for name, module in zip(architecture.recurrent_modules, self.modules, strict=True):
            module.forward = partial(self._run, name, module.forward, inspect.signature(module.forward))

    def can_pad(self, batch: Batch) -> bool:
        """Only a step in which each sequence goes on by one token has a fixed shape."""
        return not self.modules or (len(batch.tokens) == len(batch.starts) - 1 and bool(batch.positions.all()))

    def begin(self, batch: Batch) -> None:
        if not self.modules:
            return
        alike: dict[tuple[int, int, bool], list[_Segment]] = defaultdict(list)
        for index, place in enumerate(batch.places()):
            states, start = batch.context(index).states, int(batch.positions[place.start])
            end, source = start + place.stop - place.start, self._pool.row_of(states[start]) if start else SCRATCH_ROW
            cuts = sorted({start, end, *(position for position in states if start < position < end)})
            for order, (first, last) in enumerate(pairwise(cuts)):
                target = self._pool.assign(states[last]) if last in states else SCRATCH_ROW
                alike[order, last - first, first == 0].append(_Segment(place.start + first - start, source, target))
                source = target
        self._calls: list[_Call] = []
        upload, every_token = self._inputs.indices, []
        for (_, length, is_new), segments in sorted(alike.items()):
            first_tokens, sources, targets = map(np.array, zip(*segments, strict=True))
            every_token.append(tokens := np.add.outer(first_tokens, np.arange(length)))
            read = None if is_new else upload("sources", sources)
            self._calls.append(_Call(upload("segments", tokens), read, upload("targets", targets)))
        self._order = upload("order", np.concatenate(every_token, axis=None).argsort())

    def _run(
        self, name: str, forward: Callable[..., Any], signature: inspect.Signature, *args: Any, **kwargs: Any
    ) -> Any:
        """Every tensor that the module takes or returns is [1, tokens, ...]: the trace has checked that."""
        outputs = []
        for tokens, sources, targets in self._calls:
            if sources is None:
                state = LinearAttentionLayer(getattr(self._config, "number_of_conv_states", 1))
            else:
                state = self._pool.read(name, sources)
            part_args, part_kwargs = tree_map_only(torch.Tensor, itemgetter((0, tokens)), (args, kwargs))
            part = signature.bind(*part_args, **part_kwargs)
            part.arguments["cache"] = _ModuleCache(state, self._config.num_hidden_layers, self._stepwise)
            outputs.append(forward(*part.args, **part.kwargs))
            self._pool.write(name, targets, state)
        return tree_map(self._in_order, *outputs)

    def _in_order(self, *parts: torch.Tensor | None) -> torch.Tensor | None:
        tensors = [part.flatten(0, 1) for part in parts if part is not None]
        return torch.cat(tensors)[self._order][None] if tensors else None
