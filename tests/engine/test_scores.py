"""The logprobs of a prompt's own tokens, against transformers' forward pass."""

import random
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from bulkhead.errors import RequestError
from support import SMOL
from support.engines import Call, assert_nothing_left, make_engine, smol_renderer
from support.models import tiny_model
from support.stand_ins import CacheReadingRunner, stand_in_engine


@torch.inference_mode()
def assert_scores(call, model, alternatives=0):
    prompt, first = call.request.prompt.token_ids, call.request.scored_from
    logprobs = model(torch.tensor([prompt])).logits[0, first - 1 : -1].log_softmax(-1)
    own = logprobs[range(len(logprobs)), prompt[first:]]
    np.testing.assert_allclose([each.logprob for each in call.scores], own, atol=1e-3)
    tops = [[logprob for _, logprob in each.top] for each in call.scores]
    np.testing.assert_allclose(tops, logprobs.topk(alternatives).values, atol=1e-3)
    assert [each.rank == 1 for each in call.scores] == (own == logprobs.max(-1).values).tolist()


def test_a_real_model_with_and_without_a_cached_prefix(engine):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    text = " ".join(f"Item {number} costs {number * 7} crowns." for number in range(20))
    prompt = smol_renderer().encode(text)
    answer = Call(engine, prompt, max_tokens=3).tokens()  # leaves the keys and values, but no scores
    first = Call(engine, prompt, max_tokens=3, prompt_logprobs=1, n=2)
    assert_scores(first, model, 1)
    assert len(prompt) > engine.capacity.batch_tokens and first.tokens(0) == first.tokens(1) == answer
    for alternatives, is_reused in ((0, True), (3, False), (2, True)):
        again = Call(engine, [*prompt, 30, 198], max_tokens=0, prompt_logprobs=alternatives)
        assert_scores(again, model, alternatives)
        assert (again.tokens(), again.reason) == ([], "length")
        assert (again.wait().cached_tokens > len(prompt) - 17) == is_reused


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "granitemoehybrid"])
def test_windows_and_recurrent_layers(family, tmp_path):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    shared = random.Random(0).choices(range(3, 500), k=70)
    options = {"dtype": "float32", "max_num_batched_tokens": 24, "compiler": "support.compilers:NoGuides"}
    with closing(make_engine(tmp_path, **options)) as engine:
        for first in (1, 70, 1):
            scoring = {"max_tokens": 0, "prompt_logprobs": 0, "scored_from": first}
            for call in [Call(engine, [*shared, ending, first, 9], **scoring) for ending in range(3, 6)]:
                assert_scores(call, model)
        assert_nothing_left(engine)


@pytest.mark.parametrize(("first", "most_each"), [(1, 21), (203, 8)])
def test_continuations_share_their_prompt_and_few_logits_exist_at_once(first, most_each):
    runner, steps = CacheReadingRunner(blocks=256, sequences=8), []
    runner.fault = steps.append
    with closing(stand_in_engine(runner)) as engine:
        prompt = random.Random(0).choices(range(1, 9), k=203)
        scoring = {"max_tokens": 0, "prompt_logprobs": 0, "scored_from": first}
        calls = [Call(engine, [*prompt, ending, ending, 1], **scoring) for ending in range(1, 21)]
        assert [len(call.scores) for call in calls] == [206 - first] * 20
    assert sum(len(batch.tokens) for batch in steps) <= len(prompt) + 20 * most_each
    assert max(len(batch.scored) for batch in steps) <= 8 + 3 and not any(len(batch.sampled) for batch in steps)


def test_the_shortest_and_the_longest_prompt():
    with closing(stand_in_engine()) as engine:
        longest = [1] * engine.capacity.context
        assert Call(engine, [1], max_tokens=0, prompt_logprobs=0).scores == []
        assert len(Call(engine, longest, max_tokens=0, prompt_logprobs=0).scores) == len(longest) - 1
        with pytest.raises(RequestError, match="maximum context length"):
            Call(engine, longest, max_tokens=1, prompt_logprobs=0)
