"""Drafts change how many steps an answer takes, and nothing else."""

import json
import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from bulkhead.config.settings import Settings
from bulkhead.engine.slots import MaskState
from bulkhead.model.loading import load_draft_runner, load_runner, load_whole
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.tokens import TokenTable
from bulkhead.speculation import suffix
from bulkhead.speculation.chain import DraftBudget, Lookups, propose
from bulkhead.speculation.ngram import as_text
from bulkhead.speculation.policy import DraftPolicy
from bulkhead_render import Guide, Reasoning
from support import SMOL
from support.engines import Call, assert_nothing_left, chat_ids, make_engine, smol_renderer
from support.models import VOCABULARY

pytestmark = pytest.mark.slow

FIELDS = {"traveller_name": {"type": "string", "maxLength": 30}, "destination": {"enum": ["Valparaiso", "Reykjavik"]}}
TRIP = Guide("json_schema", json.dumps({"type": "object", "properties": FIELDS, "required": list(FIELDS)}))
SET = Guide(
    "json_schema",
    json.dumps({"items": {"enum": ["fig", "figs", "plum"]}, "type": "array", "minItems": 3, "uniqueItems": True}),
)
CAPITAL = Guide("json_schema", '{"type": "string", "x-quote": true}', sources=("Osaka, Now, The, oSLo, nORWAY",))
NOTE = "As JSON: Wilhelmina Okonkwo is flying to Reykjavik."
THOUGHT = "<think>It is north.</think>"
REQUESTS = {
    "guided": {"prompt": NOTE, "guide": TRIP, "logprobs": 1},
    "cut inside a draft": {"prompt": NOTE, "guide": TRIP, "max_tokens": 4},
    "seeded": {"prompt": NOTE, "guide": TRIP, "temperature": 1, "seed": 3, "frequency_penalty": 0.5},
    "refused repeats": {"prompt": "As a JSON list: fig, fig, fig, fig.", "guide": SET, "temperature": 0.5, "seed": 1},
    "closed": {"prompt": NOTE, "guide": replace(TRIP, closes=True), "max_tokens": 19, "logprobs": 0},
    "respelt": {"prompt": "As a JSON string: which city is Norway's capital?", "guide": CAPITAL, "logprobs": 0},
    "copying": {
        "prompt": smol_renderer().encode("red fish, blue fish; " * 4),
        "max_tokens": 14,
        "stop": "; red fish, blue",
    },
    "past EOS": {"prompt": smol_renderer().encode("Yes, sir.<|im_end|> Then " * 5), "max_tokens": 14},
    "past the grammar": {"prompt": smol_renderer().encode("1 2 3 4 5 6; " * 3), "guide": Guide("regex", r"(\d ){3}")},
    "across the end of reasoning": {
        "prompt": smol_renderer().encode(f"{THOUGHT}Oslo or so\n" * 4 + "<think>"),
        "guide": Guide("choice", '["Valparaiso", "Reykjavik"]', reasoning=Reasoning("<think>", "</think>", True)),
        "max_tokens": 30,
    },
}


def answers(engine):
    calls = {name: Call(engine, **request) for name, request in REQUESTS.items()}
    return {name: (call.tokens(), call.text, call.reason) for name, call in calls.items()}


@pytest.fixture(scope="module")
def runner():
    return load_runner(Settings(model=SMOL, device="cpu", dtype="float32", kv_cache_tokens=2048))


@pytest.fixture(scope="module")
def undrafted(runner):
    engine = make_engine(runner=runner, proposers=())
    results = answers(engine)
    assert engine.stats().drafted_tokens == 0
    engine.close()
    assert results["across the end of reasoning"][1].startswith("It is north.</think>")
    assert [reason for _, _, reason in results.values()].count("length") == 2
    return results


