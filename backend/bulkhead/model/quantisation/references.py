"""Carries a checkpoint's quantised matrices through transformers' loader, which knows only floats.

The loader renames tensors, stacks experts and joins projections, and so do our runners. That only moves whole rows.
So the loader is given a stand-in for each matrix, in which each row holds the number of the stored row. When a layer is
packed, those numbers say which stored rows to read.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from bulkhead.model.parallel.ranks import ALONE, Ranks
from bulkhead.model.quantisation.formats import StoredMatrix, UnknownScheme
from bulkhead.model.quantisation.matrix import GROUP, Quantised
from bulkhead.model.quantisation.rounding import quantise

_BASE = 128
"""Even bfloat16 holds each digit exactly."""
_PLACES = _BASE ** torch.arange(6)
_WIDTH = 2 + len(_PLACES)
"""A reference is NaN, then 1, then the digits."""


class _StandIn:
    """Takes the place of a safetensors slice. Its rows of references are made when the loader indexes it."""

    def __init__(self, matrix: StoredMatrix, first_row: int, dtype: torch.dtype) -> None:
        self._matrix, self._first_row, self._dtype = matrix, first_row, dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        *leading, depth = self._matrix.shape
        rows = torch.zeros(math.prod(leading), depth, dtype=self._dtype)
        numbers = self._first_row + torch.arange(len(rows))
        rows[:, 0], rows[:, 1], rows[:, 2:_WIDTH] = torch.nan, 1, numbers[:, None] // _PLACES % _BASE
        whole = rows.view(self._matrix.shape)
        return (whole.mT if self._matrix.is_transposed else whole)[index]


class References:
    def __init__(self, ranks: Ranks = ALONE) -> None:
        self._ranks = ranks
        self._matrices: list[StoredMatrix] = []
        self._starts = [0]

    def stand_in(self, matrix: StoredMatrix, dtype: torch.dtype) -> _StandIn:
        self._matrices.append(matrix)
        self._starts.append(self._starts[-1] + math.prod(matrix.shape[:-1]))
        return _StandIn(matrix, self._starts[-2], dtype)

    def are_in(self, weight: torch.Tensor) -> bool:
        return bool(self._matrices) and weight.ndim > 1 and bool(weight[..., 0].isnan().any())

    def quantised(self, weight: torch.Tensor) -> Quantised:
        """Rows of several kinds, which no one matrix can hold, are rounded to 8 bits."""
        refers, parts, rows = self._read(weight)
        if refers.all() and (joined := Quantised.joined(parts)):
            return replace(joined.rows(rows), shape=tuple(weight.shape))
        return quantise(self._filled(weight.float(), refers, parts, rows), 8)

    def dense(self, weight: torch.Tensor) -> torch.Tensor:
        return self._filled(weight, *self._read(weight))

    @staticmethod
    def _filled(weight: torch.Tensor, refers: torch.Tensor, parts: list[Quantised], rows: torch.Tensor) -> torch.Tensor:
        values = weight.flatten(0, -2).to("cpu", copy=True)
        values[refers] = torch.cat([part.dense(weight.dtype).flatten(0, -2) for part in parts])[rows]
        return values.view(weight.shape).to(weight.device)

    def _read(self, weight: torch.Tensor) -> tuple[torch.Tensor, list[Quantised], torch.Tensor]:
        """Which rows are references, the matrices that they refer to, and the place of each among the rows of those."""
        heads = weight[..., :_WIDTH].flatten(0, -2).cpu()
        heads = heads[refers := heads[:, 0].isnan()]
        numbers = (heads[:, 2:].long() * _PLACES).sum(1)
        starts = torch.tensor(self._starts)
        used, which = (torch.searchsorted(starts, numbers, right=True) - 1).unique(return_inverse=True)
        matrices = [self._matrices[index] for index in used.tolist()] if (heads[:, 1] == 1).all() else []
        depth = weight.shape[-1]
        if {matrix.shape[-1] for matrix in matrices} not in ({depth}, {depth * self._ranks.size}):
            raise UnknownScheme("its code changes a quantised matrix at load in a way that is not supported")
        sizes = starts[used + 1] - starts[used]
        rows = numbers - starts[used][which] + (sizes.cumsum(0) - sizes)[which]
        return refers, [self._own_columns(matrix.read(), depth) for matrix in matrices], rows

    def _own_columns(self, matrix: Quantised, depth: int) -> Quantised:
        """A share that cuts through groups is rounded anew, to 8 bits."""
        if matrix.shape[-1] == depth:
            return matrix
        columns = self._ranks.own_part(matrix.shape[-1])
        if matrix.order is None and depth % GROUP == 0:
            return matrix.groups(columns.start // GROUP, columns.stop // GROUP)
        return quantise(matrix.dense()[..., columns], 8)
