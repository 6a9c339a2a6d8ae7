"""Each tenant's running and waiting sequences, and the order in which tenants get their part of a step."""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from bulkhead.engine.sequence import Sequence, by_age, by_size

S = TypeVar("S", bound=Sequence)
T = TypeVar("T")

_ADMITTING_USERS = 16
"""Of one key's users, about this many try to start a sequence in one step, however many there are."""


class TenantQueue(Generic[S]):
    def __init__(self, step: int) -> None:
        self.running: list[S] = []
        self.waiting: list[S] = []
        """By priority, then by arrival."""
        self.waiting_by_size: list[S] = []
        self.last_step = step
        self.oldest_is_owed = False
        """Whether short prompts took all of its last share, as they may when that is a single token."""

    def enqueue(self, sequence: S) -> None:
        insort(self.waiting, sequence, key=by_age)
        insort(self.waiting_by_size, sequence, key=by_size)

    def dequeue(self, sequence: S) -> None:
        del self.waiting[bisect_left(self.waiting, by_age(sequence), key=by_age)]
        del self.waiting_by_size[bisect_left(self.waiting_by_size, by_size(sequence), key=by_size)]


def choose_admitting(users: Iterable[TenantQueue[S]]) -> set[TenantQueue[S]]:
    """Of one key's users: those that run the least and have waited longest, and those with the shortest requests."""
    ready = [
        (queue, first) for queue in users if (first := next((s for s in queue.waiting_by_size if s.runnable), None))
    ]
    if len(ready) > _ADMITTING_USERS:
        neediest = heapq.nsmallest(_ADMITTING_USERS, ready, key=lambda pair: (len(pair[0].running), pair[0].last_step))
        shortest = heapq.nsmallest(4, ready, key=lambda pair: (bool(pair[0].running), pair[1].request_size))
        ready = neediest + shortest
    return {queue for queue, _ in ready}


def in_turn(queues: Iterable[tuple[str, TenantQueue[S]]]) -> list[list[TenantQueue[S]]]:
    """The keys, and the users of each: first those served longest ago, then those with the fewest places."""
    keys = defaultdict(list)
    for key, queue in sorted(queues, key=lambda pair: (pair[1].last_step, len(pair[1].running))):
        keys[key].append(queue)
    return sorted(keys.values(), key=lambda users: (users[-1].last_step, sum(len(user.running) for user in users)))


def share_out(budget: int, claimants: list[T], serve: Callable[[T, int], int]) -> int:
    """Max-min fair shares: what one claimant leaves goes to the others. Like `serve`, it returns what was spent."""
    left = budget
    while claimants and left > 0:
        unsatisfied = []
        for index, claimant in enumerate(claimants):
            if left <= 0:
                break
            share = -(-left // (len(claimants) - index))
            spent = serve(claimant, share)
            left -= spent
            if spent >= share:
                unsatisfied.append(claimant)
        claimants = unsatisfied
    return budget - left
