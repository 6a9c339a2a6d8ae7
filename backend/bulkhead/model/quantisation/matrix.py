"""The one form in which every quantised matrix is held."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

GROUP = 32
"""This many neighbours in a row share a scale."""
CODE_OFFSET = 128
LINEAR_LEVELS = tuple(range(-8, 8))


@dataclass(frozen=True)
class Quantised:
    """A weight is `scale * (level - zero)`. Rows are padded to whole groups; all experts' lie end to end."""

    shape: tuple[int, ...]
    codes: torch.Tensor
    """uint8 [rows, groups, 32]: each level plus 128. With `levels`, [rows, groups, 16] from `two_in_a_byte`."""
    scales: torch.Tensor
    """float16 [rows, groups], as are `zeros`."""
    zeros: torch.Tensor | None = None
    levels: tuple[int, ...] | None = None
    """What each code of 4 bits stands for."""
    order: torch.Tensor | None = None
    """int32: the input that stands at each place of a row, where the groups are not runs of neighbours."""
    is_float8: bool = False
    """Then each code is a level in E4M3, and the scales are float32."""

    @classmethod
    def joined(cls, parts: Sequence["Quantised"]) -> "Quantised | None":
        """With the rows of them all, or None if they are not alike."""
        first = parts[0]
        orders = {None if part.order is None else tuple(part.order.tolist()) for part in parts}
        if len(orders) > 1 or len({(part.levels, part.is_float8, part.shape[-1]) for part in parts}) > 1:
            return None
        codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
        zeros = None
        if any(part.zeros is not None for part in parts):
            zeros = torch.cat([torch.zeros_like(part.scales) if part.zeros is None else part.zeros for part in parts])
        return replace(first, shape=(len(codes), first.shape[-1]), codes=codes, scales=scales, zeros=zeros)

    def rows(self, index: torch.Tensor | slice) -> "Quantised":
        taken = self._map(lambda tensor: tensor[index])
        return replace(taken, shape=(len(taken.codes), self.shape[-1]))

    def groups(self, first: int, end: int) -> "Quantised":
        taken = self._map(lambda tensor: tensor[:, first:end].contiguous())
        return replace(taken, shape=(*self.shape[:-1], (end - first) * GROUP))

    def to(self, device: torch.device) -> "Quantised":
        moved = self._map(lambda tensor: tensor.to(device))
        return replace(moved, order=None if self.order is None else self.order.to(device))

    def dense(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if self.levels:
            indices = one_in_a_byte(self.codes)
            values = torch.tensor(self.levels, dtype=torch.float32, device=indices.device)[indices.int()]
        elif self.is_float8:
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = self.codes.float().sub_(CODE_OFFSET)
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values = values.mul_(self.scales[..., None]).flatten(1)[:, : self.shape[-1]].to(dtype)
        return (values if self.order is None else values[:, self.order.argsort()]).reshape(self.shape)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Quantised":
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)


def in_groups(rows: torch.Tensor) -> torch.Tensor:
    """[rows, depth] -> [rows, groups, 32], padded with zeros."""
    extra = -rows.shape[-1] % GROUP
    return (functional.pad(rows, (0, extra)) if extra else rows).unflatten(-1, (-1, GROUP))


def two_in_a_byte(indices: torch.Tensor) -> torch.Tensor:
    """Of each eight, the first four take the low halves of four bytes, so one mask gives a dot product's operand."""
    pairs = indices.unflatten(-1, (-1, 2, 4))
    return (pairs[..., 0, :] | pairs[..., 1, :] << 4).flatten(-2)


def one_in_a_byte(codes: torch.Tensor) -> torch.Tensor:
    """Undoes `two_in_a_byte`."""
    pairs = codes.unflatten(-1, (-1, 1, 4))
    return torch.cat([pairs & 15, pairs >> 4], dim=-2).flatten(-3)
