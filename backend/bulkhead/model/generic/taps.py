"""Keeps the hidden states that pass between chosen layers of a transformers model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from bulkhead.model.architecture import FINAL_HIDDEN
from bulkhead.model.inspection.trace import UnsupportedError


def decoder_layers(model: Any) -> torch.nn.ModuleList:
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    lists = (each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))
    if (layers := next((each for each in lists if len(each) == count), None)) is None:
        raise UnsupportedError(f"it has no single list of its {count} layers")
    return layers


def hidden_input(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """Among the arguments of a decoder layer."""
    return args[0] if args else kwargs["hidden_states"]


class Taps:
    def __init__(self, model: Any, taps: Sequence[int]) -> None:
        """`taps` are as in `Architecture`."""
        self._taps = taps
        self._kept: dict[int, torch.Tensor] = {}
        self.hooks = [self._attach(model, tap) for tap in taps]

    def take(self) -> list[torch.Tensor]:
        """Of the pass that has just run. Each is [tokens, hidden size]."""
        return [self._kept.pop(tap) for tap in self._taps]

    def _attach(self, model: Any, tap: int) -> Any:
        if tap == 0:
            return decoder_layers(model)[0].register_forward_pre_hook(self._keep_first, with_kwargs=True)
        source = model.get_decoder() if tap == FINAL_HIDDEN else decoder_layers(model)[tap - 1]
        return source.register_forward_hook(partial(self._keep_output, tap))

    def _keep_first(self, module: Any, args: Any, kwargs: Any) -> None:
        self._keep_output(0, module, args, hidden_input(args, kwargs))

    def _keep_output(self, tap: int, _: Any, __: Any, output: Any) -> None:
        hidden = output if isinstance(output, torch.Tensor) else output[0]
        self._kept[tap] = hidden[0].clone()  # a later layer may change it in place
