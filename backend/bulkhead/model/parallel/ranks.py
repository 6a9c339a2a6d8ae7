"""A process's place among those that share a model, and what they do together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import distributed


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls, in the same order.

    The leader has the number 0. It is the first rank of the last stage, since it samples.
    """

    rank: int = 0
    """Among the `size` that share this stage's layers."""
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009  # it is immutable
    stage: int = 0
    stages: int = 1
    machines: int = 1
    group: Any = None
    """torch.distributed's for this stage, once the process has joined."""
    before_leaving: list[Callable[[], None]] = field(default_factory=list, compare=False)
    """These free whatever would keep the group from being torn down."""

    @property
    def world_size(self) -> int:
        return self.size * self.stages

    @property
    def on_machine(self) -> int:
        return self.world_size // self.machines

    @property
    def number(self) -> int:
        return (self.stages - 1 - self.stage) * self.size + self.rank

    @property
    def is_first(self) -> bool:
        """Within its stage."""
        return self.rank == 0

    @property
    def is_leader(self) -> bool:
        return self.number == 0

    @property
    def in_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    def own_part(self, length: int) -> slice:
        return slice(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor := tensor.contiguous(), group=self.group)
        return tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Side by side in the last dimension."""
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        distributed.all_gather(parts, tensor.contiguous(), self.group)
        return torch.cat(parts, dim=-1)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From the stage's first rank, in place."""
        if self.size > 1:
            distributed.broadcast(tensor, self.number - self.rank, self.group)

    def least(self, value: int) -> int:
        """Over all stages."""
        if self.group is None:
            return value
        distributed.all_reduce(tensor := torch.tensor([value], device=self.device), distributed.ReduceOp.MIN)
        return int(tensor)

    def send_on(self, tensor: torch.Tensor) -> Any:
        """To this rank's counterpart in the next stage. The result's `wait` returns once it has gone."""
        return distributed.isend(tensor, self.number - self.size)

    def receive_into(self, tensor: torch.Tensor) -> None:
        """From its counterpart in the stage before."""
        distributed.recv(tensor, self.number + self.size)


ALONE = Ranks()
