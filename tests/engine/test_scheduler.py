"""The scheduler's invariants, and the prefix cache."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bulkhead.engine.blocks import BlockPool
from bulkhead.engine.slots import MaskState
from bulkhead.model.runner import RopeScaling, blocks_needed
from bulkhead.protocol.prompt import BLOCK_SIZE
from support.scheduling import World

prompts = st.builds(
    lambda shared, own: [1] * shared + own, st.integers(0, 40), st.lists(st.integers(0, 2), min_size=1, max_size=20)
)
tenants = st.tuples(st.sampled_from("ab"), st.sampled_from("xy"))
events = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 20), tenants, st.integers(0, 1), st.sampled_from([b"", b"salt"])),
    st.tuples(st.sampled_from(["cancel", "LATE", "STALLED", "READY", "preempt"]), st.integers(0, 9)),
    st.tuples(st.just("draft"), st.integers(0, 9), st.lists(st.integers(0, 1), max_size=20)),
    st.tuples(st.just("retract"), st.integers(0, 9), st.sampled_from([1, 1, 2, 18])),
    st.tuples(st.just("fork"), st.integers(0, 9), st.integers(1, 55)),
    st.tuples(st.just("step"), st.integers(1, 6)),
)
worlds = st.builds(
    World,
    st.integers(5, 12),
    st.integers(1, 6),
    st.integers(1, 48),
    st.booleans(),
    st.sampled_from([0, 5]),
    st.sampled_from([20, 1000]),
    st.fixed_dictionaries(
        {},
        optional={
            "windows": st.sampled_from([(5,), (None, 16), (17, None, 17), (3, 30)]),
            "recurrent": st.booleans(),
            "snapshots": st.integers(1, 4),
            "rope_scaling": st.builds(RopeScaling, st.sampled_from(["longrope", "dynamic"]), st.just(35)),
        },
    ),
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
                world.slots.set_draft(sequence.slot, details[1])
            elif kind == "fork":
                world.fork(sequence, details[1], 5)
            elif kind == "retract":
                world.retract(sequence, details[1])
            elif kind == "preempt" and world.cache.holds(sequence):
                world.scheduler.preempt(sequence)
            elif kind != "preempt":
                world.slots.mask_state[sequence.slot] = MaskState[kind]
    world.drain()
    assert world.pool.free == world.pool.size


@settings(max_examples=40)
@given(worlds, st.integers(0, 5), prompts, tenants)
def test_a_sequence_that_needs_the_whole_cache_is_not_starved_by_later_ones(world, earlier, prompt, tenant):
    for _ in range(earlier):
        world.add(prompt, 10, tenant)
    large = world.add([2] * (world.pool.size // len(world.capacity.windows) * BLOCK_SIZE - 8), 8, ("a", "x"))
    for _ in range(3000):
        if large not in world.goals:
            return
        if len(world.goals) < 12:
            world.add(prompt, 10, tenant)
        world.step()
    pytest.fail("it was starved")


def test_short_prompts_do_not_starve_a_long_one_when_their_tenant_gets_one_token_a_step():
    world = World(64, 2, budget=1, prefix_caching=False)
    long = world.add([2] * 72, 1)
    for _ in range(400):
        if len(world.goals) < 4:
            world.add([0, 1], 1)
        world.step()
    assert long not in world.goals


def test_prompts_that_arrive_together_compute_their_prefix_once():
    world = World(64, 8, budget=512)
    sequences = [world.add([7] * 64 + [index] * 5, 1) for index in range(8)]
    world.drain()
    assert world.computed == 64 + 8 * 5
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [64] * 7


def test_a_prefix_is_reused_to_the_token_but_the_last_is_always_computed():
    world = World(64, 8, budget=512)
    for prompt, cached in (([7] * 40, 0), ([7] * 32, 31), ([7] * 27 + [8] * 9, 27), ([7] * 3, 2), ([9] * 20, 0)):
        sequence = world.add(prompt, 1)
        world.drain()
        assert sequence.cached_tokens == cached


def test_another_salt_shares_not_one_token():
    world = World(64, 8, budget=512)
    for salt, cached in ((b"a", 0), (b"b", 0), (b"a", 39)):
        sequence = world.add([7] * 40, 9, salt=salt)
        world.drain()
        assert sequence.cached_tokens == cached


def test_a_sliding_window_holds_only_its_own_blocks():
    world = World(40, 4, budget=32, model={"windows": (None, 32, 32, 32)})
    sequence, most = world.add([4] * 2000, 200), 0
    while sequence in world.goals:
        world.step()
        most = max(most, world.pool.size - world.pool.free)
    assert most <= blocks_needed(2200, world.capacity.windows, 32) == 138 + 3 * 5
    assert world.computed == 2199


def test_a_prefix_is_reused_as_far_as_the_windows_before_it_are_left():
    world = World(16, 4, budget=32, model={"windows": (None, 32)})
    for prompt, cached in (([7] * 400, 0), ([7] * 400, 399), ([7] * 100 + [8], 0), ([7] * 100 + [9], 96)):
        sequence = world.add(prompt, 1)
        world.drain()
        assert sequence.cached_tokens == cached


def test_a_recurrent_model_reuses_a_whole_prompt_at_once_and_a_shared_start_from_the_third_time():
    world = World(64, 8, budget=512, model={"recurrent": True, "snapshots": 8})
    for ending, cached in (([1] * 40, 0), ([1] * 50, 96), ([2] * 40, 0), ([3] * 40, 64)):
        sequence = world.add([7] * 64 + ending, 1)
        world.drain()
        assert sequence.cached_tokens == cached


def test_recurrent_prompts_that_arrive_together_compute_their_prefix_twice_at_most():
    world = World(256, 8, budget=48, model={"recurrent": True, "snapshots": 8})
    for index in range(8):
        world.add([7] * 160 + [index] * 20, 1)
    world.drain()
    assert world.computed == 2 * 160 + 8 * 20


@pytest.mark.parametrize("model", [{}, {"recurrent": True}, {"windows": (16,)}], ids=str)
def test_taking_back_one_token_costs_one(model):
    world = World(64, 8, budget=512, model=model)
    sequence = world.add([7] * 40, 60)
    for _ in range(40):
        world.step()
        world.step()
        world.retract(sequence, 1)
    assert not world.scheduler.preemptions


@pytest.mark.parametrize("count", [2, 15, 16, 17, 50])
def test_taking_back_many_tokens_costs_at_most_a_block_and_spoils_no_shared_one(count):
    world = World(64, 8, budget=512)
    sequence = world.add([7] * 40, 90)
    for _ in range(60):
        world.step()
    twin = world.fork(sequence, 100, 20)
    world.step()
    world.retract(sequence, count)
    assert world.step()[sequence] <= BLOCK_SIZE and twin in world.goals
    world.drain()
    assert not world.scheduler.preemptions


@pytest.mark.parametrize("length", [3, 40, 48, 59])
def test_a_fork_computes_only_its_last_token(length):
    world = World(64, 8, budget=512)
    parent = world.add([7] * 40, 90)
    for _ in range(20):
        world.step()
    child = world.fork(parent, length, 9)
    assert world.step()[child] == 1
    world.drain()


def test_a_long_prompt_does_not_freeze_a_stream():
    world = World(128, 4, budget=32)
    stream = world.add([3], 200)
    world.step()
    long = world.add([4] * 1000, 1)
    while long in world.goals:
        assert stream in world.step()


def test_a_sequence_without_its_mask_holds_nobody_up():
    world = World(8, 4, budget=32)
    world.slots.mask_state[world.add([3] * 4, 2).slot] = MaskState.LATE
    other = world.add([4] * 4, 2)
    assert list(world.step()) == [other]


def test_a_double_release_is_refused():
    pool = BlockPool(2)
    blocks = pool.allocate(1)
    pool.release(blocks)
    with pytest.raises(RuntimeError, match="twice"):
        pool.release(blocks)
