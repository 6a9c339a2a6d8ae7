"""Cuts a model's layers down to one rank's share, by the plan that its config declares.

Experts are dealt out whole, whatever the plan says of them. The embedding stays whole on every rank.
"""

import re
from functools import partial
from typing import Any

import torch

from bulkhead.model.generic.experts import GroupedExperts, is_experts
from bulkhead.model.inspection.trace import UnsupportedError
from bulkhead.model.linear import is_placeholder
from bulkhead.model.parallel.ranks import Ranks
from bulkhead.model.quantisation.operators import OperatorLinear
from bulkhead.model.quantisation.references import References

_BY_OUTPUTS = ("colwise", "colwise_gather_output")
_BY_INPUTS = ("rowwise", "rowwise_split_input")
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise", "embedding_colwise")
_STUB_ROWS = 32


class Sharder:
    def __init__(self, config: Any, ranks: Ranks, references: References | None = None) -> None:
        self.split_weights = 0
        self._plan: dict[str, str] = config.get_text_config(decoder=True).base_model_tp_plan or {}
        self._ranks = ranks
        self._references = references or References()

    def shard_layer(self, prefix: str, layer: Any) -> None:
        for name, module in layer.named_modules(prefix=prefix):
            if is_experts(module):
                self._deal_experts(name, module)
            elif (style := self._style(name)) not in (None, *_WHOLE):
                self._shard_linear(name, module, str(style))
            else:
                for key, parameter in module.named_parameters(name, recurse=False):
                    if (style := self._style(key)) == "colwise":  # such as attention's sinks
                        self._keep(key, parameter, 0)
                    elif style not in (None, *_WHOLE):
                        raise UnsupportedError(f"its plan splits {key} as {style!r}, which is not supported")

    def _style(self, name: str) -> str | None:
        pattern = "." + re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
        return next((style for key, style in self._plan.items() if pattern.endswith(f".{key}")), None)

    def _shard_linear(self, name: str, module: Any, style: str) -> None:
        ranks = self._ranks
        if style not in _BY_OUTPUTS + _BY_INPUTS or not isinstance(module, torch.nn.Linear):
            raise UnsupportedError(f"its plan splits {name} as {style!r}, which is not supported")
        if style in _BY_OUTPUTS:
            for parameter in module.parameters():
                self._keep(name, parameter, 0)
        else:
            self._keep(name, module.weight, 1)
            if module.bias is not None and not ranks.is_first:
                module.bias.data = torch.zeros_like(module.bias)
            module.register_forward_hook(lambda _, __, output: ranks.sum(output))
        if style == "colwise_gather_output":
            module.register_forward_hook(lambda _, __, output: ranks.gather(output))
        elif style == "rowwise_split_input":
            module.register_forward_pre_hook(lambda _, inputs: inputs[0][..., ranks.own_part(module.in_features)])

    def _deal_experts(self, name: str, module: Any) -> None:
        count = len(module.down_proj)
        if count % self._ranks.size:
            raise UnsupportedError(f"{self._ranks.size} does not divide its {count} experts")
        for parameter in module.parameters(recurse=False):
            self._keep(name, parameter, 0)
        module.first_expert = self._ranks.own_part(count).start
        module.register_forward_hook(lambda _, __, output: self._ranks.sum(output))
        vars(module).setdefault("forward", partial(_experts_through_pytorch, module))  # until they are packed

    def _keep(self, name: str, parameter: torch.Tensor, dimension: int) -> None:
        length, data = parameter.shape[dimension], parameter.data
        if length % self._ranks.size:
            sides = "inputs" if dimension else "outputs"
            raise UnsupportedError(f"{self._ranks.size} does not divide the {length} {sides} of {name}")
        # A reference to a quantised row is in its first columns, and is read as this rank's part of that row.
        start = 0 if dimension and self._references.are_in(data) else self._ranks.own_part(length).start
        share = data.narrow(dimension, start, length // self._ranks.size)
        parameter.data = share if is_placeholder(data) else share.clone(memory_format=torch.contiguous_format)
        self.split_weights += data.numel()


def drop_unused_ends(model: Any, ranks: Ranks) -> None:
    """Only the first stage embeds tokens, and only the leader samples. The others keep a few rows, to run the code."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    needed = {*(embedding.parameters() if ranks.stage == 0 else ()), *(head.parameters() if ranks.is_leader else ())}
    for parameter in {*embedding.parameters(), *head.parameters()} - needed:
        parameter.data = parameter.data[:_STUB_ROWS].clone()


def _experts_through_pytorch(module: Any, *inputs: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
    weight = module.down_proj
    return GroupedExperts(module, partial(OperatorLinear, weight.device, weight.dtype))(*inputs, **named)
