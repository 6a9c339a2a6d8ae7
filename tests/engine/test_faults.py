"""Whatever goes wrong, only the guilty request fails, and nothing is left behind."""

import contextlib
import json
import time
from dataclasses import replace

import psutil
import pytest

from bulkhead.config.settings import Settings
from bulkhead.errors import BusyError, StoppedError
from bulkhead.guides.pool import compile_cache, process, slow_helpers
from bulkhead.guides.pool.handles import guide_key
from bulkhead.guides.pool.pool import GuidePool
from bulkhead.model.loading import load_runner
from bulkhead.model.runner import DeviceLostError
from bulkhead_render import Guide
from support import eventually
from support.engines import Call, assert_nothing_left, make_engine, smol_renderer
from support.models import tiny_model

pytestmark = pytest.mark.slow

PROMPT = list(range(300, 340))
CURSED = 14
"""It and the next are special tokens, which no guided answer has."""


def guide(title="innocent"):
    fields = {f"field_number_{index}": {"enum": ["north wind", "south wind"]} for index in range(6)}
    return Guide(
        "json_schema", json.dumps({"title": title, "type": "object", "properties": fields, "required": list(fields)})
    )


class Sabotaged:
    """A real runner whose steps go through `fault` first."""

    def __init__(self, runner):
        self._runner, self.capacity = runner, runner.capacity
        self.copy_block = runner.copy_block
        self.fault = lambda batch: None

    def forward(self, batch):
        self.fault(batch)
        return self._runner.forward(batch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model whose embedding of one token is NaN."""
    model, path = tiny_model("llama"), tmp_path_factory.mktemp("model")
    model.model.embed_tokens.weight.data[CURSED + 1] = float("nan")
    model.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def runner(folder):
    return Sabotaged(load_runner(Settings(model=str(folder), device="cpu", dtype="float32")))


@pytest.fixture(scope="module")
def faulty_engine(runner):
    engine = make_engine(runner=runner, compiler="support.compilers:Faulty")
    yield engine
    engine.close()


@pytest.fixture
def engine(faulty_engine, runner, monkeypatch):
    monkeypatch.setattr(process, "FROZEN_SECONDS", 0.5)
    monkeypatch.setattr(slow_helpers, "CPU_SECONDS", 0.5)
    yield faulty_engine
    runner.fault = lambda batch: None
    assert_nothing_left(faulty_engine)


@pytest.fixture(scope="module")
def expected(faulty_engine):
    results = [call.text for call in innocents(faulty_engine)]
    assert len(json.loads(results[0])) == 6
    return results


def innocents(engine):
    return [
        Call(engine, PROMPT, guide()),
        Call(engine, PROMPT, max_tokens=60, ignore_eos=True),
        Call(engine, [5], guide()),
    ]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        *[(f"{stage} raise", "injected") for stage in ("prepare", "compile", "forced_text", "fill_mask", "accept")],
        *[(f"{stage} raise", "injected") for stage in ("rollback", "validate")],
        *[(f"{stage} crash", "crashed") for stage in ("prepare", "fill_mask", "rollback", "validate")],
        *[(f"{stage} hang", "froze") for stage in ("compile", "accept")],
        *[(f"{stage} spin", "took too long") for stage in ("compile", "fill_mask", "validate")],
        ("compile hog", "memory"),
        ("accept refuse", "refused token"),
        ("fill_mask empty", "dead end"),
    ],
)
def test_a_fault_in_a_helper_fails_only_its_request(engine, expected, fault, cause):
    before, guilty, after = innocents(engine), Call(engine, PROMPT, guide(fault), n=2), innocents(engine)
    tier = "Internal error: " if fault.endswith("raise") else "Guided decoding error: "  # an exception is our own fault
    assert guilty.error.startswith(tier) and cause in guilty.error
    assert not any(output.finish_reason for update in guilty.updates for output in update.outputs)
    assert [call.text for call in before + after] == expected * 2


def test_free_text_that_a_stop_word_ends_is_validated_too(engine):
    def call(title):
        free = Guide("regex", f'[a-z]*("title": "{title}")?', free_text=True)
        return Call(engine, PROMPT, free, stop="a", logit_bias={smol_renderer().encode("a")[0]: 100})

    assert (call("innocent").reason, call("innocent").outputs()[-1].stop_reason) == ("stop", "a")
    assert "injected" in call("validate raise").error


@pytest.mark.parametrize("fault", ["prepare slow", "compile slow"])
def test_a_slow_guide_is_served(engine, expected, fault):
    assert Call(engine, PROMPT, guide(fault)).text == expected[0]


def test_quick_guides_pass_a_slow_compile_and_a_slow_mask(engine, expected, monkeypatch):
    """Each slow one is known to be at work before the quick one comes, and would keep a shared helper for good."""
    monkeypatch.setattr(slow_helpers, "CPU_SECONDS", 600)
    monkeypatch.setattr(compile_cache, "DEADLINE_SECONDS", 6)
    slow = [Call(engine, PROMPT, guide(f"{stage} spin {stage}")) for stage in ("prepare", "fill_mask")]
    eventually(lambda: len(spinning_helpers()) == 2)
    assert Call(engine, PROMPT, guide("never seen before")).text == expected[0]
    assert not any(call.ended for call in slow)
    assert "took too long" in slow[0].error
    end_slow_calls(engine, slow[1:])


def spinning_helpers():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.nice() >= process.SLOW_NICENESS and child.status() == psutil.STATUS_RUNNING:
                found.append(child)
    return found


def end_slow_calls(engine, calls):
    for call in calls:
        engine.cancel(call.request)
        call.wait()
    eventually(lambda: [helper.kill() for helper in spinning_helpers()] == [] and not engine.stats().matchers)


@pytest.mark.parametrize("tenant", [("other",), ()], ids=["another tenant", "the same"])
def test_one_clients_slow_guides_do_not_shut_out_anothers(engine, expected, monkeypatch, tenant):
    monkeypatch.setattr(slow_helpers, "CPU_SECONDS", 600)
    monkeypatch.setattr(slow_helpers, "MAX_HELPERS", 2)
    hogs = [Call(engine, PROMPT, guide(f"fill_mask spin {index} {tenant}")) for index in range(2)]
    eventually(lambda: len(spinning_helpers()) == 2)
    assert Call(engine, PROMPT, guide(f"compile slow {tenant}"), tenant).text == expected[0]
    assert not any(call.ended for call in hogs)
    end_slow_calls(engine, hogs)


def test_more_users_than_places_can_follow_one_slow_guide(engine, monkeypatch):
    monkeypatch.setattr(slow_helpers, "MAX_HELPERS", 1)
    monkeypatch.setattr(slow_helpers, "_TIME_SLICE_SECONDS", 600)
    slow = Guide("regex", '(a b )*"title": "compile slow"')
    endless = {"max_tokens": 400, "logit_bias": dict.fromkeys(smol_renderer().encode("a b "), 100)}
    with monkeypatch.context() as held:
        held.setattr(GuidePool, "_leave_helper", lambda *_: None)  # as if the first answer went on
        Call(engine, PROMPT, replace(slow, scope=b"ada"), ("key", "ada"), **endless).wait()
        assert Call(engine, PROMPT, replace(slow, scope=b"eve"), ("key", "eve"), **endless).tokens()
    for helper in low_priority_helpers():
        helper.kill()


def low_priority_helpers():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.nice() >= process.SLOW_NICENESS and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


def test_an_idle_slow_helper_is_ended(engine, monkeypatch):
    assert Call(engine, PROMPT, guide("compile slow and then idle")).reason == "stop" and low_priority_helpers()
    monkeypatch.setattr(slow_helpers, "IDLE_SECONDS", 0.1)
    eventually(lambda: not low_priority_helpers())


def test_a_long_input_or_another_scope_is_judged_apart():
    quoting = Guide("json_schema", '{"type": "string", "x-quote": true}', sources=("A short note.",))
    others = [replace(quoting, sources=("word " * 9000,)), replace(quoting, scope=b"another key")]
    assert guide_key(replace(quoting, sources=("Another note.",))) == guide_key(quoting) not in map(guide_key, others)


def test_slowness_is_logged_and_counted_and_expires(engine, monkeypatch, caplog):
    caplog.set_level("INFO", "bulkhead")
    before, compiles = engine.stats().slow_guides, engine.guides.compile_cache.compile_seconds
    for seconds, trials in ((300, 1), (0, 2)):
        monkeypatch.setattr(compile_cache, "SLOW_SECONDS", seconds)
        compiles.clear()
        for _ in range(2):
            assert Call(engine, PROMPT, guide(f"compile slow {seconds}")).reason == "stop"
        assert len(compiles) == trials
    assert engine.stats().slow_guides - before == caplog.text.count("runs at low priority: compiling it took") == 3


def test_a_helper_that_is_killed_at_work_demotes_no_guide(engine, expected, tmp_path):
    before = engine.stats().slow_guides
    assert Call(engine, PROMPT, guide(f"fill_mask crash-once {tmp_path}/crashed")).text == expected[0]
    assert (tmp_path / "crashed").exists() and engine.stats().slow_guides == before


def test_a_refusal_is_remembered_but_not_a_crash_or_a_fault_of_ours(engine, monkeypatch):
    monkeypatch.setattr(compile_cache, "_RETRY_SECONDS", 0)
    compiles = engine.guides.compile_cache.compile_seconds
    for bad, tries in ((Guide("regex", "(unclosed"), 1), (guide("compile crash"), 2), (guide("prepare raise"), 2)):
        compiles.clear()
        assert Call(engine, PROMPT, bad).error == Call(engine, PROMPT, bad).error != "None"
        assert len(compiles) == tries


def test_nan_logits_fail_their_row_only_and_poison_nobody_later(engine, expected):
    before, guilty = innocents(engine), Call(engine, [*PROMPT, *[CURSED + 1] * 40])
    assert guilty.error.startswith("Internal error: ") and "NaN" in guilty.error
    assert [call.text for call in before + innocents(engine)] == expected * 2


def test_after_an_exception_in_a_forward_pass_the_innocent_go_on(engine, runner, expected):
    def fault(batch):
        if CURSED in batch.tokens:
            raise ValueError("injected")

    runner.fault = fault
    before, guilty = innocents(engine), Call(engine, [*PROMPT, CURSED])
    assert guilty.error.startswith("Internal error: ")
    assert [call.text for call in before] == expected


def test_out_of_memory_preempts_and_retries(engine, runner, expected):
    def fault(batch):
        if len(batch.tokens) > 5 or CURSED in batch.tokens:
            raise MemoryError

    runner.fault, preemptions = fault, engine.stats().preemptions
    calls, hopeless = innocents(engine), Call(engine, [CURSED])
    assert [call.text for call in calls] == expected and "out of memory" in hopeless.error
    assert engine.stats().preemptions > preemptions


def test_a_failing_draft_model_costs_only_its_guesses(folder, runner, expected):
    draft_runner, attempts = Sabotaged(load_runner(Settings(model=str(folder), device="cpu"))), []
    draft_runner.fault = lambda batch: attempts.append(batch) or 1 / 0
    engine = make_engine(runner=runner, draft_runner=draft_runner, compiler="support.compilers:NoGuides", proposers=())
    assert Call(engine, PROMPT, max_tokens=60, ignore_eos=True).text == expected[1]
    assert len(attempts) == 60 and engine.stats().drafted_tokens == 0
    engine.close()


def test_a_cancelled_request_ends_within_two_steps(engine, runner):
    steps = []
    runner.fault = lambda batch: (steps.append(1), time.sleep(0.02))
    call = Call(engine, PROMPT, n=2, ignore_eos=True)
    eventually(lambda: call.updates)
    engine.cancel(call.request)
    before = len(steps)
    assert call.wait().cancelled and len(steps) - before <= 2


def test_an_answer_is_cut_at_the_end_of_the_context(engine):
    call = Call(engine, [100] * 500, max_tokens=10**6, ignore_eos=True)
    assert (len(call.tokens()), call.reason) == (12, "length")


def test_a_full_queue_refuses_and_a_lost_device_fails_every_open_request(folder):
    runner = Sabotaged(load_runner(Settings(model=str(folder), device="cpu", max_num_seqs=2)))
    runner.fault = lambda batch: time.sleep(0.05)
    engine = make_engine(runner=runner, max_queued_seqs=1, compiler="support.compilers:NoGuides")
    calls = [Call(engine, PROMPT, ignore_eos=True) for _ in range(3)]
    with pytest.raises(BusyError, match="Server busy: "):
        Call(engine, PROMPT)

    def fault(batch):
        raise DeviceLostError("the GPU fell off the bus")

    runner.fault = fault
    assert all(call.error.startswith("Engine stopped: ") and "off the bus" in call.error for call in calls)
    with pytest.raises(StoppedError):
        Call(engine, PROMPT)
    engine.close()


def test_closing_drains_and_then_fails_what_remains(runner):
    runner.fault = lambda batch: time.sleep(0.02)
    engine = make_engine(runner=runner, compiler="support.compilers:NoGuides")
    short, long = (Call(engine, [5], ignore_eos=True, max_tokens=count, temperature=1, seed=0) for count in (3, 500))
    engine.close(drain_seconds=2)
    assert short.reason == "length" and long.error == "Engine stopped: the server is shutting down"
