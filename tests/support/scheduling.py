"""The scheduler and the allocator, against a model of the cache that records what each slot holds."""

from itertools import accumulate

import numpy as np
import pytest

from bulkhead.engine.kv_cache import KVCacheManager
from bulkhead.engine.scheduler import Scheduler
from bulkhead.engine.sequence import Sequence
from bulkhead.engine.slots import MaskState, Slots
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.runner import Capacity
from bulkhead.protocol.prompt import BLOCK_SIZE, TokenPrompt


class World:
    def __init__(
        self, blocks, max_running, budget, prefix_caching=True, lookahead=0, attention_tokens=1 << 30, model=None
    ):
        """`model` has the fields of `Capacity` that describe windows, recurrent layers and RoPE."""
        blocks *= len((model or {}).get("windows", [None]))
        self.capacity = Capacity(2, 4096, blocks, budget, max_running, 1, attention_tokens, 1, **model or {})
        self.slots = Slots(512, self.capacity)
        self.cache = KVCacheManager(self.capacity, self.slots, prefix_caching)
        self.scheduler = Scheduler(self.cache, lookahead)
        self.pool = self.cache.pool
        self.budget = budget
        self.goals = {}
        self.cells = {}
        self.computed = 0
        self.token = 1
        """What the model says."""

    def add(self, prompt, new_tokens, tenant=(), priority=0, salt=b"", **fields):
        sequence = Sequence(TokenPrompt(prompt, salt), new_tokens, Tenant(*tenant), priority, **fields)
        self.goals[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def fork(self, parent, length, new_tokens):
        tokens = self.tokens(parent)[:length]
        return self.add(tokens, new_tokens, parent.tenant, salt=parent.prompt.salt, parent=parent)

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.goals[sequence]

    def tokens(self, sequence):
        return list(self.slots.tokens_of(sequence.slot))

    def step(self):
        """Returns how many tokens each sequence ran."""
        plan = self.scheduler.schedule(self.budget)
        assert plan.lengths.sum() <= self.budget and len(self.scheduler.running) <= self.capacity.sequences
        for source, target in plan.copies:
            self.cells |= {(target, offset): self.cells.get((source, offset)) for offset in range(BLOCK_SIZE)}
        seen = [self._write(plan, span) for span in range(len(plan.sequences))]
        for span, digests in enumerate(seen):
            self._read(plan, span, digests)
        for span, sequence in enumerate(plan.sequences):
            self._commit(plan, span, sequence)
        held = {block for entry in self.cache._entries.values() for table in entry.tables for block in table.held}
        assert self.pool.free == self.pool.size - len(held)
        return dict(zip(plan.sequences, plan.lengths.tolist(), strict=True))

    def retract(self, sequence, count):
        """Take back up to `count` tokens that it generated. The model then says something else."""
        if count := min(count, self.slots.generated(sequence.slot)):
            self.scheduler.truncate(sequence, len(self.tokens(sequence)) - count)
            self.token = 1 - self.token

    def _commit(self, plan, span, sequence):
        slot, computed = plan.slots[[span]], plan.starts[[span]] + plan.lengths[[span]]
        if samples := plan.samples[span]:
            draft = plan.batch.tokens[plan.batch.places()[span]][::-1][: samples - 1][::-1].tolist()
            count = 1 + [*draft, 1 - self.token].index(1 - self.token)
            self.slots.append(slot, np.int32([count]), np.int32([self.token] * count))
            computed = self.slots.length[slot] - 1
        self.cache.advance(slot, computed)
        self.slots.roll_back(slot)
        if not self.slots.room(sequence.slot):
            self.end(sequence)

    def _write(self, plan, span):
        """Each cell of the cache, and each state, gets a digest of all that a real model's would depend on."""
        sequence, start, batch = plan.sequences[span], plan.starts[span], plan.batch
        assert self.slots.has_mask_in_time(sequence.slot) and plan.lengths[span]
        tokens, rope, context = self.tokens(sequence), self.capacity.rope_scaling, batch.context(span)
        known = tokens[:start] + batch.tokens[batch.places()[span]].tolist()
        assert known[: len(tokens)] == tokens[: len(known)]
        length = rope and rope.length_of(len(sequence.prompt.token_ids), max(len(known), len(tokens)))
        assert context.rope_length == (length or 0)
        digests = list(accumulate(known, lambda *pair: hash(pair), initial=(sequence.prompt.salt, length or 0)))[1:]
        for group, table in enumerate(batch.block_tables[:, span].tolist()):
            for position in range(start, len(known)):
                self.cells[table[position // BLOCK_SIZE], position % BLOCK_SIZE] = group, digests[position]
        for position, state in context.states.items():
            if position > start:
                assert not state, "a state is never written twice"
                state["digest"] = digests[position - 1]
        self.computed += plan.lengths[span]
        return digests

    def _read(self, plan, span, digests):
        start, tables = plan.starts[span], plan.batch.block_tables[:, span].tolist()
        for group, (table, window) in enumerate(zip(tables, self.capacity.windows, strict=True)):
            for position in range(max(0, start - window + 1) if window else 0, len(digests)):
                assert self.cells[table[position // BLOCK_SIZE], position % BLOCK_SIZE] == (group, digests[position])
        if self.capacity.recurrent and start:
            assert plan.batch.context(span).states[start]["digest"] == digests[start - 1]

    def drain(self):
        self.slots.mask_state[:] = MaskState.READY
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
