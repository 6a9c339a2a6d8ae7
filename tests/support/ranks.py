"""Ranks as threads of one process, which costs far less than a process for each."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch

from bulkhead.model.loading import load_runner, load_share
from bulkhead.model.parallel.ranks import Ranks


@dataclass(frozen=True)
class ThreadRanks(Ranks):
    barrier: threading.Barrier = None
    offered: dict = field(default_factory=dict)

    def _exchange(self, tensor):
        self.offered[self.rank] = tensor
        self.barrier.wait(30)
        parts = [self.offered[rank].clone() for rank in range(self.size)]
        self.barrier.wait(30)
        return parts

    def sum(self, tensor):
        return sum(self._exchange(tensor))

    def gather(self, tensor):
        return torch.cat(self._exchange(tensor), dim=-1)

    def broadcast(self, tensor):
        tensor.copy_(self._exchange(tensor)[0])


class ThreadedRunner:
    def __init__(self, settings, size=2):
        first = ThreadRanks(0, size, barrier=threading.Barrier(size))
        self.shares = [load_share(settings, replace(first, rank=rank)) for rank in range(size)]
        self._runners = [load_runner(settings, architecture=share) for share in self.shares]
        self.capacity, self.tower = self._runners[0].capacity, None

    def copy_block(self, source, target):
        for runner in self._runners:
            runner.copy_block(source, target)

    def forward(self, batch):
        with ThreadPoolExecutor() as pool:
            others = [pool.submit(runner.forward, batch.without_outputs()) for runner in self._runners[1:]]
            future = self._runners[0].forward(batch)
            for other in others:
                other.result()
        return future
