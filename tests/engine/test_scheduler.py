"""The scheduler and the allocator, against a model of the cache that records what each slot holds."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bulkhead.engine.blocks import BlockPool
from bulkhead.engine.scheduler import Scheduler, Sequence
from bulkhead.protocol.prompt import BLOCK_SIZE


class World:
    def __init__(self, blocks, max_running, budget, prefix_caching=True, lookahead=0):
        self.scheduler = Scheduler(blocks, max_running, prefix_caching, lookahead)
        self.budget = budget
        self.goals = {}
        self.slots = {}
        self.computed = 0

    def add(self, prompt, new_tokens):
        sequence = Sequence(list(prompt))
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
        for source, target in self.scheduler.copies:
            self.slots |= {(target, offset): self.slots[source, offset] for offset in range(BLOCK_SIZE)}
        for sequence, span in plan.items():
            assert sequence.ready and span.tokens
            known = sequence.tokens[: span.start] + list(span.tokens)
            for position in range(span.start, len(known)):
                self.slots[span.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = known[: position + 1]
            self.computed += len(span.tokens)
        for sequence, span in plan.items():
            for position in range(span.start):
                held = self.slots[span.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE]
                assert held == sequence.tokens[: position + 1]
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
            sequence.ready = True
        for _ in range(20_000):
            if not self.goals:
                return
            assert self.step(), "work is waiting, but nothing was scheduled"
        pytest.fail("the sequences never finished")


prompts = st.builds(
    lambda shared, own: [1] * shared + own, st.integers(0, 40), st.lists(st.integers(0, 2), min_size=1, max_size=20)
)
events = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 20)),
    st.tuples(st.sampled_from(["cancel", "pause", "resume", "preempt"]), st.integers(0, 9)),
    st.tuples(st.just("draft"), st.integers(0, 9), st.lists(st.integers(0, 1), max_size=20)),
    st.tuples(st.just("step"), st.integers(1, 6)),
)
worlds = st.builds(
    World, st.integers(5, 12), st.integers(1, 6), st.integers(1, 48), st.booleans(), st.sampled_from([0, 5])
)


@settings(max_examples=250)
@given(worlds, st.lists(events, min_size=8, max_size=40))
def test_any_history_reads_only_its_own_prefix_finishes_and_leaks_nothing(world, history):
    for kind, *details in history:
        if kind == "add":
            world.add(*details)
        elif kind == "step":
            for _ in range(details[0]):
                world.step()
        elif world.goals:
            sequence = list(world.goals)[details[0] % len(world.goals)]
            if kind == "cancel":
                world.end(sequence)
            elif kind == "draft":
                sequence.draft = details[1]
            elif kind == "preempt" and sequence.blocks:
                world.scheduler.preempt(sequence)
            else:
                sequence.ready = kind != "pause"
    world.drain()
    assert world.scheduler.pool.free == world.scheduler.pool.size


@settings(max_examples=40)
@given(worlds, st.integers(0, 5), prompts)
def test_a_sequence_that_needs_the_whole_cache_is_not_starved_by_later_ones(world, earlier, prompt):
    for _ in range(earlier):
        world.add(prompt, 10)
    large = world.add([2] * (world.scheduler.pool.size * BLOCK_SIZE - 8), 8)
    for _ in range(3000):
        if large not in world.goals:
            return
        if len(world.goals) < 12:
            world.add(prompt, 10)
        world.step()
    pytest.fail("it was starved")


def test_prompts_that_arrive_together_compute_their_prefix_once():
    world = World(64, 8, budget=512)
    sequences = [world.add([7] * 64 + [index] * 5, 1) for index in range(8)]
    world.drain()
    assert world.computed == 64 + 8 * 5
    assert [sequence.cached for sequence in sequences] == [0] + [64] * 7


def test_a_prefix_is_reused_to_the_token_but_the_last_is_always_computed():
    world = World(64, 8, budget=512)
    for prompt, cached in (([7] * 40, 0), ([7] * 32, 31), ([7] * 27 + [8] * 9, 27), ([7] * 3, 2), ([9] * 20, 0)):
        sequence = world.add(prompt, 1)
        world.drain()
        assert sequence.cached == cached


def test_a_long_prompt_does_not_freeze_a_stream():
    world = World(128, 4, budget=32)
    stream = world.add([3], 200)
    world.step()
    long = world.add([4] * 1000, 1)
    while long in world.goals:
        assert stream in world.step()


def test_a_sequence_that_sits_out_holds_nobody_up():
    world = World(8, 4, budget=32)
    world.add([3] * 4, 2).ready = False
    other = world.add([4] * 4, 2)
    assert list(world.step()) == [other]


def test_a_double_release_is_refused():
    pool = BlockPool(2)
    blocks = pool.take(1)
    pool.release(blocks)
    with pytest.raises(RuntimeError, match="twice"):
        pool.release(blocks)
