"""The native kernels as single operations on tensors: prepacked projections, paged attention and sampling."""

import contextlib
import math
import mmap

import numpy as np
import torch
from torch.nn import functional

from bulkhead.model import sampling
from bulkhead.model.attention import Variant
from bulkhead.model.batch import Batch, Sampled, SampleRows
from bulkhead.model.checkpoint import ModelDimensions
from bulkhead.model.cpu import library as native
from bulkhead.model.linear import Linear, WeightFormat
from bulkhead.protocol.prompt import BLOCK_SIZE

CHUNK = 16
"""The kernels take depths and head sizes in multiples of this."""


class Arena:
    """Hands out tensors from large mappings in huge pages: a step reads every weight, and would thrash the TLB."""

    _MAPPING_BYTES = 256 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            mapping = mmap.mmap(-1, max(size, self._MAPPING_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without transparent huge pages
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(mapping, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken.view(dtype).view(shape)


class PackedLinear(torch.nn.Module):
    """In place of `torch.nn.Linear`. The layout is that of `Matrix` in kernels/matmul.h."""

    def __init__(self, library: native.Library, arena: Arena, layer: Linear) -> None:
        super().__init__()
        weight, bias, self._format = layer.weight, layer.bias, layer.format
        self._library = library
        self._columns, depth = weight.shape
        extra_columns, self._extra_depth = -self._columns % library.panel_width, -depth % CHUNK
        if extra_columns or self._extra_depth:
            weight = functional.pad(weight, (0, self._extra_depth, 0, extra_columns))
        panels = weight.unflatten(0, (-1, library.panel_width)).unflatten(2, (-1, 2))  # [panel, column, pair, 2]
        panels = panels.permute(0, 2, 1, 3) if self._format is WeightFormat.BFLOAT16 else panels.permute(0, 2, 3, 1)
        self._weights = arena.empty(panels.shape, weight.dtype).copy_(panels)
        self._bias = None if bias is None else functional.pad(bias.float(), (0, extra_columns))
        self.matrix = native.Matrix(native.address(self._weights), native.address(self._bias), *weight.shape)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = functional.pad(inputs.flatten(0, -2).float(), (0, self._extra_depth)).contiguous()
        out = torch.empty(len(rows), self.matrix.columns, dtype=torch.float32)
        if len(rows):
            self._library.call("linear", self._format, self.matrix, rows, len(rows), out)
        return out[:, : self._columns].to(inputs.dtype).reshape(*inputs.shape[:-1], self._columns)


class NativeCache:
    """A `PagedCache` in the layout of kernels/attention.h. Memory is committed as blocks are first used."""

    def __init__(self, library: native.Library, shape: ModelDimensions, blocks: int, dtype: torch.dtype) -> None:
        self._library = library
        self._shape = shape
        self._store = torch.empty(shape.layers, 2, blocks, shape.kv_heads * BLOCK_SIZE * shape.head_size, dtype=dtype)

    def describe(self, layer: int, variant: Variant, sinks: torch.Tensor | None = None) -> native.Attention:
        pointers = map(native.address, (*self._store[layer], sinks))
        sizes = (self._shape.heads, self._shape.kv_heads, self._shape.head_size, variant.window or 0)
        return native.Attention(*pointers, *sizes, variant.scale, variant.soft_cap or 0)

    def copy_block(self, source: int, target: int) -> None:
        self._store[:, :, target] = self._store[:, :, source]

    def begin(self, batch: Batch) -> None:
        self._batch = batch

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant
    ) -> torch.Tensor:
        sinks = None if variant.sinks is None else variant.sinks.float()
        inputs = [tensor.float().contiguous() for tensor in (queries, keys, values)]
        out = torch.empty_like(inputs[0])
        stored, description = WeightFormat.of(self._store.dtype), self.describe(layer, variant, sinks)
        self._library.call("attention", stored, description, native.Batch.of(self._batch), *inputs, out)
        return out.to(queries.dtype)


def sample(library: native.Library, logits: torch.Tensor, rows: SampleRows, vocabulary: int | None = None) -> Sampled:
    """As `sampling.sample`. With `vocabulary`, the logits are already float32 and padded to whole panels."""
    if vocabulary is None:
        vocabulary = logits.shape[1]
        logits = functional.pad(logits.float(), (0, -vocabulary % library.panel_width)).contiguous()
    tokens = np.empty(len(logits), dtype=np.int32)
    library.call("sample", native.SampleRows.of(rows), logits, logits.shape[1], vocabulary, tokens)
    return sampling.report(tokens.tolist(), logits[:, :vocabulary], rows)
