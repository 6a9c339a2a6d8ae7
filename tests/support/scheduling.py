"""The scheduler and the allocator, against a model of the cache that records what each slot holds."""

from collections import Counter
from itertools import accumulate

import pytest

from bulkhead.engine.scheduler import Scheduler, SchedulerConfig
from bulkhead.engine.sequence import MaskState, Sequence
from bulkhead.fairness.tenant import Tenant
from bulkhead.protocol.prompt import BLOCK_SIZE, TokenPrompt


class World:
    def __init__(self, blocks, max_running, budget, prefix_caching=True, lookahead=0, attention_tokens=1 << 30):
        self.scheduler = Scheduler(SchedulerConfig(blocks, max_running, prefix_caching, lookahead, attention_tokens))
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
        seen = {}
        for source, target in self.scheduler.copies:
            self.slots |= {(target, offset): self.slots[source, offset] for offset in range(BLOCK_SIZE)}
        for sequence, span in plan.items():
            assert sequence.runnable and span.tokens
            known = sequence.tokens[: span.start] + list(span.tokens)
            digests = seen[sequence] = list(accumulate(known, lambda *pair: hash(pair), initial=sequence.prompt.salt))[
                1:
            ]
            for position in range(span.start, len(known)):
                self.slots[span.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = digests[position]
            self.computed += len(span.tokens)
        for sequence, span in plan.items():
            for position in range(span.start):
                held = self.slots[span.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE]
                assert held == seen[sequence][position]
            if not span.sampled:
                self.scheduler.advance(sequence, span.start + len(span.tokens))
                continue
            right = [*sequence.draft[: span.sampled - 1], 0].index(0)
            sequence.tokens += [1] * min(1 + right, self.goals[sequence] - len(sequence.tokens))
            sequence.draft = []
            self.scheduler.advance(sequence, len(sequence.tokens) - 1)
            if len(sequence.tokens) == self.goals[sequence]:
                self.end(sequence)
        held = Counter(block for sequence in self.goals for block in sequence.blocks)
        assert self.scheduler.pool.free == self.scheduler.pool.size - len(held)
        return plan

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
