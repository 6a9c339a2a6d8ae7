"""The queue's limit, hangs and stopping, on a stand-in model."""

import threading
import time
import traceback

import pytest

from bulkhead.errors import BusyError, RequestError, StoppedError
from bulkhead_render import Guide
from support import eventually
from support.engines import Call, assert_nothing_left
from support.stand_ins import CRASH_TOKEN, NAN_TOKEN, CacheReadingRunner, reference, stand_in_engine

PROMPT = [1, 2, 3]


@pytest.fixture
def runner():
    return CacheReadingRunner()


@pytest.fixture
def gate(runner):
    """No step ends while it is clear."""
    gate = threading.Event()
    runner.fault = lambda batch: gate.wait()
    return gate


@pytest.fixture
def engine(runner, gate):
    """It holds 16 sequences."""
    engine = stand_in_engine(runner, max_queued_seqs=12)
    yield engine
    gate.set()
    engine.close()


def refused(calls):
    return [index for index, call in enumerate(calls) if call.ended and call.error.startswith("Server busy: ")]


@pytest.mark.parametrize("neighbour", [("a", "other"), ("b", "greedy")])
def test_a_full_queue_refuses_the_tenant_that_filled_it(engine, gate, neighbour):
    flood = [Call(engine, PROMPT, tenant=("a", "greedy"), max_tokens=5) for _ in range(16)]
    with pytest.raises(BusyError):
        Call(engine, PROMPT, tenant=("a", "greedy"), max_tokens=5)
    others = [Call(engine, PROMPT, tenant=neighbour, max_tokens=5) for _ in range(8)]
    assert refused(flood) == list(range(8, 16))
    with pytest.raises(BusyError):
        Call(engine, PROMPT, tenant=neighbour, max_tokens=5)
    gate.set()
    assert all(call.tokens() == reference(PROMPT, 5, False) for call in flood[:8] + others)
    assert_nothing_left(engine)


def test_inventing_users_gains_no_room_in_the_queue(engine):
    others = [Call(engine, PROMPT, tenant=("b",)) for _ in range(8)]
    for user in range(8):
        Call(engine, PROMPT, tenant=("a", str(user)))
    with pytest.raises(BusyError):
        Call(engine, PROMPT, tenant=("a", "one more"))
    assert not refused(others)


def test_a_short_request_gets_into_a_queue_that_wide_ones_of_its_tenant_have_filled(engine):
    wide = [Call(engine, PROMPT, n=4) for _ in range(4)]
    short = Call(engine, PROMPT, max_tokens=4)
    assert refused(wide) == [3] and not short.ended


def test_a_request_that_could_never_fit_is_not_told_to_retry(engine):
    with pytest.raises(RequestError, match=r"17 sequences.*at most 16"):
        Call(engine, PROMPT, n=17)


@pytest.mark.parametrize("greedy", [{"prompt": PROMPT, "n": 4}, {"prompt": [1] * 1010}], ids=["places", "blocks"])
def test_sequences_that_wait_for_a_mask_give_up_their_room(engine, gate, greedy):
    gate.set()
    stuck = Call(engine, guide=Guide("regex", "never"), **greedy)
    eventually(lambda: engine.guides.unanswered and engine.stats().waiting == 0)
    assert len(Call(engine, [2] * 600, n=4, max_tokens=300).tokens(3)) == 300
    assert not stuck.ended


def test_a_hung_step_stops_the_engine_and_answers_everyone_once(runner, gate):
    engine = stand_in_engine(runner, step_timeout_seconds=1)
    calls = [Call(engine, PROMPT, max_tokens=1) for _ in range(6)]
    assert {call.error for call in calls} == {"Engine stopped: a step has hung for 1 s (step_timeout_seconds)"}
    assert engine.stopped
    gate.set()
    engine.close()
    assert [len(call.updates) for call in calls] == [1] * 6


def test_neither_idling_nor_many_slow_steps_are_a_hang(runner):
    runner.fault = lambda batch: time.sleep(0.2)
    engine = stand_in_engine(runner, step_timeout_seconds=1, proposers=())
    time.sleep(1.5)
    assert Call(engine, PROMPT, max_tokens=8).reason == "length"
    engine.close()


def test_each_refusal_of_a_stopped_engine_is_a_new_exception(engine):
    engine.stop()
    depths = set()
    for _ in range(3):
        with pytest.raises(StoppedError) as raised:
            Call(engine, PROMPT)
        depths.add(len(traceback.extract_tb(raised.value.__traceback__)))
    assert len(depths) == 1


def test_a_stop_that_is_read_with_other_messages_ends_the_thread(engine, gate):
    call = Call(engine, PROMPT, Guide("regex", "never"))
    eventually(lambda: engine.stats().running)
    engine.cancel(call.request)
    engine.stop()
    gate.set()
    engine._thread.join(5)
    assert not engine._thread.is_alive()


def test_a_fault_of_the_engine_in_mid_step_is_not_blamed_on_a_request(monkeypatch):
    runner = CacheReadingRunner(asynchronous=True)
    engine = stand_in_engine(runner, proposers=())
    call = Call(engine, PROMPT, Guide("regex", "never"))
    runner.fault = lambda batch: engine.guides.unanswered and engine._loop.inbox.put(lambda: 1 / 0)
    assert call.error.startswith("Engine stopped: ZeroDivisionError")
    engine.close()


@pytest.mark.parametrize("poison", [NAN_TOKEN, CRASH_TOKEN])
def test_a_failure_leaves_the_shared_prefix_cached(engine, gate, poison):
    gate.set()
    system = [2] * 64
    Call(engine, [*system, 1], max_tokens=1).wait()
    assert Call(engine, [*system, poison]).error.startswith("Internal error: ")
    assert Call(engine, [*system, 3], max_tokens=1).wait().cached_tokens == 64