@pytest.mark.parametrize("proposer", ["forced", "ngram", "model"])
def test_each_proposer_leaves_the_answers_as_they_are(runner, undrafted, proposer):
    draft_runner = None
    if proposer == "model":  # the same model in bf16: a draft that is nearly always right
        settings = Settings(model=SMOL, draft_model=SMOL, device="cpu", dtype="bfloat16")
        draft_runner = load_draft_runner(settings, load_whole(settings), runner.capacity)
    engine = make_engine(runner=runner, draft_runner=draft_runner, proposers=() if draft_runner else (proposer,))
    try:
        assert answers(engine) == undrafted
        assert engine.stats().accepted_tokens >= 10
        assert_nothing_left(engine)
    finally:
        engine.close()


def test_earlier_answers_leave_the_answers_as_they_are(runner, undrafted):
    engine = make_engine(runner=runner, proposers=("suffix",))
    try:
        assert answers(engine) == undrafted
        drafted = engine.stats().accepted_tokens
        assert answers(engine) == undrafted and engine.stats().accepted_tokens >= drafted + 10
    finally:
        engine.close()


@pytest.mark.parametrize("guide", [None, Guide("regex", "[A-Za-z ,.]{200}")], ids=["plain", "guided"])
def test_earlier_answers_are_drafted_only_for_those_who_share_the_prefix_cache(runner, guide):
    engine = make_engine(runner=runner, proposers=("suffix",))

    def drafted(**scope):
        before = engine.stats().drafted_tokens
        Call(engine, TokenPrompt(chat_ids("Why is the sky blue?"), **scope), guide, max_tokens=12).tokens()
        return engine.stats().drafted_tokens - before

    try:
        assert [drafted(user="ada"), drafted(user="eve"), drafted(user="ada", salt=b"other")] == [0, 0, 0]
        assert drafted(user="ada") >= 8
    finally:
        engine.close()


def test_the_longest_suffix_gives_its_commonest_follower():
    earlier = suffix.EarlierAnswers()
    for tokens in ([1, 2, 3, 4, 5], [9, 9, 3, 4, 6], [8, 3, 4, 6], [3, 4, 7]):
        earlier.add("ada", tokens)
    guesses = [suffix.guess(earlier.of("ada"), as_text(tail)) for tail in ([1, 2, 3, 4], [0, 3, 4], [4, 7], [4])]
    assert guesses == [(5, "suffix-4"), (6, "suffix-disputed"), None, None]


def test_the_chained_proposers_leave_the_answers_as_they_are(engine, undrafted):
    assert answers(engine) == undrafted


@pytest.mark.parametrize("patience", [5, 0], ids=["in time", "late"])
def test_masks_that_are_filled_during_the_forward_pass_give_the_same_answers(runner, undrafted, monkeypatch, patience):
    monkeypatch.setattr(runner, "capacity", replace(runner.capacity, asynchronous=True, free_rows=0))
    monkeypatch.setattr("bulkhead.engine.loop._PATIENCE_SECONDS", patience)
    engine, forward, overlapped = make_engine(runner=runner), runner.forward, []
    send, held, loop = engine.guides.send, [], engine._loop

    def is_due_in_step(request):
        slot = loop.masks.slot_of.get(request[0])
        return slot is not None and loop.scheduler.cache.slots.mask_state[slot] == MaskState.DUE_IN_STEP

    def send_after_the_pass_began(requests, closed):
        held.extend(([each], []) for each in requests if is_due_in_step(each))
        send([each for each in requests if not is_due_in_step(each)], closed)

    def forward_then_fill(batch):
        result = forward(batch)
        overlapped.extend(held)
        while held:
            send(*held.pop(0))
        return result

    monkeypatch.setattr(engine.guides, "send", send_after_the_pass_began)
    monkeypatch.setattr(runner, "forward", forward_then_fill)
    try:
        assert answers(engine) == undrafted
        assert len(overlapped) >= 5
    finally:
        engine.close()


