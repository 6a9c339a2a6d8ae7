"""Our attention function for transformers' model code, and the plain PyTorch cache that kernels are tested against."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from bulkhead.model.batch import Batch
from bulkhead.protocol.prompt import BLOCK_SIZE

IMPLEMENTATION = "bulkhead"


@dataclass(frozen=True)
class Variant:
    """What sets one layer's attention apart. transformers builds no mask for us, so all of it is the cache's job."""

    scale: float
    window: int | None = None
    """A token sees itself and the `window - 1` before it."""
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None
    """[heads]: one more score in each softmax, with no value."""


class PagedCache(Protocol):
    def copy_block(self, source: int, target: int) -> None: ...

    def begin(self, batch: Batch) -> None:
        """Prepare for the `attend` calls of one forward pass."""

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant
    ) -> torch.Tensor:
        """Store the keys and values, then attend causally. Every tensor is [tokens, its heads, head_size]."""


class TorchCache:
    """The reference and the fallback: it gathers each sequence's keys and values, on any device."""

    def __init__(
        self, layers: int, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._keys = torch.empty(layers, blocks * BLOCK_SIZE, kv_heads, head_size, dtype=dtype, device=device)
        self._values = torch.empty_like(self._keys)

    def copy_block(self, source: int, target: int) -> None:
        for store in (self._keys, self._values):
            blocks = store.unflatten(1, (-1, BLOCK_SIZE))
            blocks[:, target] = blocks[:, source]

    def begin(self, batch: Batch) -> None:
        device = self._keys.device
        self._slots = torch.from_numpy(batch.slots).to(device, torch.long)
        tables = torch.from_numpy(batch.block_tables).to(device, torch.long)
        slots = (tables[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)).flatten(1)
        self._sequences = [
            (slice(start, end), context[: batch.positions[end - 1] + 1])
            for start, end, context in zip(batch.starts[:-1], batch.starts[1:], slots, strict=True)
        ]

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant
    ) -> torch.Tensor:
        self._keys[layer, self._slots] = keys
        self._values[layer, self._slots] = values
        outputs = []
        for rows, context in self._sequences:
            if variant.window:
                context = context[-(rows.stop - rows.start + variant.window - 1) :]
            outputs.append(_attend(queries[rows], self._keys[layer, context], self._values[layer, context], variant))
        return torch.cat(outputs)


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant) -> torch.Tensor:
    """One sequence, whose queries are the last of its keys' tokens."""
    count, (length, kv_heads, _) = len(queries), keys.shape
    grouped = queries.unflatten(1, (kv_heads, -1)).float()
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * variant.scale
    if variant.soft_cap:
        scores = torch.tanh(scores / variant.soft_cap) * variant.soft_cap
    places = torch.arange(length, device=keys.device)
    distance = places[length - count :, None] - places  # [queries, keys]
    scores.masked_fill_((distance < 0) | (distance >= (variant.window or length)), -torch.inf)
    if variant.sinks is not None:
        scores = torch.cat([scores, variant.sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :length]
    return torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2).to(queries.dtype)


def _paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    paged_cache: PagedCache,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    # [1, heads, tokens, head_size] -> [tokens, heads, head_size]
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    variant = Variant(scaling, sliding_window, softcap, s_aux)
    return paged_cache.attend(module.layer_idx, queries, keys, values, variant)[None], None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
