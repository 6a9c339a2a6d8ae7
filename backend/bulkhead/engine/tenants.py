"""Each tenant's running and waiting sequences, and how a step's tokens are shared among tenants."""

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from bulkhead.engine.sequence import Sequence, by_age, by_size
from bulkhead.fairness.tenant import Tenant

_STARTING_USERS = 16
"""Of one key's users, about this many try to start a sequence in one step, however many there are."""


class TenantQueue:
    def __init__(self, tenant: Tenant, step: int) -> None:
        self.tenant = tenant
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        """By priority, then by arrival."""
        self.waiting_by_size: list[Sequence] = []
        self.last_step = step
        self.oldest_is_owed = False
        """Whether short prompts took all of its last share, as they may when that is a single token."""

    def enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=by_age)
        insort(self.waiting_by_size, sequence, key=by_size)

    def dequeue(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, by_age(sequence), key=by_age)]
        del self.waiting_by_size[bisect_left(self.waiting_by_size, by_size(sequence), key=by_size)]


def by_key(queues: Iterable[TenantQueue]) -> list[list[TenantQueue]]:
    keys = defaultdict(list)
    for queue in queues:
        keys[queue.tenant.key].append(queue)
    return list(keys.values())


def choose_starters(users: list[TenantQueue], can_start: Callable[[Sequence], object]) -> dict[TenantQueue, Sequence]:
    """Choose which of a key's users may start sequences in this step, each with its shortest waiting one.

    Those that run the least and have waited longest go first, and so do a few with the shortest requests.
    """
    shortest = {queue: first for queue in users if (first := next(filter(can_start, queue.waiting_by_size), None))}
    if len(shortest) <= _STARTING_USERS:
        return shortest
    neediest = heapq.nsmallest(_STARTING_USERS, shortest, key=lambda queue: (len(queue.running), queue.last_step))
    quickest = heapq.nsmallest(4, shortest, key=lambda queue: (bool(queue.running), shortest[queue].request_size))
    return {queue: shortest[queue] for queue in neediest + quickest}


@dataclass
class _Claim:
    """Of a key or a user on one step."""

    limit: int
    spend: Callable[[int], int]
    """Takes an allowance, and returns how much of it was spent."""


def smallest_share(total: int) -> int:
    """What a tenant may add to a step, however little the others want."""
    return math.ceil(total / 10)


def largest_share(total: int) -> int:
    """What a tenant may add to a step that others are in."""
    return math.ceil(total / 3)


def share_step(total: int, demands: Mapping[TenantQueue, int], spend: Callable[[TenantQueue, int], int]) -> None:
    """Share `total` tokens equally among keys, and a key's part among its users. `demands` are what each could use."""
    all_demands = sum(demands.values())

    def limit(own_demand: int) -> int:
        """A step takes as long for all who are in it, so a tenant adds no more to it than the others do."""
        if own_demand == all_demands:
            return total
        return min(max(all_demands - own_demand, smallest_share(total)), largest_share(total))

    def claim_of_key(users: list[TenantQueue]) -> _Claim:
        claims = [_Claim(limit(demands[user]), partial(spend, user)) for user in users]
        return _Claim(limit(sum(demands[user] for user in users)), partial(_share_out, claims))

    # Shares are rounded up, so the order matters: first those served longest ago, then those with the fewest places.
    keys = by_key(sorted(demands, key=lambda queue: (queue.last_step, len(queue.running))))
    keys.sort(key=lambda users: (users[-1].last_step, sum(len(user.running) for user in users)))
    _share_out(list(map(claim_of_key, keys)), total)


def _share_out(claims: list[_Claim], budget: int) -> int:
    """Max-min fair shares: what one claim leaves goes to the others. Returns what was spent."""
    left = budget
    while claims and left > 0:
        unsatisfied = []
        for index, claim in enumerate(claims):
            if left <= 0:
                break
            share = -(-left // (len(claims) - index))
            spent = claim.spend(min(share, claim.limit))
            claim.limit -= spent
            left -= spent
            if spent >= share:
                unsatisfied.append(claim)
        claims = unsatisfied
    return budget - left
