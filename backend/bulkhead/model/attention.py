"""What a paged cache does, and the plain PyTorch one that kernels are tested against."""

from dataclasses import dataclass
from typing import Protocol

import torch

from bulkhead.model.batch import Batch
from bulkhead.model.layout import CacheLayout
from bulkhead.protocol.prompt import BLOCK_SIZE


@dataclass(frozen=True)
class Variant:
    """What sets one layer's attention apart. transformers builds no mask for us, so all of it is the cache's job."""

    scale: float
    window: int | None = None
    """A token sees itself and the `window - 1` before it."""
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None
    """[heads]: one more score in each softmax, with no value."""
    chunk: int | None = None
    """The sequence is cut into chunks of this length, and a token sees only its own."""

    def first_seen(self, positions: torch.Tensor) -> torch.Tensor:
        if self.chunk:
            return positions - positions % self.chunk
        return (positions - self.window + 1).clamp(min=0) if self.window else torch.zeros_like(positions)


class PagedCache(Protocol):
    layout: CacheLayout

    def copy_block(self, source: int, target: int) -> None: ...

    def begin(self, batch: Batch, bucket: int | None = None) -> None:
        """Prepare for the `attend` calls of one forward pass. Only a cache that is used with graphs gets a `bucket`."""

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant
    ) -> torch.Tensor:
        """Store the keys and values, then attend up to `Batch.last_seen`. Each is [tokens, its heads, head_size]."""


class TorchCache:
    """The reference and the fallback: it gathers each sequence's keys and values, on any device."""

    def __init__(self, layout: CacheLayout, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        self.layout = layout
        self._store = torch.empty(layout.places, 2, blocks * BLOCK_SIZE, layout.width, dtype=dtype, device=device)
        self._layers = layout.views(self._store)

    def copy_block(self, source: int, target: int) -> None:
        blocks = self._store.unflatten(2, (-1, BLOCK_SIZE))
        blocks[:, :, target] = blocks[:, :, source]

    def begin(self, batch: Batch, bucket: int | None = None) -> None:
        self._batch = batch
        self._groups = [self._slots(batch, group) for group in range(len(batch.block_tables))]

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant
    ) -> torch.Tensor:
        store, batch = self._layers[layer], self._batch
        new_slots, contexts = self._groups[self.layout.layers[layer].group]
        store[0, new_slots], store[1, new_slots] = keys.to(store.dtype), values.to(store.dtype)
        outputs = []
        for start, end, context in zip(batch.starts[:-1], batch.starts[1:], contexts, strict=True):
            positions = torch.from_numpy(batch.positions[start:end])
            firsts = variant.first_seen(positions)
            seen = torch.arange(int(firsts[0]), int(positions[-1]) + 1)
            lasts = torch.from_numpy(batch.last_seen[start:end])
            hidden = ((seen > lasts[:, None]) | (seen < firsts[:, None])).to(store.device)  # [queries, keys]
            context_keys, context_values = store[:, context[seen[0] : seen[-1] + 1]]
            outputs.append(_attend(queries[start:end], context_keys, context_values, hidden, variant))
        return torch.cat(outputs)

    def _slots(self, batch: Batch, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the batch's tokens, and of every position of each sequence."""
        device = self._store.device
        tables = torch.from_numpy(batch.block_tables[group]).to(device, torch.long)
        contexts = (tables[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)).flatten(1)
        return torch.from_numpy(batch.cache_slots(group)).to(device, torch.long), contexts


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, hidden: torch.Tensor, variant: Variant
) -> torch.Tensor:
    count, (length, kv_heads, _) = len(queries), keys.shape
    grouped = queries.unflatten(1, (kv_heads, -1)).float()
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * variant.scale
    if variant.soft_cap:
        scores = torch.tanh(scores / variant.soft_cap) * variant.soft_cap
    scores.masked_fill_(hidden, -torch.inf)
    if variant.sinks is not None:
        scores = torch.cat([scores, variant.sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :length]
    return torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2).to(queries.dtype)
