"""Overlapped steps give the answers that plain steps give."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from bulkhead.config.settings import Settings
from bulkhead.model.loading import load_runner
from bulkhead.speculation.throttle import DraftThrottle, StepTimes
from bulkhead_render import Guide
from support import SMOL
from support.engines import Call, assert_nothing_left, make_engine
from support.models import tiny_model
from support.parity import SQUEEZED, check_against, mixed_prompts
from support.stand_ins import CacheReadingRunner, Overlapping, reference, stand_in_engine

TEXT = "Maria Gonzalez, 41, is a marine biologist who lives in Valparaiso. Give her details."
FIELDS = {"full_name": {"type": "string"}, "age_in_years": {"type": "integer"}, "home_town": {"type": "string"}}


def schema(fields):
    return Guide("json_schema", json.dumps({"type": "object", "properties": fields, "required": list(fields)}))


def answers(engine):
    """Drafts, stops, penalties, a guide that takes tokens back, a guide's error and a cancelled neighbour, at once."""
    sampled = {"temperature": 0.9, "max_tokens": 24}
    cancelled = Call(engine, "Tell me a story.", max_tokens=200, ignore_eos=True)
    picky = schema({"number": {"type": "integer", "multipleOf": 7, "minimum": 100}, "town": {"type": "string"}})
    calls = [
        Call(engine, TEXT, schema(FIELDS), max_tokens=40),
        Call(engine, TEXT, schema(FIELDS), seed=1, n=2, **sampled),
        Call(engine, TEXT, picky, seed=2, **sampled),
        Call(engine, TEXT, schema(FIELDS), max_tokens=9, logprobs=2),
        Call(engine, f"Repeat this: {TEXT}", max_tokens=30, stop="lives"),
        Call(engine, "Count: 1, 2, 3, 1, 2, 3,", seed=3, frequency_penalty=0.5, min_tokens=6, **sampled),
    ]
    broken = Call(engine, TEXT, Guide("regex", "Maria (yes|no)"), bad_words=["yes", "y", "ye", "no", "n", " "])
    calls[3].wait()
    engine.cancel(cancelled.request)
    found = [
        [(call.tokens(index), call.outputs(index)[-1].finish_reason) for index in range(call.request.params.n)]
        for call in calls
    ]
    assert cancelled.wait().cancelled and broken.error.startswith("Guided decoding error: ")
    assert_nothing_left(engine)
    return found, [call.text for call in calls], broken.error


@pytest.fixture(scope="module")
def runner():
    return load_runner(Settings(model=SMOL, device="cpu", dtype="float32", kv_cache_tokens=224))


@pytest.fixture(scope="module")
def plain(runner):
    with closing(make_engine(runner=runner, proposers=())) as engine:
        return answers(engine)


@pytest.mark.slow
@pytest.mark.parametrize("free_rows", [0, 16], ids=["always", "by turns"])
def test_seeded_answers_are_those_of_plain_steps(runner, plain, free_rows, monkeypatch):
    monkeypatch.setattr("bulkhead.speculation.policy._BOOKKEEPING_ROWS", 1)
    with closing(make_engine(runner=(overlapping := Overlapping(runner, free_rows)))) as engine:
        assert answers(engine) == plain
        stats = engine.stats()
    assert json.loads(plain[1][0])["age_in_years"] == 41
    assert overlapping.fed and (free_rows or overlapping.fed_with_drafts)
    assert stats.preemptions and 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next"])
def test_chunks_windows_recurrent_states_and_wrong_drafts_give_transformers_tokens(family, tmp_path):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    runner = Overlapping(load_runner(Settings(model=str(tmp_path), device="cpu", dtype="float32", **SQUEEZED)))
    check_against(model, tmp_path, mixed_prompts(), runner=runner)
    assert runner.fed_with_drafts


def test_samples_share_a_prompt_that_is_still_in_flight():
    runner, computed = CacheReadingRunner(sequences=8, batch_tokens=40, overlap=True), []
    runner.fault = lambda batch: computed.append(len(batch.tokens))
    with closing(stand_in_engine(runner, proposers=())) as engine:
        call = Call(engine, prompt := [1, 2, 3] * 32 + [4], n=4, max_tokens=3)
        assert [call.tokens(index) for index in range(4)] == [reference(prompt, 3, None)] * 4
    assert sum(computed) == 96 + 4 * 3, "a block was computed twice, or a step ran past max_tokens"


def test_guided_drafts_yield_only_while_the_device_idles_for_their_masks():
    def drafting_after(times):
        for _ in range(100):
            throttle.record(times)
        return throttle.allows(np.arange(100)).sum()

    throttle = DraftThrottle()
    assert drafting_after(StepTimes(total=12, for_masks=8, for_device=2)) == 100
    assert drafting_after(StepTimes(total=40, for_masks=3, for_device=0)) == 100
    assert drafting_after(StepTimes(total=30, for_masks=20, for_device=0)) == 0
    assert drafting_after(StepTimes(total=12, for_masks=4, for_device=5)) == 100


@pytest.mark.slow
def test_a_hybrid_whose_guide_takes_tokens_back_gives_the_answers_of_plain_steps(tmp_path):
    tiny_model("qwen3_next").save_pretrained(tmp_path)
    runner = load_runner(Settings(model=str(tmp_path), device="cpu", dtype="float32"))
    picky = schema({name: {"type": "integer", "multipleOf": 7, "minimum": 100, "maximum": 9999} for name in "ab"})

    def answers(runner, **options):
        with closing(make_engine(runner=runner, **options)) as engine:
            calls = [Call(engine, TEXT, picky, seed=seed, temperature=1, max_tokens=60) for seed in range(4)]
            return [call.tokens() for call in calls], engine.stats().drafted_tokens

    (plain, _), overlapping = answers(runner, proposers=()), Overlapping(runner)
    assert answers(overlapping)[0] == plain and overlapping.fed
    overlapping.capacity = replace(overlapping.capacity, drafts_are_cheap=False)
    assert answers(overlapping) == (plain, 0)
