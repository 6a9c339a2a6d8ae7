"""The scheduler and the allocator, against a model of the cache that records what each slot holds."""

from itertools import accumulate

import pytest

from bulkhead.engine.scheduler import Scheduler
from bulkhead.engine.sequence import MaskState, Sequence
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.runner import Capacity
from bulkhead.protocol.prompt import BLOCK_SIZE, TokenPrompt


class World:
    def __init__(
        self, blocks, max_running, budget, prefix_caching=True, lookahead=0, attention_tokens=1 << 30, model=None
    ):
        """`model` has the fields of `Capacity` that describe windows, recurrent layers and RoPE."""
        blocks *= len((model or {}).get("windows", [None]))
        self.capacity = Capacity(2, 1 << 30, blocks, budget, max_running, 1, attention_tokens, 1, **model or {})
        self.scheduler = Scheduler(self.capacity, prefix_caching, lookahead)
        self.pool = self.scheduler.cache.pool
        self.budget = budget
        self.max_running = max_running
        self.goals = {}
        self.slots = {}
        self.computed = 0

    def add(self, prompt, new_tokens, tenant=(), priority=0, salt=b"", **fields):
        sequence = Sequence(TokenPrompt(prompt, salt), new_tokens, Tenant(*tenant), priority, **fields)
        self.goals[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.goals[sequence]

    def step(self):
        """The model always says 1, so a draft of ones is right."""
        plan = self.scheduler.schedule(self.budget)
        assert sum(len(span.tokens) for span in plan.values()) <= self.budget
        assert len(self.scheduler.running) <= self.max_running
        for source, target in self.scheduler.cache.copies:
            self.slots |= {(target, offset): self.slots[source, offset] for offset in range(BLOCK_SIZE)}
        seen = {sequence: self._write(sequence, span) for sequence, span in plan.items()}
        for sequence, span in plan.items():
            self._read(span, seen[sequence])
            if not span.sampled:
                self.scheduler.cache.advance(sequence, span.start + len(span.tokens))
                continue
            right = [*sequence.draft[: span.sampled - 1], 0].index(0)
            sequence.tokens += [1] * min(1 + right, self.goals[sequence] - len(sequence.tokens))
            sequence.draft = []
            self.scheduler.cache.advance(sequence, len(sequence.tokens) - 1)
            if len(sequence.tokens) == self.goals[sequence]:
                self.end(sequence)
        held = {block for sequence in self.goals for table in sequence.tables for block in table.held}
        assert self.pool.free == self.pool.size - len(held)
        return plan

    def retract(self, sequence, count):
        """Take back up to `count` tokens that it generated."""
        if count := min(count, sequence.generated):
            del sequence.tokens[-count:]
            sequence.draft = []
            self.scheduler.rewind(sequence)

    def _write(self, sequence, span):
        """Each slot, and each state, gets a digest of all that a real model's would depend on."""
        assert sequence.runnable and span.tokens
        known, rope = sequence.tokens[: span.start] + list(span.tokens), self.capacity.rope_scaling
        length = rope and rope.length_of(len(sequence.prompt.token_ids), max(len(known), len(sequence.tokens)))
        assert span.rope_length == (length or 0)
        digests = list(accumulate(known, lambda *pair: hash(pair), initial=(sequence.prompt.salt, length)))[1:]
        for group, table in enumerate([span.blocks, *span.other_blocks]):
            for position in range(span.start, len(known)):
                self.slots[table[position // BLOCK_SIZE], position % BLOCK_SIZE] = group, digests[position]
        for position, state in span.states.items():
            if position > span.start:
                assert not state, "a state is never written twice"
                state["digest"] = digests[position - 1]
        self.computed += len(span.tokens)
        return digests

    def _read(self, span, digests):
        tables = [span.blocks, *span.other_blocks]
        for group, (table, window) in enumerate(zip(tables, self.capacity.windows, strict=True)):
            for position in range(max(0, span.start - window + 1) if window else 0, len(digests)):
                assert self.slots[table[position // BLOCK_SIZE], position % BLOCK_SIZE] == (group, digests[position])
        if self.capacity.recurrent and span.start:
            assert span.states[span.start]["digest"] == digests[span.start - 1]

    def drain(self):
        for sequence in self.goals:
            sequence.mask_state = MaskState.READY
        for _ in range(20_000):
            if not self.goals:
                return
            assert self.step(), "work is waiting, but nothing was scheduled"
        pytest.fail("the sequences never finished")

    def steps_until_done(self, sequence, most=1000):
        for count in range(most):
            if sequence not in self.goals:
                return count
            self.step()
        pytest.fail(f"not done after {most} steps")
