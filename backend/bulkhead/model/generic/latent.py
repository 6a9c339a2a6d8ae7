"""Latent attention on a cache of the latents, which DeepSeek-V3's keys and values would outgrow 40 times.

The matrix that expands a latent is applied to the queries and to the outputs instead, so all heads share one key.
"""

from collections.abc import Callable
from typing import Any

import torch

from bulkhead.model.linear import GroupedLinear, Linear


class Absorbed:
    def __init__(self, module: Any, pack: Callable[[Linear], GroupedLinear]) -> None:
        self._plain_size = module.qk_nope_head_dim
        per_head = module.kv_b_proj.weight.unflatten(0, (-1, self._plain_size + module.v_head_dim))
        self._to_latent = pack(Linear(per_head[:, : self._plain_size].transpose(1, 2)))
        self._from_latent = pack(Linear(per_head[:, self._plain_size :]))

    def project_queries(self, queries: torch.Tensor) -> torch.Tensor:
        plain, rotary = queries[..., : self._plain_size], queries[..., self._plain_size :]
        return torch.cat([_by_head(self._to_latent, plain), rotary], dim=-1)

    def project_outputs(self, outputs: torch.Tensor) -> torch.Tensor:
        return _by_head(self._from_latent, outputs)


def is_latent(module: Any) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj") and module.kv_b_proj.bias is None


def absorb(module: Any, pack: Callable[[Linear], GroupedLinear]) -> None:
    module.absorbed = Absorbed(module, pack)
    module.expand_kv = lambda latents, rotary: (torch.cat([latents, rotary], dim=-1), latents)


def _by_head(linear: GroupedLinear, inputs: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, in] -> [tokens, heads, out]"""
    tokens, heads, _ = inputs.shape
    starts = torch.arange(heads + 1, dtype=torch.int32, device=inputs.device) * tokens
    return linear(inputs.transpose(0, 1).flatten(0, 1), starts).unflatten(0, (heads, tokens)).transpose(0, 1)
