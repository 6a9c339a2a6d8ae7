"""Where each layer's keys and values lie in the cache.

Layers with the same window form groups of one size, and a block holds 16 tokens of one group. A sequence has a block
table for each group, so the blocks that a sliding window has left behind can go to any other layer or sequence.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from bulkhead.model.architecture import AttentionLayer
from bulkhead.protocol.prompt import BLOCK_SIZE

HEAD_ALIGNMENT = 16
"""The kernels take head sizes in multiples of this, so other heads are padded with zeros."""
_MOST_GROUPS = 8
"""An approximate limit. Each group costs the scheduler some work for every sequence."""


class CachedLayer(NamedTuple):
    shape: AttentionLayer
    """The shape in the cache: heads are padded, and a latent replaces keys and values."""
    group: int
    place: int
    """Among the layers of its group."""


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[CachedLayer, ...]
    windows: tuple[int | None, ...]
    """For each group: how far back its layers look."""

    @classmethod
    def of(cls, layers: Sequence[AttentionLayer], slides_below: int = 0, keeps_latents: bool = False) -> "CacheLayout":
        """Only windows shorter than `slides_below` give up their blocks."""
        reaches = [layer.window or layer.chunk for layer in layers]
        windows = [reach if reach and reach < slides_below else None for reach in reaches]
        size = max(min(Counter(windows).values(), default=1), -(-len(layers) // _MOST_GROUPS))
        groups: dict[tuple[int | None, int], int] = {}
        seen: Counter[int | None] = Counter()
        cached = []
        for layer, window in zip(layers, windows, strict=True):
            group = groups.setdefault((window, seen[window] // size), len(groups))
            cached.append(CachedLayer(_as_stored(layer, keeps_latents), group, seen[window] % size))
            seen[window] += 1
        return cls(tuple(cached), tuple(window for window, _ in groups) or (None,))

    @property
    def places(self) -> int:
        return max((layer.place + 1 for layer in self.layers), default=1)

    @property
    def width(self) -> int:
        """The elements that each place has for one token's key, and again for its value."""
        return max((layer.shape.kv_heads * layer.shape.head_size for layer in self.layers), default=1)

    def block_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.places * self.width * BLOCK_SIZE * dtype.itemsize

    def views(self, store: torch.Tensor) -> list[torch.Tensor]:
        """From [places, 2, slots, width], each layer's [2, slots, kv_heads, head_size]."""
        return [
            store[place, :, :, : shape.kv_heads * shape.head_size].unflatten(2, (shape.kv_heads, -1))
            for shape, _, place in self.layers
        ]


def _as_stored(layer: AttentionLayer, keeps_latents: bool) -> AttentionLayer:
    if layer.latent and keeps_latents:
        layer = replace(layer, kv_heads=1, head_size=layer.latent.size)
    else:
        layer = replace(layer, latent=None)
    return replace(layer, head_size=layer.head_size + -layer.head_size % HEAD_ALIGNMENT)
