"""Spends one token budget a step on decodes, drafts and prefill chunks."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from bulkhead.engine.blocks import BlockContent, BlockPool
from bulkhead.model.batch import Span
from bulkhead.protocol.prompt import BLOCK_SIZE, extend_hashes


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt and the output so far. Drafts are not in it, so they never reach the prefix cache."""
    computed: int = 0
    """How many of `tokens` are in the cache. This one counter covers prefill, decode and recomputation."""
    draft: list[int] = field(default_factory=list)
    ready: bool = True
    """False while it waits for a mask: it sits out, and keeps its place and its blocks."""
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    cached: int | None = None
    """How many tokens the prefix cache spared it on its first admission."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


S = TypeVar("S", bound=Sequence)
StepPlan = dict[S, Span]


class Scheduler(Generic[S]):
    """First come, first served. When the cache is full the newest sequence gives way, so the oldest always finishes."""

    def __init__(self, blocks: int, max_running: int, prefix_caching: bool = True, lookahead: int = 0) -> None:
        """`lookahead` is how many more positions to reserve, where there is room, for a draft model to write to."""
        self.pool = BlockPool(blocks)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0
        self.copies: list[tuple[int, int]] = []
        """Blocks to copy, from and to and in this order, before the last plan runs."""
        self._max_running = max_running
        self._prefix_caching = prefix_caching
        self._lookahead = lookahead

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def distrust(self, sequence: S) -> None:
        """Its keys and values may be corrupt: keep them from later sequences."""
        for block in sequence.blocks:
            self.pool.forget(block)

    def advance(self, sequence: S, computed: int) -> None:
        """Record that a step succeeded. Only now can others find the blocks that it filled."""
        if self._prefix_caching:
            hashes = extend_hashes(sequence.hashes, sequence.tokens)
            for index in range(sequence.computed // BLOCK_SIZE, computed // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], BlockContent(hashes[index], *_block_at(sequence, index)))
        sequence.computed = computed

    def schedule(self, budget: int) -> StepPlan[S]:
        self.copies = []
        has_room = self._make_room()
        plan: StepPlan[S] = {}
        decoding = [sequence for sequence in self.running if sequence.ready and sequence.pending == 1][:budget]
        prefilling = [sequence for sequence in self.running if sequence.ready and sequence.pending > 1]
        # Decodes come first, so a long prompt cannot freeze a stream; drafts leave prompts a quarter of the budget.
        can_admit = has_room and self.waiting and len(self.running) < self._max_running
        spare = max(0, budget - len(decoding) - (budget // 4 if prefilling or can_admit else 0))
        for sequence in decoding:
            plan[sequence] = self._span(sequence, 1 + spare)
            spare -= len(plan[sequence].tokens) - 1
        budget -= sum(len(span.tokens) for span in plan.values())
        for sequence in prefilling:
            if budget:
                plan[sequence] = self._span(sequence, budget)
                budget -= len(plan[sequence].tokens)
        if can_admit:
            self._admit(plan, budget)
        return plan

    def _make_room(self) -> bool:
        """Give each running sequence the blocks for its tokens. False if that took a preemption."""
        before = self.preemptions
        for sequence in self.running:
            while sequence.blocks and not self._grow(sequence, len(sequence.tokens)):
                self.preempt(self.running[-1])
        return self.preemptions == before

    def _admit(self, plan: StepPlan[S], budget: int) -> None:
        underway = {self._next_hash(sequence, sequence.computed) for sequence in plan}
        for sequence in list(self.waiting):
            if not budget or len(self.running) == self._max_running:
                return
            if not sequence.ready:
                continue
            if self._prefix_caching:
                extend_hashes(sequence.hashes, sequence.tokens)
            # The last token is always computed, since its logits are needed.
            cached = self.pool.find(sequence.hashes[: (len(sequence.tokens) - 1) // BLOCK_SIZE])
            missing = self._next_hash(sequence, len(cached) * BLOCK_SIZE)
            if missing and missing in underway:
                continue  # this step computes its next block: wait, and share it
            # A shared prefix seldom ends with a block. The rest of it is copied from a block that starts alike.
            similar, alike = self.pool.find_similar(*_block_at(sequence, len(cached)))
            alike = min(alike, len(sequence.tokens) - 1 - len(cached) * BLOCK_SIZE)
            blocks = self.pool.take(_blocks_for(len(sequence.tokens)) - len(cached), cached)
            if blocks is None:
                return  # shorter prompts must not overtake it for ever
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.blocks, sequence.computed = blocks, len(cached) * BLOCK_SIZE + alike
            if alike and similar != blocks[len(cached)]:
                self.copies.append((similar, blocks[len(cached)]))
            if sequence.cached is None:
                sequence.cached = sequence.computed
            plan[sequence] = self._span(sequence, budget)
            budget -= len(plan[sequence].tokens)
            underway.add(missing)

    def _span(self, sequence: S, budget: int) -> Span:
        start = sequence.computed
        if sequence.pending > budget:
            return Span(sequence.tokens[start : start + budget], start, sequence.blocks, sampled=0)
        draft = sequence.draft[: budget - sequence.pending]
        # A guess is not worth a preemption: it makes do with the blocks that are free.
        self._grow(sequence, len(sequence.tokens) + len(draft) + self._lookahead)
        draft = draft[: len(sequence.blocks) * BLOCK_SIZE - len(sequence.tokens)]
        return Span(sequence.tokens[start:] + draft, start, sequence.blocks, sampled=1 + len(draft))

    def _grow(self, sequence: S, tokens: int) -> bool:
        if (count := _blocks_for(tokens) - len(sequence.blocks)) > 0:
            sequence.blocks.extend(self.pool.take(count) or ())
        return len(sequence.blocks) >= _blocks_for(tokens)

    @staticmethod
    def _next_hash(sequence: S, computed: int) -> bytes | None:
        """Of the first block after `computed` tokens, if that block could come from the cache."""
        index = computed // BLOCK_SIZE
        return (
            sequence.hashes[index]
            if index < min(len(sequence.hashes), (len(sequence.tokens) - 1) // BLOCK_SIZE)
            else None
        )


def _block_at(sequence: Sequence, index: int) -> tuple[bytes, list[int]]:
    """The hash of the block before, and this block's tokens."""
    return sequence.hashes[index - 1] if index else b"", sequence.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
