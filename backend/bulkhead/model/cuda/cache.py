"""The KV cache that the kernels read and write."""

import torch

from bulkhead.model.attention import Variant
from bulkhead.model.batch import Batch
from bulkhead.model.checkpoint import ModelDimensions
from bulkhead.model.cuda.device import Device
from bulkhead.model.cuda.kernels import attention
from bulkhead.model.cuda.step import StepBuffer
from bulkhead.model.runner import Capacity
from bulkhead.protocol.prompt import BLOCK_SIZE


class KernelCache:
    """A `PagedCache` for transformers' model code. The fused runner uses its two parts directly."""

    def __init__(self, device: Device, shape: ModelDimensions, capacity: Capacity, dtype: torch.dtype) -> None:
        size = (shape.layers, 2, capacity.blocks * BLOCK_SIZE, shape.kv_heads, shape.head_size)
        store = torch.empty(size, dtype=dtype, device=device.where)
        self.layers, self._blocks = store.unbind(), store.unflatten(2, (-1, BLOCK_SIZE)).movedim(2, 0)
        self.steps = StepBuffer(device, shape, capacity)

    def copy_block(self, source: int, target: int) -> None:
        self._blocks[target] = self._blocks[source]

    def begin(self, batch: Batch) -> None:
        self._step = self.steps.write(batch)

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant
    ) -> torch.Tensor:
        attention.store(keys, values, self.layers[layer], self._step)
        return attention.attend(queries, self.layers[layer], self._step, variant)