def test_sampled_output_keeps_its_distribution(engine):
    """Every first token is verified against a draft; a verifier that favoured its drafts would fail by far."""
    prompt, guide = smol_renderer().encode("Digits: 3 7 3 1 3 4 3 "), Guide("regex", "[0-9][0-9 ]{3}")
    (report,) = Call(engine, prompt, guide, max_tokens=1, logprobs=10).outputs()[0].logprobs
    drafted, seen = engine.stats().drafted_tokens, Counter()
    for seed in range(150):
        call = Call(engine, prompt, guide, temperature=1, max_tokens=2, seed=seed, n=2)
        seen.update(call.tokens(index)[0] for index in range(2))
    assert engine.stats().drafted_tokens - drafted > 100
    expected = {token: 300 * math.exp(logprob) for token, logprob in report.top}
    chi_squared = sum((seen[token] - count) ** 2 / count for token, count in expected.items())
    assert len(expected) == 10 and chi_squared < 27.9  # 9 degrees of freedom, p = 0.001


def smol_table():
    return TokenTable(smol_renderer().tokenizer, VOCABULARY, ())


def lookups_in(tokens):
    """Only by n-grams."""
    lookups = Lookups(smol_table(), ())
    lookups.extend(tokens)
    return lookups


@pytest.mark.parametrize(
    ("written", "rest", "kinds"),
    [
        ('{"city": "L', "isbon", {"text-inside"}),
        ('{"name": "Am', "ara Fontaine", {"text-inside", "text-next"}),
        ('{"order": 4', "8213", {"text-inside"}),
    ],
)
def test_a_copied_value_is_drafted_however_the_input_split_it(written, rest, kinds):
    table, rates = smol_table(), dict.fromkeys(["text-inside", "text-next"], 1.0)
    rates |= dict.fromkeys(["text-after", *(f"ngram-{length}" for length in range(1, 7))], 0.0)

    def ids(text):
        return table.tokenizer.encode(text).ids

    lookups = Lookups(table, ids("Order 48213: Amara Fontaine from Lisbon bought 14 HAL lamps."))
    lookups.extend(ids(written))
    draft = propose(DraftBudget(16, 0.5, rates), lookups)
    assert (table.join(draft.tokens[: draft.length]).decode(), {*draft.kinds[: draft.length]}) == (rest, kinds)


def test_drafts_shorten_with_load_and_with_misses():
    policy, ngrams = DraftPolicy(["ngram"], 16, free_rows=12), lookups_in([*range(30), *range(6)])

    def draft(running):
        return propose(policy.budget("group", running, room=100), ngrams)

    assert draft(1).length > draft(16).length > draft(128).length == 0
    for _ in range(150):
        policy.score("group", draft(1), [99])
    assert draft(1).length == 0
    for _ in range(150):
        policy.score("group", draft(1), [6])
    assert draft(1).length > 1, "a guess that is not run is still scored, so drafting recovers"


def test_a_draft_chains_forced_text_and_lookup_and_ends_at_an_illegal_token():
    class Walk:
        depth = 0

        def forced(self):
            return {0: [1, 2], 4: [9]}.get(self.depth, [])

        def habit(self):
            return None

        def allows(self, token):
            return token != 8

        def step(self, token):
            self.depth += 1

    rates = dict.fromkeys(["forced", "forced-end", *(f"ngram-{length}" for length in range(1, 7))], 1.0)
    assert propose(DraftBudget(16, 0.5, rates), lookups_in([2, 3, 4, 5, 9, 8, 0]), walk=Walk()).tokens == [
        1,
        2,
        3,
        4,
        9,
    ]


def test_a_heads_guesses_are_masked_and_chain_with_forced_text():
    def draft(hint, forced, refused=()):
        steps = []
        walk = SimpleNamespace(step=steps.append, habit=lambda: None, allows=lambda token: token not in refused)
        walk.forced = lambda: forced.get(len(steps), [])
        budget = DraftBudget(16, 0.01, dict.fromkeys(["forced", "forced-end", "model-4", "model-masked"], 0.9))
        return propose(budget, lookups_in([0]), [(ranked, "model-4") for ranked in hint], walk).tokens

    assert draft([[1], [2], [3]], forced={0: [1], 3: [7, 8]}) == [1, 2, 3, 7, 8]
    assert draft([[1], [2, 5, 6], [3]], forced={2: [7]}, refused={2, 5}) == [1, 6, 7]
    assert draft([[1], [2]], forced={0: [4]}) == [4], "what followed another token is no guess"
