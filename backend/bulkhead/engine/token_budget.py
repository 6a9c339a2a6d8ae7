"""Spends one step's tokens: within each tenant's share, on decodes, drafts, prefill chunks and images."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import compress, takewhile
from operator import attrgetter

import numpy as np

from bulkhead.engine.images import ImageEncoder, to_end_of_image_run
from bulkhead.engine.kv_cache import KVCacheManager
from bulkhead.engine.sequence import Sequence, by_age, by_size, slots_of
from bulkhead.engine.tenants import TenantQueue, by_key, choose_starters, largest_share, share_step
from bulkhead.model.batch import Ints

_request_size = attrgetter("request_size")
_scores = attrgetter("scores")


@dataclass
class Started:
    preempted: list[Sequence]


class NoRoom:
    """There is no place or there are no blocks for it, so none behind it in the queue starts either."""


class AwaitsPrefix:
    """Another sequence computes its next block in this step. It waits, and then shares that block."""


TryStart = Callable[[Sequence, bool, set[bytes]], Started | NoRoom | AwaitsPrefix]
"""Takes a waiting sequence, whether it would overtake older ones, and the hashes of the blocks being computed."""


def whole_decodes(cache: KVCacheManager, slots: Ints, allowance: int) -> Ints | None:
    """Each sequence's token and draft, if all are decoding and `allowance` covers them, as it mostly does."""
    state = cache.slots
    lengths = 1 + state.unscheduled_draft(slots)
    costs = _token_costs(cache, slots) + state.sampling_cost[slots]
    return lengths if (state.pending(slots) == 1).all() and costs @ lengths <= allowance else None


