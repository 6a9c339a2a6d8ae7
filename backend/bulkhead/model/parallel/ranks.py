"""A process's place among those that share a model, and what they do together."""

from dataclasses import dataclass

import torch
from torch import distributed


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009  # it is immutable

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def own_part(self, length: int) -> slice:
        return slice(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor := tensor.contiguous())
        return tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Side by side in the last dimension."""
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        distributed.all_gather(parts, tensor.contiguous())
        return torch.cat(parts, dim=-1)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From the first rank, in place."""
        if self.size > 1:
            distributed.broadcast(tensor, 0)

    def least(self, value: int) -> int:
        if self.size == 1:
            return value
        distributed.all_reduce(tensor := torch.tensor([value], device=self.device), distributed.ReduceOp.MIN)
        return int(tensor)


ALONE = Ranks()
