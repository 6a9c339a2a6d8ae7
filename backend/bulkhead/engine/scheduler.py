"""Which sequences run: their places and blocks, the prefix cache, and preemption."""

import itertools
from dataclasses import dataclass
from typing import Generic, TypeVar

from bulkhead.engine import preemption
from bulkhead.engine.blocks import BlockContent, BlockPool
from bulkhead.engine.sequence import MaskState, Sequence
from bulkhead.engine.tenants import TenantQueue
from bulkhead.engine.token_budget import TokenBudget
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.batch import Span
from bulkhead.protocol.prompt import BLOCK_SIZE

S = TypeVar("S", bound=Sequence)
StepPlan = dict[S, Span]

MAX_SETBACKS = 32
"""A sequence that has lost blocks to others this often takes them from anyone, and keeps them until it ends."""


@dataclass(frozen=True)
class SchedulerConfig:
    blocks: int
    max_running: int
    prefix_caching: bool = True
    lookahead: int = 0
    """How many more positions to reserve, where there is room, for a draft model to write to."""
    attention_tokens: int = 1 << 30
    """As in `Capacity`."""


class Scheduler(Generic[S]):
    """Tenants share the places and the blocks. Within a tenant, half of the places may go to short requests."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.pool = BlockPool(config.blocks)
        self.running: list[S] = []
        self.num_waiting = 0
        self.preemptions = 0
        self.copies: list[tuple[int, int]] = []
        """Blocks to copy, from and to and in this order, before the last plan runs."""
        self._config = config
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
        if sequence.blocks:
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

    def distrust(self, sequence: S) -> None:
        """The keys and values that it computed itself may be corrupt: keep them from later sequences."""
        for block in sequence.blocks[sequence.reused_blocks :]:
            self.pool.forget(block)

    def advance(self, sequence: S, computed: int) -> None:
        """Record that a step succeeded. Only now can others find the blocks that it filled."""
        if self._config.prefix_caching:
            for index in range(sequence.computed // BLOCK_SIZE, computed // BLOCK_SIZE):
                digest = sequence.prompt.extend_hashes(sequence.hashes, sequence.tokens)[index]
                self.pool.publish(sequence.blocks[index], BlockContent(digest, *_block_at(sequence, index)))
        sequence.computed = computed

    def rewind(self, sequence: S) -> None:
        """After its last tokens were taken back. The token before them is computed again, for its logits."""
        del sequence.hashes[len(sequence.tokens) // BLOCK_SIZE :]
        if sequence.computed > len(sequence.tokens):  # others may already share the blocks with those tokens
            self.preempt(sequence)
        sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)

    def schedule(self, max_tokens: int) -> StepPlan[S]:
        self._step += 1
        self.copies = []
        self._grow_running()
        budget: TokenBudget[S] = TokenBudget(max_tokens, self._config.attention_tokens, self._step, self._admit)
        granted = budget.spend(self._tenants)
        self._admitted.clear()
        return {sequence: self._span(sequence, count) for sequence, count in granted.items()}

    def _grow_running(self) -> None:
        """Give each running sequence the blocks for its tokens."""
        for sequence in list(self.running):
            while sequence.blocks and not self._grow(sequence, len(sequence.tokens)):
                self._preempt_for_blocks(preemption.for_any(self._preemptible()) or sequence)

    def _admit(self, sequence: S, overtaking: bool, underway: set[bytes]) -> list[S] | None:
        """As `token_budget.Admit`."""
        if overtaking and len(self.running) + 1 >= self._config.max_running and not self._may_overtake(sequence):
            return None
        if self._config.prefix_caching:
            sequence.prompt.extend_hashes(sequence.hashes, sequence.tokens)
        # The last token is always computed, since its logits are needed.
        cached = self.pool.find(sequence.hashes[: (len(sequence.tokens) - 1) // BLOCK_SIZE])
        if sequence.next_hash(len(cached) * BLOCK_SIZE) in underway:
            return []
        count = _blocks_for(len(sequence.tokens)) - len(cached)
        short_of_blocks = not self.pool.can_allocate(count, cached)
        victims = self._victims(sequence, count, cached, overtaking)
        if victims is None:
            if short_of_blocks:
                self._short_of_blocks[sequence] = None
            return None
        for victim in victims:
            (self._preempt_for_blocks if short_of_blocks else self.preempt)(victim)
        if self._protected is None and sequence.setbacks >= MAX_SETBACKS:
            self._protected = sequence
        sequence.overtook = overtaking
        self._start_running(sequence, count, cached)
        return victims

    def _victims(self, claimant: S, count: int, cached: list[int], overtaking: bool) -> list[S] | None:
        """Those whose preemption gives `claimant` a place and its blocks; None if the rules do not allow enough."""
        victims: list[S] = []
        while True:
            needs_blocks = not self.pool.can_allocate(count, cached, (b for each in victims for b in each.blocks))
            if not needs_blocks and len(self.running) - len(victims) < self._config.max_running:
                return victims
            running = [sequence for sequence in self.running if sequence not in victims]
            candidates = [sequence for sequence in self._preemptible() if sequence not in victims]
            if claimant.setbacks >= MAX_SETBACKS and self._protected is None:
                victim = preemption.for_any(candidates)
            else:
                victim = (preemption.for_blocks if needs_blocks else preemption.for_place)(
                    claimant, running, candidates
                )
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

    def _start_running(self, sequence: S, count: int, cached: list[int]) -> None:
        # A shared prefix seldom ends with a block. The rest of it is copied from a block that starts alike.
        similar, alike = self.pool.find_similar(*_block_at(sequence, len(cached)))
        alike = min(alike, len(sequence.tokens) - 1 - len(cached) * BLOCK_SIZE)
        self._dequeue(sequence)
        self.running.append(sequence)
        self._tenants[sequence.tenant].running.append(sequence)
        self._admitted.add(sequence)
        sequence.blocks = self.pool.allocate(count, cached) or []
        sequence.computed, sequence.reused_blocks = len(cached) * BLOCK_SIZE + alike, len(cached)
        if alike and similar != sequence.blocks[len(cached)]:
            self.copies.append((similar, sequence.blocks[len(cached)]))
        if sequence.cached is None:
            sequence.cached = sequence.computed
        for other in self._short_of_blocks:
            if other.tenant != sequence.tenant or (other.priority, other.arrival) < (
                sequence.priority,
                sequence.arrival,
            ):
                other.setbacks += 1

    def _stop_running(self, sequence: S) -> None:
        self.running.remove(sequence)
        self._tenants[sequence.tenant].running.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        if sequence is self._protected:
            self._protected, sequence.setbacks = None, 0

    def _enqueue(self, sequence: S) -> None:
        self._tenants[sequence.tenant].enqueue(sequence)
        self.num_waiting += 1

    def _dequeue(self, sequence: S) -> None:
        self._tenants[sequence.tenant].dequeue(sequence)
        self._short_of_blocks.pop(sequence, None)
        self.num_waiting -= 1

    def _span(self, sequence: S, count: int) -> Span:
        start = sequence.computed
        if count < sequence.pending:
            return Span(sequence.tokens[start : start + count], start, sequence.blocks, sampled=0)
        draft = sequence.draft[: count - sequence.pending]
        # A guess is not worth a preemption: it makes do with the blocks that are free.
        self._grow(sequence, len(sequence.tokens) + len(draft) + self._config.lookahead)
        draft = draft[: len(sequence.blocks) * BLOCK_SIZE - len(sequence.tokens)]
        return Span(sequence.tokens[start:] + draft, start, sequence.blocks, sampled=1 + len(draft))

    def _grow(self, sequence: S, tokens: int) -> bool:
        if (count := _blocks_for(tokens) - len(sequence.blocks)) > 0:
            sequence.blocks.extend(self.pool.allocate(count) or ())
        return len(sequence.blocks) >= _blocks_for(tokens)


def _block_at(sequence: Sequence, index: int) -> tuple[bytes, list[int]]:
    """The hash of the block before, and this block's tokens."""
    parent = sequence.hashes[index - 1] if index else sequence.prompt.salt
    return parent, sequence.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
