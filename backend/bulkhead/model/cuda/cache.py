"""The KV cache that the kernels read and write."""

import torch

from bulkhead.model.attention import Variant
from bulkhead.model.batch import Batch
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.kernels import attention
from bulkhead.model.cuda.step import StepBuffer
from bulkhead.model.layout import CachedLayer, CacheLayout
from bulkhead.model.runner import Capacity
from bulkhead.protocol.prompt import BLOCK_SIZE


class KernelCache:
    """A `PagedCache` for transformers' model code. The fused runner uses `layers` and `steps` directly."""

    def __init__(self, device: Device, layout: CacheLayout, capacity: Capacity, dtype: torch.dtype) -> None:
        self.layout = layout
        store = torch.empty(
            (layout.places, 2, capacity.blocks * BLOCK_SIZE, layout.width), dtype=dtype, device=device.where
        )
        self.layers, self._blocks = layout.views(store), store.unflatten(2, (-1, BLOCK_SIZE)).movedim(2, 0)
        self.steps = {_kind(layer): StepBuffer(device, layer.shape, capacity) for layer in layout.layers}

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def begin(self, batch: Batch, bucket: int | None = None) -> None:
        self._steps = {kind: buffer.write(batch, bucket, group=kind[0]) for kind, buffer in self.steps.items()}

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant
    ) -> torch.Tensor:
        store, step = self.layers[layer], self._steps[_kind(self.layout.layers[layer])]
        attention.store(keys, values, store, step)
        return attention.attend(queries.to(store.dtype), store, step, variant).to(queries.dtype)


def _kind(layer: CachedLayer) -> tuple[int, int, int]:
    """Layers of one kind have the same block tables and the same tiles."""
    return layer.group, layer.shape.heads, layer.shape.kv_heads
