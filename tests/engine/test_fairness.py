"""How tenants and requests share steps, places and blocks. Time is counted in steps."""

from collections import Counter

import pytest

from support.scheduling import World

GREEDY, NEIGHBOUR = ("key", "greedy"), ("key", "neighbour")


def flood(world, tenant):
    for index in range(200):
        world.add([10 + index] * 20, 200, tenant(index))


def wide(world, tenant):
    for index in range(64):
        world.add([5] * 20, 200, tenant(index // 32), request_n=32)


def long_prompts(world, tenant):
    for index in range(4):
        world.add([10 + index] * 1000, 20, tenant(index))


@pytest.mark.parametrize("greed", [flood, wide, long_prompts])
@pytest.mark.parametrize(
    ("greedy", "neighbour"),
    [
        (lambda index: GREEDY, NEIGHBOUR),
        (lambda index: (), ()),
        (lambda index: ("key", str(index)), ("other key",)),
        (lambda index: ("key", str(index)), NEIGHBOUR),
    ],
    ids=["users", "no names", "invented users, two keys", "invented users, one key"],
)
@pytest.mark.parametrize("settle", [3, 60])
def test_a_short_request_does_not_wait_for_greedy_ones(greed, greedy, neighbour, settle):
    world = World(blocks=128, max_running=16, budget=64)
    greed(world, greedy)
    for _ in range(settle):
        world.step()
    assert world.steps_until_done(world.add([3] * 12, 8, neighbour)) <= 10


def places(world, level):
    return Counter(sequence.tenant[level] for sequence in world.scheduler.running)


def test_one_tenant_may_use_everything_and_two_split_it_with_little_churn():
    world = World(blocks=1024, max_running=16, budget=64)
    flood(world, lambda index: GREEDY)
    assert sum(world.step().values()) == 64
    for _ in range(10):
        world.step()
    assert places(world, 1) == {"greedy": 16}
    flood(world, lambda index: NEIGHBOUR)
    for _ in range(500):
        world.step()
    assert places(world, 1) == {"greedy": 8, "neighbour": 8}
    assert world.scheduler.preemptions < 2 * 8


def test_inventing_users_gains_a_key_no_places_and_no_tokens():
    world = World(blocks=4096, max_running=16, budget=64)
    for index in range(100):
        world.add([10 + index] * 300, 50, ("a", str(index)))
        world.add([200 + index] * 300, 50, ("b",))
    tokens = Counter()
    for _ in range(300):
        for sequence, count in world.step().items():
            tokens[sequence.tenant.key] += count
    assert tokens["a"] <= 1.1 * tokens["b"]


def test_tenants_share_the_blocks():
    world = World(blocks=256, max_running=64, budget=512)
    for tenant, first in ((GREEDY, 10), (NEIGHBOUR, 100)):
        for index in range(30):
            world.add([first + index] * 300, 100, tenant)
        for _ in range(20):
            world.step()
    held = places(world, 1)
    assert abs(held["greedy"] - held["neighbour"]) <= 2


def test_a_long_request_is_not_starved_by_a_stream_of_short_ones():
    world = World(blocks=256, max_running=4, budget=32)
    for _ in range(8):
        world.add([3] * 10, 4)
    long = world.add([4] * 600, 100)
    for step in range(200):
        while len(world.goals) < 20:
            world.add([10 + step] * 10, 4)
        world.step()
    assert long not in world.goals


def test_requests_of_one_size_run_in_order_and_are_never_preempted_for_a_place():
    world = World(blocks=256, max_running=4, budget=32)
    sequences = [world.add([10 + index] * (30 - index), 10) for index in range(12)]
    started = {}
    while world.goals:
        started |= world.step()
    assert list(started) == sequences and world.scheduler.preemptions == 0


def test_priority_orders_a_tenants_queue_and_chooses_its_victim():
    world = World(blocks=4, max_running=2, budget=32)
    low, short_and_lower, high, middle = (
        world.add([10 + priority] * 10, count, priority=priority)
        for priority, count in ((5, 40), (9, 1), (-1, 40), (0, 40))
    )
    assert list(world.step()) == [high, middle]
    while not world.scheduler.preemptions:
        world.step()
    assert world.scheduler.running == [high]
    world.steps_until_done(high)
    assert middle in world.step() and len(world.tokens(low)) <= 11 and not short_and_lower.has_begun


def test_priority_gains_nothing_against_another_tenant():
    world = World(blocks=256, max_running=4, budget=32)
    for index in range(20):
        world.add([10 + index] * 10, 50, GREEDY, priority=-100)
    world.step()
    assert world.steps_until_done(world.add([3] * 10, 50, NEIGHBOUR, priority=100)) <= 52


@pytest.mark.parametrize(("neighbour", "tokens"), [(NEIGHBOUR, 2), (GREEDY, 6)])
def test_a_step_is_shorter_deep_in_a_context_and_beside_a_small_request(neighbour, tokens):
    world = World(blocks=128, max_running=4, budget=64, attention_tokens=200)
    long = world.add([4] * 1500, 1, GREEDY)
    assert world.step()[long] == 64
    while world.slots.computed[long.slot] < 600:
        world.step()
    assert world.step()[long] == 16
    world.add([3], 20, neighbour)
    world.step()
    assert world.step()[long] == tokens


def test_costly_sampling_slows_its_own_request_and_its_samples_take_turns():
    world = World(blocks=256, max_running=32, budget=32)
    samples = [world.add([5], 100, GREEDY, request_n=24, sampling_cost=1) for _ in range(24)]
    for _ in range(10):
        world.step()
    neighbour = world.add([3], 200, NEIGHBOUR)
    turns = Counter()
    for _ in range(96):
        turns.update(list(plan := world.step()))
        assert neighbour in plan and len(plan) == 1 + 2
    assert {turns[each] for each in samples} == {8}
