"""Convolutions and recurrences, which must see each sequence alone and go on from its own state."""

import copy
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
from bulkhead.model.batch import Batch, RecurrentState


class _Segment(NamedTuple):
    """The tokens of a span between two of its states."""

    first_row: int
    source: RecurrentState | None
    target: RecurrentState | None


class _Call(NamedTuple):
    """Segments of one length, which run as one batch."""

    rows: torch.Tensor  # [segments, length]
    segments: list[_Segment]


class _ModuleCache(Cache):
    def __init__(self, state: Any, layers: int, stepwise: bool) -> None:
        super().__init__(layers=[state] * layers)
        self._stepwise = stepwise

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        """A module computes the states that it is asked to keep token by token."""
        return sys.maxsize if self._stepwise else 0


class RecurrentLayers:
    def __init__(self, model: Any, architecture: Architecture, device: torch.device) -> None:
        self._config = model.config.get_text_config(decoder=True)
        self._stepwise = architecture.stepwise
        self._device = device
        self.modules = [model.get_submodule(name) for name in architecture.recurrent_modules]
        for name, module in zip(architecture.recurrent_modules, self.modules, strict=True):
            module.forward = partial(self._run, name, module.forward, inspect.signature(module.forward))

    def begin(self, batch: Batch) -> None:
        if not self.modules:
            return
        alike: dict[tuple[int, int, bool], list[_Segment]] = defaultdict(list)
        for index, place in enumerate(batch.places()):
            states, start = batch.context(index).states, int(batch.positions[place.start])
            end = start + place.stop - place.start
            cuts = sorted({start, end, *(position for position in states if start < position < end)})
            for order, (first, last) in enumerate(pairwise(cuts)):
                segment = _Segment(place.start + first - start, states[first] if first else None, states.get(last))
                alike[order, last - first, first == 0].append(segment)
        self._calls: list[_Call] = []
        for (_, length, _), segments in sorted(alike.items()):
            rows = np.add.outer([segment.first_row for segment in segments], np.arange(length))
            self._calls.append(_Call(torch.from_numpy(rows).to(self._device), segments))
        self._order = torch.cat([call.rows.flatten() for call in self._calls]).argsort()

    def _run(
        self, name: str, forward: Callable[..., Any], signature: inspect.Signature, *args: Any, **kwargs: Any
    ) -> Any:
        """Every tensor that the module takes or returns is [1, tokens, ...]: the trace has checked that."""
        outputs = []
        for rows, segments in self._calls:
            if segments[0].source is None:
                state = LinearAttentionLayer(getattr(self._config, "number_of_conv_states", 1))
            else:
                state = _joined([segment.source[name] for segment in segments if segment.source])
            part_args, part_kwargs = tree_map_only(torch.Tensor, itemgetter((0, rows)), (args, kwargs))
            part = signature.bind(*part_args, **part_kwargs)
            part.arguments["cache"] = _ModuleCache(state, self._config.num_hidden_layers, self._stepwise)
            outputs.append(forward(*part.args, **part.kwargs))
            for index, segment in enumerate(segments):
                if segment.target is not None:
                    segment.target[name] = state if len(segments) == 1 else _one_of(state, index)
        return tree_map(self._in_order, *outputs)

    def _in_order(self, *parts: torch.Tensor | None) -> torch.Tensor | None:
        tensors = [part.flatten(0, 1) for part in parts if part is not None]
        return torch.cat(tensors)[self._order][None] if tensors else None


def _joined(states: list[Any]) -> Any:
    """A copy, since the module changes it in place and the step may have to run again."""
    return _remade(states[0], lambda kind, key: torch.cat([getattr(state, kind)[key] for state in states]))


def _one_of(state: Any, index: int) -> Any:
    return _remade(state, lambda kind, key: getattr(state, kind)[key][index : index + 1].clone())


def _remade(state: Any, tensor: Callable[[str, int], torch.Tensor]) -> Any:
    made = copy.copy(state)
    for kind in ("conv_states", "recurrent_states"):
        olds = getattr(state, kind)
        setattr(made, kind, {key: None if old is None else tensor(kind, key) for key, old in olds.items()})
    return made
