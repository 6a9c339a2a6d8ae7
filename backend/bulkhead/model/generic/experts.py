"""A mixture's experts: the tokens are sorted by expert, and each projection is one grouped product."""

from collections.abc import Callable
from typing import Any

import torch

from bulkhead.model.linear import GroupedLinear, Linear


def is_experts(module: Any) -> bool:
    """Whether it follows transformers' experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class GroupedExperts:
    """In place of the module's `forward`."""

    def __init__(self, module: Any, pack: Callable[[Linear], GroupedLinear]) -> None:
        self._module = module
        self._experts = len(module.down_proj)
        self._up, self._down = (pack(_projection(module, name)) for name in projection_names(module))

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        module, (tokens, chosen) = self._module, top_k_index.shape
        if is_shared := hasattr(module, "first_expert"):  # the rows of other ranks' experts sort last, and are not run
            top_k_index = top_k_index - module.first_expert
            top_k_index = top_k_index.masked_fill(top_k_index < 0, self._experts)
        experts, order = top_k_index.flatten().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(self._experts + 1, device=experts.device), out_int32=True)
        rows = self._up(hidden_states[order // chosen], starts)
        rows = self._down(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), starts)
        if module.has_post_expert_norm:
            among_all = experts.clamp(max=self._experts - 1) + getattr(module, "first_expert", 0)
            rows = module._apply_post_expert_norm(rows, among_all)
        if is_shared:
            rows = rows.masked_fill((experts >= self._experts)[:, None], 0)
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, chosen, -1)
        return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _projection(module: Any, name: str) -> Linear:
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return Linear(weight.transpose(1, 2) if module.is_transposed else weight, bias)
