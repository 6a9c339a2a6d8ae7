"""Which sequences run: their places and blocks, and preemption."""

import itertools
from collections.abc import Mapping
from typing import Generic, TypeVar

from bulkhead.engine import preemption
from bulkhead.engine.images import ImageEncoder
from bulkhead.engine.kv_cache import KVCacheManager, Prefix
from bulkhead.engine.sequence import EXPECTED_TOKENS, MaskState, Sequence
from bulkhead.engine.tenants import TenantQueue
from bulkhead.engine.token_budget import TokenBudget
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.batch import Span
from bulkhead.model.runner import Capacity
from bulkhead.protocol.prompt import BLOCK_SIZE

S = TypeVar("S", bound=Sequence)
StepPlan = dict[S, Span]

MAX_SETBACKS = 32
"""A sequence that has lost blocks to others this often takes them from anyone, and keeps them until it ends."""


class Scheduler(Generic[S]):
    """Tenants share the places and the blocks. Within a tenant, half of the places may go to short requests."""

    def __init__(
        self, capacity: Capacity, prefix_caching: bool = True, lookahead: int = 0, images: ImageEncoder | None = None
    ) -> None:
        """`lookahead`: how many more positions to reserve, where there is room, for a draft model to write to."""
        self.cache = KVCacheManager(capacity, prefix_caching)
        self.running: list[S] = []
        self.num_waiting = 0
        self.preemptions = 0
        self.images = images
        self.tower_tokens: Mapping[S, int] = {}
        """As in `TokenBudget`, for the step that was scheduled last."""
        self._capacity = capacity
        self._lookahead = lookahead
        self._tenants: dict[Tenant, TenantQueue[S]] = {}
        self._arrivals = itertools.count()
        self._step = 0
        self._admitted: set[S] = set()
        """In this step."""
        self._short_of_blocks: dict[S, None] = {}
        self._protected: S | None = None

    def add(self, sequence: S) -> None:
        sequence.arrival = next(self._arrivals)
        if sequence.tenant not in self._tenants:
            self._tenants[sequence.tenant] = TenantQueue(self._step)
        self._enqueue(sequence)

    def remove(self, sequence: S) -> None:
        queue = self._tenants[sequence.tenant]
        if sequence.is_running:
            self._stop_running(sequence)
        else:
            self._dequeue(sequence)
        if not queue.running and not queue.waiting:
            del self._tenants[sequence.tenant]

    def preempt(self, sequence: S) -> None:
        """Its full blocks stay in the prefix cache for as long as nobody needs the memory."""
        self._stop_running(sequence)
        self._enqueue(sequence)
        self.preemptions += 1

    def rewind(self, sequence: S) -> None:
        """After its last tokens were taken back. The token before them is computed again, for its logits."""
        del sequence.hashes[len(sequence.tokens) // BLOCK_SIZE :]
        if not self.cache.rewind(sequence):
            self.preempt(sequence)

    def schedule(self, max_tokens: int) -> StepPlan[S]:
        self._step += 1
        self.cache.copies = []
        self._grow_running()
        if self.images:
            self.images.keep_for(self.running)
        budget: TokenBudget[S] = TokenBudget(max_tokens, self._capacity, self._step, self._admit, self.images)
        granted, self.tower_tokens = budget.spend(self._tenants), budget.tower_tokens
        self._admitted.clear()
        span = self._span_with_rope if self._capacity.rope_scaling else self.cache.span
        return {sequence: span(sequence, count, self._lookahead) for sequence, count in granted.items()}

    def _grow_running(self) -> None:
        """Give each running sequence the blocks for its tokens. Running ahead is not worth a preemption."""
        ahead = [sequence for sequence in self.running if sequence.in_flight]
        for sequence in [sequence for sequence in self.running if not sequence.in_flight]:
            sequence.skips_step = False
            if sequence.is_running and self._follow_rope(sequence):
                self.preempt(sequence)
            while sequence.is_running and not self.cache.grow(sequence):
                self._preempt_for_blocks(preemption.for_any(self._preemptible()) or sequence)
        for sequence in ahead:
            if sequence.in_flight:
                sequence.skips_step = not (sequence.can_run_ahead and self.cache.grow_ahead(sequence))

    def _admit(self, sequence: S, overtaking: bool, underway: set[bytes]) -> list[S] | None:
        """As `token_budget.Admit`."""
        if overtaking and len(self.running) + 1 >= self._capacity.sequences and not self._may_overtake(sequence):
            return None
        self._follow_rope(sequence)
        prefix = self.cache.find_prefix(sequence)
        if not underway.isdisjoint(sequence.hashes[prefix.length : (len(sequence.tokens) - 1) // BLOCK_SIZE]):
            return []
        short_of_blocks = not self.cache.has_room(prefix)
        victims = self._victims(sequence, prefix, overtaking)
        if victims is None:
            if short_of_blocks:
                self._short_of_blocks[sequence] = None
            return None
        for victim in victims:
            (self._preempt_for_blocks if short_of_blocks else self.preempt)(victim)
        if self._protected is None and sequence.setbacks >= MAX_SETBACKS:
            self._protected = sequence
        sequence.overtook = overtaking
        self._start_running(sequence, prefix)
        return victims

    def _victims(self, claimant: S, prefix: Prefix, overtaking: bool) -> list[S] | None:
        """Those whose preemption gives `claimant` a place and its blocks; None if the rules do not allow enough."""
        victims: list[S] = []
        while True:
            needs_blocks = not self.cache.has_room(prefix, victims)
            if not needs_blocks and len(self.running) - len(victims) < self._capacity.sequences:
                return victims
            running = [sequence for sequence in self.running if sequence not in victims]
            candidates = [sequence for sequence in self._preemptible() if sequence not in victims]
            if claimant.setbacks >= MAX_SETBACKS and self._protected is None:
                victim = preemption.for_any(candidates)
            elif needs_blocks:
                expected = self.cache.blocks_needed(len(claimant.tokens) + min(claimant.room, EXPECTED_TOKENS))
                victim = preemption.for_blocks(claimant, expected, running, candidates)
            else:
                victim = preemption.for_place(claimant, running, candidates)
            if not victim and overtaking:
                victim = preemption.for_short(claimant, set(self._peers(claimant)) & set(candidates), needs_blocks)
            if not victim:
                return None
            victims.append(victim)

    def _preemptible(self) -> list[S]:
        return [
            sequence
            for sequence in self.running
            if sequence not in self._admitted
            and (sequence is not self._protected or sequence.mask_state is MaskState.STALLED)
        ]

    def _peers(self, sequence: S) -> list[S]:
        own = self._tenants[sequence.tenant].running
        return own or [other for other in self.running if other.tenant.key == sequence.tenant.key]

    def _may_overtake(self, sequence: S) -> bool:
        """When places are scarce, half of them stay with the oldest requests, so that none of those is starved."""
        peers = self._peers(sequence)
        return 2 * (1 + sum(peer.overtook for peer in peers)) <= len(peers)

    def _preempt_for_blocks(self, sequence: S) -> None:
        if sequence.mask_state is not MaskState.STALLED:
            sequence.setbacks += 1
        self.preempt(sequence)

    def _start_running(self, sequence: S, prefix: Prefix) -> None:
        self._dequeue(sequence)
        self.running.append(sequence)
        self._tenants[sequence.tenant].running.append(sequence)
        self._admitted.add(sequence)
        self.cache.start(sequence, prefix)
        if sequence.cached is None:
            sequence.cached = sequence.computed
            sequence.timeline.end("queue")
        for other in self._short_of_blocks:
            if other.tenant != sequence.tenant or (other.priority, other.arrival) < (
                sequence.priority,
                sequence.arrival,
            ):
                other.setbacks += 1

    def _stop_running(self, sequence: S) -> None:
        self.running.remove(sequence)
        self._tenants[sequence.tenant].running.remove(sequence)
        self.cache.release(sequence)
        sequence.features, sequence.encoding, sequence.skips_step = {}, None, False
        if sequence is self._protected:
            self._protected, sequence.setbacks = None, 0

    def _enqueue(self, sequence: S) -> None:
        self._tenants[sequence.tenant].enqueue(sequence)
        self.num_waiting += 1

    def _dequeue(self, sequence: S) -> None:
        self._tenants[sequence.tenant].dequeue(sequence)
        self._short_of_blocks.pop(sequence, None)
        self.num_waiting -= 1

    def _span_with_rope(self, sequence: S, count: int, lookahead: int) -> Span:
        rope = self._capacity.rope_scaling
        if rope and rope.kind == "longrope" and not sequence.rope_length:  # no draft crosses the threshold
            count = min(count, rope.threshold - sequence.computed)
        return self.cache.span(sequence, count, lookahead)._replace(rope_length=sequence.rope_length)

    def _follow_rope(self, sequence: S) -> bool:
        """Whether its length has changed its RoPE. Then its keys are void, and it shares only with those like it."""
        rope = self._capacity.rope_scaling
        length = rope.length_of(len(sequence.prompt.token_ids), len(sequence.tokens)) if rope else 0
        if length == sequence.rope_length:
            return False
        sequence.rope_length, sequence.hashes = length, []
        return True