def _token_costs(cache: KVCacheManager, slots: Ints) -> Ints:
    """The budget bounds a step's duration, so a token deep in a long context counts for several."""
    attention_tokens = cache.capacity.attention_tokens
    return (cache.slots.computed[slots] + 3 * attention_tokens // 2) // attention_tokens


def _scoring_cost(cache: KVCacheManager) -> int:
    """What a token adds whose logits are needed. A step then has about as many logits as when all sequences sample."""
    return min(8, max(1, cache.capacity.batch_tokens // cache.capacity.sequences - 1))


class TokenBudget:
    def __init__(
        self, total: int, step: int, cache: KVCacheManager, images: ImageEncoder | None, try_start: TryStart
    ) -> None:
        self.granted: dict[Sequence, int] = {}
        """How many tokens each sequence runs, its draft included."""
        self.tower_tokens: Counter[Sequence] = Counter()
        """What each sequence spends on the image that it waits for."""
        self._total = total
        self._step = step
        self._cache = cache
        self._slots = cache.slots
        self._images = images
        self._try_start = try_start
        # Of the sequences that can run in this step:
        self._costs: dict[Sequence, int] = {}
        """What one token of each costs."""
        self._pending: dict[Sequence, int] = {}
        """Only of those in prefill. The others have one token pending."""
        self._drafts: dict[Sequence, int] = {}
        """The lengths, only of those that have a draft."""
        self._underway: set[bytes] = set()
        self._may_start: dict[TenantQueue, Sequence] = {}
        self._largest_of_key: dict[str, int] = {}
        """The size of the largest request that each key is running."""

    def spend(self, runnable: list[Sequence], queues: Collection[TenantQueue]) -> None:
        """`runnable` are the running sequences that can join this step."""
        self._measure(runnable)
        for users in by_key(queues):
            if starters := choose_starters(users, self._has_mask):
                self._may_start |= starters
                sizes = (sequence.request_size for user in users for sequence in user.running)
                self._largest_of_key[users[0].tenant.key] = max(sizes, default=0)
        for sequence in self._prefills_in_flight(runnable) if self._may_start else ():
            self._note_next_block(sequence)
        demands = {queue: demand for queue in queues if (demand := self._demand(queue))}
        total = self._limit_alone(runnable) if len(demands) == 1 else self._total
        share_step(total, demands, self._serve)

    def _measure(self, sequences: list[Sequence]) -> None:
        slots = slots_of(sequences)
        pending, drafts = self._slots.pending(slots), self._slots.unscheduled_draft(slots)
        costs = _token_costs(self._cache, slots) + np.where(pending == 1, self._slots.sampling_cost[slots], 0)
        self._costs.update(zip(sequences, costs.tolist(), strict=True))
        for sequence in filter(_scores, sequences):
            reach = self._slots.scheduled[sequence.slot] + self._total
            if sequence.next_scored is not None and sequence.next_scored < reach:
                self._costs[sequence] += _scoring_cost(self._cache)
        self._pending.update({sequences[index]: pending.item(index) for index in np.flatnonzero(pending > 1).tolist()})
        self._drafts.update({sequences[index]: drafts.item(index) for index in np.flatnonzero(drafts).tolist()})

    def _prefills_in_flight(self, sequences: list[Sequence]) -> Iterable[Sequence]:
        slots = slots_of(sequences)
        in_prefill = self._slots.length[slots] - self._slots.computed[slots] > 1
        return compress(sequences, (in_prefill & self._slots.in_flight(slots)).tolist())

    def _has_mask(self, sequence: Sequence) -> bool:
        return bool(self._slots.has_mask_in_time(sequence.slot))

    def _demand(self, queue: TenantQueue) -> int:
        """The tokens that its running sequences could use, and those of the sequence that may start now."""
        demand = sum([self._pending.get(sequence, 1) for sequence in queue.running if sequence in self._costs])
        if first := self._may_start.get(queue):
            demand += self._slots.length.item(first.slot)
        return demand

    def _limit_alone(self, runnable: list[Sequence]) -> int:
        """Clients that give no name are one tenant, so beside a far smaller request the rest gets a third of a step."""
        sizes = list(map(_request_size, runnable))
        far_smaller = max(sizes, default=0) // 4
        if not sizes or min(sizes) > far_smaller:
            return self._total
        small = (sequence for sequence in runnable if sequence.request_size <= far_smaller)
        wanted = sum(self._pending.get(sequence, 1) + self._drafts.get(sequence, 0) for sequence in small)
        return min(self._total, largest_share(self._total) + wanted)

    def _serve(self, queue: TenantQueue, allowance: int) -> int:
        """Decodes come first, so a long prompt cannot freeze a stream. They leave prompts a quarter of the tokens."""
        if queue in self._may_start or not self._pending.keys().isdisjoint(queue.running):
            spent = self._decode(queue, allowance - allowance // 4)
            spent += self._prefill(queue, allowance - spent)
            spent += self._decode(queue, allowance - spent)
        else:
            spent = self._decode(queue, allowance)
        if spent:
            queue.last_step = self._step
        return spent

    def _decode(self, queue: TenantQueue, allowance: int) -> int:
        decoding = [sequence for sequence in queue.running if sequence in self._costs and sequence not in self._pending]
        unserved = [sequence for sequence in decoding if sequence not in self.granted]
        if (spent := sum(map(self._costs.__getitem__, unserved))) <= allowance:
            self.granted.update(dict.fromkeys(unserved, 1))
        else:
            spent = self._decode_in_turns(unserved, allowance)
        for sequence in filter(self._drafts.__contains__, decoding):
            spent += self._grant(sequence, 1 + self._drafts[sequence], allowance - spent)
        return spent

    def _decode_in_turns(self, unserved: list[Sequence], allowance: int) -> int:
        """Half goes to the shortest requests, and all take turns."""
        unserved.sort(key=lambda sequence: (sequence.priority, self._slots.last_step.item(sequence.slot)))
        spent, largest = 0, max(map(_request_size, unserved), default=0)
        for sequence in _short_ones(sorted(unserved, key=by_size), largest):
            spent += self._grant(sequence, 1, allowance // 2 - spent)
        for sequence in unserved:
            spent += self._grant(sequence, 1, allowance - spent)
        return spent

    def _prefill(self, queue: TenantQueue, allowance: int) -> int:
        """Short requests get up to half, and the oldest the rest. Each takes what the other leaves."""
        half = allowance // 2 if queue.oldest_is_owed else -(-allowance // 2)
        spent = self._prefill_shortest(queue, half)
        if allowance > 0:
            queue.oldest_is_owed = spent >= allowance
        spent += self._fill(self._prompts(queue, queue.waiting, by_age), allowance - spent, overtaking=False)
        return spent + self._prefill_shortest(queue, allowance - spent)

    def _prefill_shortest(self, queue: TenantQueue, allowance: int) -> int:
        """Those that are short beside the tenant's running and oldest waiting requests, or else beside its key's."""
        sizes = list(map(_request_size, (*queue.running, *queue.waiting[:1])))
        if not queue.running:
            sizes.append(self._largest_of_key.get(queue.tenant.key, 0))
        prompts = self._prompts(queue, queue.waiting_by_size, by_size)
        return self._fill(_short_ones(prompts, max(sizes)), allowance, overtaking=True)

    def _prompts(
        self, queue: TenantQueue, waiting: list[Sequence], order: Callable[[Sequence], tuple[int, ...]]
    ) -> Iterable[Sequence]:
        """Those that have begun and those that may, in `order`."""
        begun = sorted(filter(self._pending.__contains__, queue.running), key=order)
        if queue not in self._may_start:
            return begun
        return heapq.merge(begun, filter(self._has_mask, waiting.copy()), key=order)

    def _fill(self, prompts: Iterable[Sequence], allowance: int, overtaking: bool) -> int:
        spent, has_room = 0, True
        for sequence in prompts:
            if spent >= allowance:
                break
            if sequence not in self._costs and has_room:
                match self._try_start(sequence, overtaking, self._underway):
                    case Started(preempted):
                        self._forget(preempted)
                        self._measure([sequence])
                    case NoRoom():
                        has_room = False
            if sequence in self._costs:
                spent += self._grant_prompt(sequence, allowance - spent)
                self._note_next_block(sequence)
        return spent

    def _forget(self, preempted: list[Sequence]) -> None:
        for sequence in preempted:
            for table in (self.granted, self.tower_tokens, self._costs, self._pending, self._drafts):
                table.pop(sequence, None)

    def _note_next_block(self, sequence: Sequence) -> None:
        if digest := self._cache.next_hash(sequence):
            self._underway.add(digest)

    def _grant_prompt(self, sequence: Sequence, allowance: int) -> int:
        """Its tokens up to an image that is not encoded yet. The vision tower gets what they leave."""
        computed, position = self._slots.computed.item(sequence.slot), self._slots.scheduled.item(sequence.slot)
        missing = self._images.first_missing(sequence, computed) if self._images else None
        if not missing:
            return self._grant(sequence, self._pending.get(sequence, 1) + self._drafts.get(sequence, 0), allowance)
        spent = self._grant(sequence, missing.start - position, allowance)
        if spent < allowance and missing.awaits_tower:
            self.tower_tokens[sequence] += allowance - spent
            return allowance
        return spent

    def _grant(self, sequence: Sequence, wanted: int, allowance: int) -> int:
        """Raise its tokens towards `wanted`, and return the cost. The last token or image may exceed the allowance."""
        granted, cost = self.granted.get(sequence, 0), self._costs[sequence]
        if allowance <= 0 or granted >= wanted:
            return 0
        total = min(wanted, granted + -(-allowance // cost))
        if self._cache.capacity.bidirectional_tokens:
            position = self._slots.scheduled.item(sequence.slot)
            total = to_end_of_image_run(sequence, position + total) - position
        self.granted[sequence] = total
        return (total - granted) * cost


def _short_ones(by_size: Iterable[Sequence], largest: int) -> Iterable[Sequence]:
    return takewhile(lambda sequence: sequence.is_short_beside(largest), by_size)
