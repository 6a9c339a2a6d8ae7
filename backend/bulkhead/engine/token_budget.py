"""Spends one step's tokens: equally among tenants, and within each on decodes, drafts, prefill chunks and images."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, takewhile
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

from bulkhead.engine.images import ImageEncoder
from bulkhead.engine.sequence import Sequence, by_age, by_size
from bulkhead.engine.tenants import TenantQueue, choose_admitting, in_turn, share_out
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.runner import Capacity

S = TypeVar("S", bound=Sequence)
_request_size = attrgetter("request_size")


class Admit(Protocol[S]):
    def __call__(self, sequence: S, overtaking: bool, underway: set[bytes]) -> list[S] | None:
        """Start a waiting sequence, and return those that it preempted; or return None, if there is no room for it.

        If a block that it needs is `underway` in this step, it is left waiting, so that it can share that block.
        """


class _Runnable(NamedTuple, Generic[S]):
    decoding: list[S]
    prefilling: list[S]


class TokenBudget(Generic[S]):
    """The budget bounds a step's duration, so a token deep in a long context counts for several."""

    def __init__(self, total: int, capacity: Capacity, step: int, admit: Admit[S], images: ImageEncoder | None) -> None:
        self.tower_tokens: Counter[S] = Counter()
        """What each sequence spends on the image that it waits for."""
        self._total = total
        self._attention_tokens = capacity.attention_tokens
        self._whole_runs = bool(capacity.bidirectional_tokens)
        self._images = images
        self._step = step
        self._admit = admit
        self._granted: dict[S, int] = {}
        self._underway: set[bytes] = set()
        self._admitting: set[TenantQueue[S]] = set()
        self._largest: dict[TenantQueue[S], int] = {}
        """For each user, the size of the largest request that its key is running."""
        self._runnable: dict[TenantQueue[S], _Runnable[S]] = {}
        """Kept until an admission changes who is running."""

    def spend(self, tenants: Mapping[Tenant, TenantQueue[S]]) -> dict[S, int]:
        """How many tokens each sequence runs, its draft included."""
        keys = defaultdict(list)
        for tenant, queue in tenants.items():
            keys[tenant.key].append(queue)
        for users in keys.values():
            self._admitting |= (admitting := choose_admitting(users))
            largest = max(map(_request_size, chain.from_iterable(user.running for user in users)), default=0)
            self._largest |= dict.fromkeys(admitting, largest)
        self._underway.update(  # by the step in flight
            digest
            for queue in (tenants.values() if self._admitting else ())
            for sequence in queue.running
            if sequence.in_flight and (digest := sequence.next_hash(sequence.computed))
        )
        busy = {tenant for tenant, queue in tenants.items() if any(self._runnable_of(queue))}
        turns = in_turn((t.key, queue) for t, queue in tenants.items() if t in busy or queue in self._admitting)

        third = -(-self._total // 3)
        demands = {tenants[tenant]: self._demand(tenants[tenant]) for tenant in tenants if len(tenants) > 1}
        key_demands = {key: sum(demands.get(user, 0) for user in users) for key, users in keys.items()}
        key_of = {queue: tenant.key for tenant, queue in tenants.items()}
        all_demands = sum(demands.values())
        spent: Counter[TenantQueue[S]] = Counter()

        def limit_beside(others: int) -> int:
            """A step takes as long for all who are in it, so a tenant adds no more to it than the others do."""
            return min(max(others, -(-self._total // 10)), third)

        def serve_user(queue: TenantQueue[S], share: int) -> int:
            others = all_demands - demands.get(queue, 0)
            limit = limit_beside(others) if others else self._limit_alone(queue, third)
            spent[queue] += (cost := self._serve(queue, min(share, limit - spent[queue])))
            return cost

        def serve_key(users: list[TenantQueue[S]], share: int) -> int:
            others = all_demands - key_demands[key_of[users[0]]]
            key_limit = limit_beside(others) if others else self._total
            return share_out(min(share, key_limit - sum(spent[user] for user in users)), users, serve_user)

        share_out(self._total, turns, serve_key)
        return self._granted

    def _demand(self, queue: TenantQueue[S]) -> int:
        """The tokens that its running sequences could use, and the one that may start now."""
        starting = queue.waiting_by_size[:1] if queue in self._admitting else ()
        return sum(each.pending for each in chain(*self._runnable_of(queue), starting))

    def _limit_alone(self, queue: TenantQueue[S], third: int) -> int:
        """Clients that give no name are one tenant, so a far smaller request counts as a neighbour too."""
        running = sorted(chain(*self._runnable_of(queue)), key=_request_size)
        largest = running[-1].request_size if running else 0
        small = sum(each.pending + len(each.next_draft) for each in _short_ones(running, largest // 2))
        return third + small if small else self._total

    def _runnable_of(self, queue: TenantQueue[S]) -> _Runnable[S]:
        if queue not in self._runnable:
            decoding, prefilling = self._runnable[queue] = _Runnable([], [])
            for sequence in queue.running:
                if sequence.runnable:
                    (decoding if sequence.is_decoding else prefilling).append(sequence)
        return self._runnable[queue]

    def _serve(self, queue: TenantQueue[S], allowance: int) -> int:
        """Decodes come first, so a long prompt cannot freeze a stream. They leave prompts a quarter of the tokens."""
        spent = self._decode(queue, allowance - allowance // 4)
        if queue.waiting or self._runnable_of(queue).prefilling:
            spent += self._prefill(queue, allowance - spent)
        spent += self._decode(queue, allowance - spent)
        if spent:
            queue.last_step = self._step
        return spent

    def _decode(self, queue: TenantQueue[S], allowance: int) -> int:
        decoding = self._runnable_of(queue).decoding
        unserved = [sequence for sequence in decoding if sequence not in self._granted]
        if (spent := self._decoding_cost(unserved)) <= allowance:
            self._granted.update(dict.fromkeys(unserved, 1))
            for sequence in unserved:
                sequence.last_step = self._step
        else:
            spent = self._decode_in_turns(unserved, allowance)
        for sequence in [sequence for sequence in decoding if sequence.draft]:
            spent += self._grant(sequence, 1 + len(sequence.next_draft), allowance - spent)
        return spent

    def _decode_in_turns(self, unserved: list[S], allowance: int) -> int:
        """Half goes to the shortest requests, and all take turns."""
        unserved.sort(key=lambda sequence: (sequence.priority, sequence.last_step))
        spent, largest = 0, max(map(_request_size, unserved), default=0)
        for sequence in _short_ones(sorted(unserved, key=by_size), largest):
            spent += self._grant(sequence, 1, allowance // 2 - spent)
        for sequence in unserved:
            spent += self._grant(sequence, 1, allowance - spent)
        return spent

    def _prefill(self, queue: TenantQueue[S], allowance: int) -> int:
        """Short requests get up to half, and the oldest the rest. Each takes what the other leaves."""
        half = allowance // 2 if queue.oldest_is_owed else -(-allowance // 2)
        spent = self._prefill_shortest(queue, half)
        if allowance > 0:
            queue.oldest_is_owed = spent >= allowance
        spent += self._fill(self._prompts(queue, queue.waiting, by_age), allowance - spent, overtaking=False)
        return spent + self._prefill_shortest(queue, allowance - spent)

    def _prefill_shortest(self, queue: TenantQueue[S], allowance: int) -> int:
        sizes = list(map(_request_size, (*queue.running, *queue.waiting[:1])))
        largest = max(sizes) if queue.running else max([*sizes, self._largest.get(queue, 0)])
        prompts = self._prompts(queue, queue.waiting_by_size, by_size)
        return self._fill(_short_ones(prompts, largest), allowance, overtaking=True)

    def _prompts(self, queue: TenantQueue[S], waiting: list[S], order: Callable[[S], tuple[int, ...]]) -> Iterable[S]:
        begun = sorted(self._runnable_of(queue).prefilling, key=order)
        merged = heapq.merge(begun, waiting.copy(), key=order) if queue in self._admitting else begun
        return (sequence for sequence in merged if sequence.runnable)

    def _fill(self, prompts: Iterable[S], allowance: int, overtaking: bool) -> int:
        """Once a waiting sequence finds no room, none after it is admitted."""
        spent, has_room = 0, True
        for sequence in prompts:
            if spent >= allowance:
                break
            if not sequence.is_running and has_room:
                preempted = self._admit(sequence, overtaking, self._underway)
                has_room = preempted is not None
                if sequence.is_running:
                    self._runnable.clear()
                for victim in preempted or ():
                    self._granted.pop(victim, None)
                    self.tower_tokens.pop(victim, None)
            if sequence.is_running:
                spent += self._grant_prompt(sequence, allowance - spent)
                if digest := sequence.next_hash(sequence.computed):
                    self._underway.add(digest)
        return spent

    def _grant_prompt(self, sequence: S, allowance: int) -> int:
        """Its tokens up to an image that is not encoded yet. The vision tower gets what they leave."""
        if self._images and sequence.prompt.images:
            self._images.supply(sequence)
        if (ready := sequence.tokens_before_tower) is None:
            return self._grant(sequence, sequence.pending + len(sequence.next_draft), allowance)
        spent = self._grant(sequence, ready, allowance)
        if spent < allowance and sequence.encoding and sequence.encoding.is_prepared:
            self.tower_tokens[sequence] += allowance - spent
            return allowance
        return spent

    def _grant(self, sequence: S, wanted: int, allowance: int) -> int:
        """Raise its tokens towards `wanted`, and return the cost. The last token or image may exceed the allowance."""
        granted = self._granted.get(sequence, 0)
        if allowance <= 0 or granted >= wanted:
            return 0
        cost = self._cost(sequence)
        count = min(wanted - granted, -(-allowance // cost))
        if self._whole_runs:
            count = sequence.to_end_of_run(granted + count) - granted
        self._granted[sequence] = granted + count
        sequence.last_step = self._step
        return count * cost

    def _cost(self, sequence: S) -> int:
        """Of one more token."""
        return self._decoding_cost([sequence]) - (0 if sequence.is_decoding else sequence.sampling_cost)

    def _decoding_cost(self, sequences: list[S]) -> int:
        whole, half = self._attention_tokens, self._attention_tokens // 2
        return sum([1 + (each.computed + half) // whole + each.sampling_cost for each in sequences])


def _short_ones(by_size: Iterable[S], largest: int) -> Iterable[S]:
    return takewhile(lambda sequence: sequence.is_short_beside(largest), by_size)
