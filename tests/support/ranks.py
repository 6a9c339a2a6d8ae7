"""Ranks as threads of one process, which costs far less than a process for each."""

import queue
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch

from bulkhead.model.loading import load_runner, load_share
from bulkhead.model.parallel.pipeline import Stage
from bulkhead.model.parallel.ranks import Ranks


@dataclass(frozen=True)
class ThreadRanks(Ranks):
    barrier: threading.Barrier = None
    offered: dict = field(default_factory=dict)
    """Both are of its stage."""
    mail: dict = None
    """By the number of the rank that receives."""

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

    def send_on(self, tensor):
        self.mail[self.number - self.size].put(tensor)
        return SimpleNamespace(wait=lambda: None)

    def receive_into(self, tensor):
        tensor.copy_(self.mail[self.number].get(timeout=30))


class ThreadedRunner:
    """With several stages it is a `Pipeline`, whose `forward` also works without `send_ahead`."""

    def __init__(self, settings, size=2, stages=1):
        mail, self.shares = {number: queue.SimpleQueue() for number in range(size * stages)}, []
        for stage in reversed(range(stages)):
            first = ThreadRanks(0, size, stage=stage, stages=stages, barrier=threading.Barrier(size), mail=mail)
            self.shares += [load_share(settings, replace(first, rank=rank)) for rank in range(size)]
        self._runners = [load_runner(settings, architecture=share) for share in self.shares]
        self._stages = [Stage(*each, torch.float32) for each in zip(self._runners, self.shares, strict=True)]
        self._threads = [ThreadPoolExecutor(1) for _ in self.shares]
        self._sent = deque()
        self.capacity, self.tower = replace(self._runners[0].capacity, stages=stages), None
        self.most_in_flight = 0

    def send_ahead(self, copies, batch):
        def follow(runner, stage):
            for copy in copies:
                runner.copy_block(*copy)
            stage.hand_on(batch, stage.run(batch.without_outputs(), stage.receive(batch)))

        followers = list(zip(self._threads, self._runners, self._stages, strict=True))[1:]
        self._sent.append([thread.submit(follow, runner, stage) for thread, runner, stage in followers])
        self.most_in_flight = max(self.most_in_flight, len(self._sent))

    def copy_block(self, source, target):
        for runner in self._runners if self.capacity.stages == 1 else self._runners[:1]:
            runner.copy_block(source, target)

    def forward(self, batch):
        if not self._sent:
            self.send_ahead([], batch)
        try:
            return self._stages[0].run(batch, self._stages[0].receive(batch))
        finally:
            for follower in self._sent.popleft():
                follower.result()
