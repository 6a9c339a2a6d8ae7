"""The native kernels as single operations on tensors: prepacked projections, paged attention and sampling."""

import contextlib
import math
import mmap

import numpy as np
import torch
from torch.nn import functional

from bulkhead.model import sampling
from bulkhead.model.attention import Variant
from bulkhead.model.batch import Batch, SampleRows, Span
from bulkhead.model.cpu import library as native
from bulkhead.model.layout import CacheLayout
from bulkhead.model.linear import Linear, WeightFormat
from bulkhead.model.quantisation.matrix import CODE_OFFSET, GROUP, Quantised
from bulkhead.model.quantisation.outliers import outlier_inputs
from bulkhead.model.runner import PendingTokens, already
from bulkhead.protocol.prompt import BLOCK_SIZE

CHUNK = 16
"""Attention takes heads in multiples of this."""
SPAN = 256
"""In `ROTATED_INT8`, this many neighbours share a scale."""


class Arena:
    """Hands out tensors from large mappings in huge pages: a step reads every weight, and would thrash the TLB."""

    _MAPPING_BYTES = 256 << 20

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):  # what is left of the last mapping was never touched, and so takes no memory
            mapping = mmap.mmap(-1, max(size, self._MAPPING_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without transparent huge pages
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(mapping, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken.view(dtype).view(shape)


class PackedLinear:
    """One matrix, or one for each group, in the layout of `Matrix` in kernels/matrix.h. Results are float32."""

    def __init__(self, library: native.Library, arena: Arena, layer: Linear) -> None:
        weight, width = layer.weight, library.panel_width
        self._library = library
        self._columns, self._depth = weight.shape[-2:]
        extra_columns, self._extra_depth = -self._columns % width, -self._depth % GROUP
        self._bias = None if layer.bias is None else functional.pad(layer.bias.float(), (0, extra_columns))
        self.matrix = native.Matrix(bias=native.address(self._bias), format=layer.format)
        self.matrix.columns, self.matrix.depth = self._columns + extra_columns, self._depth + self._extra_depth
        if isinstance(weight, Quantised):
            panels, self._order = _quantised_panels(weight, width), weight.order
            self.matrix.order, self.matrix.has_zeros = native.address(self._order), weight.zeros is not None
            self.matrix.codes[:] = [level + CODE_OFFSET for level in weight.levels or [0] * 16]
            self._allocate(arena, panels.shape, panels.dtype).copy_(panels)
            return
        if extra_columns or self._extra_depth:
            weight = functional.pad(weight, (0, self._extra_depth, 0, extra_columns))
        if layer.to_round:
            self._round(arena, weight.reshape(-1, *weight.shape[-2:]).contiguous())
        else:
            panels = weight.unflatten(-2, (-1, width)).unflatten(-1, (-1, 2))  # [..., column, pair, 2]
            panels = panels.movedim(-3, -2 if layer.format is WeightFormat.BFLOAT16 else -1)
            self._allocate(arena, panels.shape, panels.dtype).copy_(panels)

    def _round(self, arena: Arena, weights: torch.Tensor) -> None:
        matrix, (groups, columns, depth) = self.matrix, weights.shape
        outliers = outlier_inputs(weights[:, : self._columns, : self._depth])
        self._outliers, matrix.outlier_count = outliers.int(), outliers.shape[1]
        self._outlier_weights = weights[torch.arange(groups)[:, None], :, outliers].float().contiguous()
        matrix.outliers, matrix.outlier_weights = map(native.address, (self._outliers, self._outlier_weights))
        self._allocate(arena, (groups, columns, depth + 4 * -(-depth // SPAN)), torch.uint8)
        self._library.call("round_rotated", matrix, groups, weights, weights.dtype == torch.float32)

    def _allocate(self, arena: Arena, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        self._weights = arena.empty(shape, dtype)
        self.matrix.weights = native.address(self._weights)
        return self._weights

    def __call__(self, inputs: torch.Tensor, starts: torch.Tensor | None = None) -> torch.Tensor:
        rows = inputs.reshape(-1, self._depth).float()
        rows = functional.pad(rows, (0, self._extra_depth)) if self._extra_depth else rows
        rows, out = rows.contiguous(), torch.empty(len(rows), self.matrix.columns, dtype=torch.float32)
        if len(rows) and starts is not None:
            self._library.call("grouped_linear", self.matrix, len(starts) - 1, starts, rows, out)
        elif len(rows):
            self._library.call("linear", self.matrix, rows, len(rows), out)
        return out[:, : self._columns].contiguous().view(*inputs.shape[:-1], self._columns)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < self._columns:
            raise IndexError(f"an index is outside the {self._columns} rows of an embedding")
        out = torch.empty(*indices.shape, self.matrix.depth, dtype=torch.float32)
        self._library.call("embedding", self.matrix, indices.int().contiguous(), indices.numel(), out)
        return out[..., : self._depth].contiguous()


def _quantised_panels(weight: Quantised, width: int) -> torch.Tensor:
    """int32 [panel, group, words]."""

    def by_panel(tensor: torch.Tensor) -> torch.Tensor:
        """[rows, groups, items] -> [panel, group, half, item, lane]"""
        columns = tensor.unflatten(0, (-1, weight.shape[-2]))
        if extra := -weight.shape[-2] % width:
            columns = functional.pad(columns, (0, 0, 0, 0, 0, extra))
        return columns.flatten(0, 1).unflatten(0, (-1, 2, width // 2)).permute(0, 3, 1, 4, 2).flatten(2).contiguous()

    halves = [by_panel(each[..., None]).view(torch.int32) for each in (weight.scales, weight.zeros) if each is not None]
    return torch.cat([by_panel(weight.codes.view(torch.int32)), *halves], dim=2)


class NativeCache:
    """A `PagedCache` in the layout of kernels/kv_cache.h. Memory is committed as blocks are first used."""

    def __init__(self, library: native.Library, layout: CacheLayout, blocks: int, dtype: torch.dtype) -> None:
        self.layout = layout
        self._library = library
        self.is_integer = dtype != torch.float32
        """Then it holds 16-bit integers, and two more places for each head's float32 scale."""
        heads = max((layer.shape.kv_heads for layer in layout.layers), default=0)
        self._width = layout.width + 2 * heads if self.is_integer else layout.width
        stored = torch.int16 if self.is_integer else dtype
        self._store = torch.empty(layout.places, 2, blocks, BLOCK_SIZE * self._width, dtype=stored)

    def describe(self, layer: int, variant: Variant, sinks: torch.Tensor | None = None) -> native.Attention:
        shape, _, place = self.layout.layers[layer]
        pointers = map(native.address, (*self._store[place], sinks))
        sizes = (shape.heads, shape.kv_heads, shape.head_size, self._width, variant.window or 0, variant.chunk or 0)
        return native.Attention(*pointers, *sizes, variant.scale, variant.soft_cap or 0)

    def copy_block(self, source: int, target: int) -> None:
        self._store[:, :, target] = self._store[:, :, source]

    def begin(self, batch: Batch, bucket: int | None = None) -> None:
        self._groups = [native.Batch.of(batch, group) for group in range(len(batch.block_tables))]

    def attend(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, variant: Variant
    ) -> torch.Tensor:
        sinks = None if variant.sinks is None else variant.sinks.float()
        inputs = [tensor.float().contiguous() for tensor in (queries, keys, values)]
        out, batch = torch.empty_like(inputs[0]), self._groups[self.layout.layers[layer].group]
        self._library.call("attention", self.is_integer, self.describe(layer, variant, sinks), batch, *inputs, out)
        return out.to(queries.dtype)


class FullAttention:
    """A vision tower's `AttendTo`: the keys and values go into a cache of their own, of which every query sees all."""

    def __init__(
        self, library: native.Library, is_integer: bool, keys: torch.Tensor, values: torch.Tensor, scale: float
    ) -> None:
        """`is_integer` is as in `NativeCache`."""
        self._library, self._is_integer = library, is_integer
        self._count, heads, self._size = keys.shape
        size, self._blocks = self._size + -self._size % CHUNK, -(-self._count // BLOCK_SIZE)
        width, stored = (heads * (size + 2), torch.int16) if is_integer else (heads * size, torch.float32)
        self._store = torch.empty(2, self._blocks, BLOCK_SIZE * width, dtype=stored)
        pointers = map(native.address, (*self._store, None))
        self._layer = native.Attention(*pointers, heads, heads, head_size=size, width=width, scale=scale)
        self._call(self._count, None, self._padded(keys), self._padded(values), None)

    def __call__(self, queries: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(queries := self._padded(queries))
        self._call(len(queries), queries, None, None, out)
        return out[..., : self._size]

    def _padded(self, heads: torch.Tensor) -> torch.Tensor:
        return (functional.pad(heads, (0, extra)) if (extra := -self._size % CHUNK) else heads).contiguous()

    def _call(self, count: int, *tensors: torch.Tensor | None) -> None:
        batch = Batch.of([Span([0] * count, 0, [range(self._blocks)])])
        batch.last_seen[:] = self._count - 1
        self._library.call("attention", self._is_integer, self._layer, native.Batch.of(batch), *tensors)


def gelu(library: native.Library, inputs: torch.Tensor) -> torch.Tensor:
    """By tanh, and in place. PyTorch's, on one thread, would take a tenth of a vision tower's time."""
    if inputs.shape[-1] % CHUNK or inputs.dtype != torch.float32 or not inputs.is_contiguous():
        return functional.gelu(inputs, approximate="tanh")
    library.call("gelu", inputs, inputs.numel() // inputs.shape[-1], inputs.shape[-1])
    return inputs


def sample(
    library: native.Library, logits: torch.Tensor, rows: SampleRows, vocabulary: int | None = None
) -> PendingTokens:
    """By the rules of `model.sampling`. With `vocabulary`, the logits are already float32, in whole panels."""
    if vocabulary is None:
        vocabulary = logits.shape[1]
        logits = functional.pad(logits.float(), (0, -vocabulary % library.panel_width)).contiguous()
    tokens = np.empty(len(logits), dtype=np.int32)
    library.call("sample", native.SampleRows.of(rows), logits, logits.shape[1], vocabulary, tokens)
    return already(sampling.report(tokens.tolist(), logits[:, :vocabulary], rows))
