"""Whatever arrives, is cancelled, comes late or fails: one final update each, right answers, and no leak."""

import random
import time
from collections import Counter

import pytest

from bulkhead.errors import BusyError
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead_render import Guide
from support.engines import Call, assert_nothing_left
from support.stand_ins import CRASH_TOKEN, NAN_TOKEN, CacheReadingRunner, reference, score_of, stand_in_engine

GUIDES = [None] * 5 + ["quick", "late", "picky", "regretful", "respelling"] * 2 + ["fails", "never"]


def random_call(engine, rng):
    prompt = [1] * rng.randrange(40) + [rng.randrange(1, 5) for _ in range(rng.randrange(1, 20))]
    prompt += rng.choices([[], [NAN_TOKEN], [CRASH_TOKEN]], [18, 1, 1])[0]
    kind = rng.choice(GUIDES)
    lengths = {"max_tokens": rng.choice([2, 4, 30, 30])}
    if rng.random() < 0.25:
        lengths |= {"prompt_logprobs": 0, "scored_from": rng.choice([1, 1, rng.randrange(len(prompt)) + 1])}
        if not kind and prompt[-1] < NAN_TOKEN and rng.random() < 0.7:
            lengths["max_tokens"] = 0
    return Call(
        engine,
        prompt,
        kind and Guide("regex", kind),
        tenant=(rng.choice("ab"), rng.choice(["", "x", "y"])),
        n=rng.choice([1, 1, 1, 2, 5]),
        **lengths,
        priority=rng.choice([0, 0, 0, -1, 1]),
    )


def outcome(call, cancelled):
    request, last = call.request, call.wait()
    assert [update.final for update in call.updates] == [False] * (len(call.updates) - 1) + [True]
    prompt, kind = request.prompt.token_ids, request.guide and request.guide.source
    expected = reference(prompt, request.params.max_tokens, kind)
    for index in range(request.params.n):
        outputs = [output for update in call.updates for output in update.outputs if output.index == index]
        tokens = [token for output in outputs for token in output.token_ids]
        assert tokens == (expected[: len(tokens)] if last.error or last.cancelled else expected)
    if last.cancelled:
        assert cancelled
        return "cancelled"
    if isinstance(last.error, BusyError):
        return "evicted"
    if prompt[-1] in (NAN_TOKEN, CRASH_TOKEN):
        assert call.error.startswith("Internal error: ")
        return "model fault"
    if kind == "fails" and request.params.max_tokens >= 3:
        assert call.error == "Guided decoding error: injected"
        return "guide fault"
    assert last.error is None
    if request.params.prompt_logprobs is not None:
        assert call.scores == [score_of(prompt[:at], prompt[at]) for at in range(request.scored_from, len(prompt))]
        return "scored"
    return "finished"


def run_history(seed, loop):
    rng, faults = random.Random(seed), random.Random(seed)
    overlap, stages = loop == "overlapped", 2 + seed % 3 if loop == "pipelined" else 1

    def fault(batch):
        if len(batch.starts) > 2 and len(batch.tokens) > 1 and faults.random() < 0.02:
            raise faults.choice([MemoryError, RuntimeError])

    sizes = rng.randrange(6, 20), rng.randrange(1, 9), rng.randrange(4, 48)
    runner = CacheReadingRunner(*sizes, asynchronous=rng.random() < 0.5, overlap=overlap, stages=stages)
    runner.fault = fault
    engine = stand_in_engine(runner, seed, max_queued_seqs=rng.choice([8, 200]), enable_prefix_caching=seed % 4 > 0)
    calls, cancelled = [], set()
    try:
        for _ in range(60):
            try:
                calls.append(random_call(engine, rng))
            except BusyError:
                time.sleep(0.002)
            if calls and rng.random() < 0.15:
                cancelled.add(call := rng.choice(calls))
                engine.cancel(call.request)
            time.sleep(rng.choice([0, 0, 0.003]))
        # A mask that never comes must hold up nobody, so those requests are cancelled only after all others have ended.
        stuck = [call for call in calls if call.request.guide and call.request.guide.source == "never"]
        outcomes = Counter(outcome(call, call in cancelled) for call in calls if call not in stuck)
        for call in stuck:
            engine.cancel(call.request)
            assert outcome(call, True) != "finished"
        assert_nothing_left(engine)
        assert not engine.stopped and bool(runner.fed) == overlap
        stats = engine.stats()
        together = {
            "preempted": stats.preemptions,
            "accepted drafts": stats.accepted_tokens,
            "rejected drafts": stats.drafted_tokens - stats.accepted_tokens,
            "took back over a block": engine.guides.most_retracted > BLOCK_SIZE,
            "ran ahead with a draft": runner.fed_with_drafts or not overlap,
            "filled the pipeline": stages in (1, runner.most_in_flight),
        }
        return outcomes + Counter({"all together": all(together.values())})
    finally:
        engine.close()


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("bulkhead.engine.loop._PATIENCE_SECONDS", 0.001)
    monkeypatch.setattr("bulkhead.engine.loop.STALL_SECONDS", 0.005)
    monkeypatch.setattr("bulkhead.engine.masks.STALL_SECONDS", 0.005)


@pytest.mark.parametrize(
    "loop", ["overlapped", *(pytest.param(each, marks=pytest.mark.slow) for each in ("plain", "pipelined"))]
)
def test_random_traffic(loop):
    seen = sum((run_history(seed, loop) for seed in range(12)), Counter())
    assert set(seen) >= {"finished", "scored", "cancelled", "evicted", "model fault", "guide fault", "all together"}
