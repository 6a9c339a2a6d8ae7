"""Scores of given text, on the gateway and on Triton. tests/engine/test_scores.py checks the numbers."""

import json

import pytest

from support.chats import chat
from support.engines import chat_ids, smol_renderer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEXT = "Héllo 🌍. The capital of France is Paris"
IDS = smol_renderer().encode(TEXT)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_with_logprobs(openai_client, max_tokens):
    request = {"model": "llm", "prompt": TEXT, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    reply = openai_client.completions.create(**request, n=2)
    for choice in reply.choices:
        table = choice.logprobs
        assert choice.text.startswith(TEXT) and len(table.tokens) == len(IDS) + max_tokens
        assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
        places = zip(table.tokens, table.text_offset, strict=True)
        assert all(choice.text.startswith(token, offset) for token, offset in places if "\ufffd" not in token)
        assert max(table.top_logprobs[len(IDS) - 1], key=table.top_logprobs[len(IDS) - 1].get) == " Paris"
    assert reply.usage.completion_tokens == 2 * max_tokens
    chunks = [chunk.choices[0] for chunk in openai_client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == table.text_offset


def test_the_generated_position_is_there_even_if_it_ends_the_answer(openai_client):
    """lm-evaluation-harness cuts off the last position, and would otherwise lose a token of the continuation."""
    ids = chat_ids("Hi")
    request = {"prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {"2": 100}}
    choice = openai_client.completions.create(model="llm", **request).choices[0]
    assert choice.finish_reason == "stop" and len(choice.logprobs.token_logprobs) == len(ids) + 1


def test_echo_alone(openai_client):
    choice = openai_client.completions.create(model="llm", prompt=TEXT, echo=True, max_tokens=0).choices[0]
    assert (choice.text, choice.logprobs) == (TEXT, None) and "prompt_logprobs" not in choice.model_extra


def assert_in_vllms_format(positions, ids):
    assert positions[0] is None and [int(next(iter(ranked))) for ranked in positions[1:]] == ids[1:]
    for ranked in positions[1:]:
        assert len(ranked) <= 2 and 1 in [each["rank"] for each in ranked.values()]
        assert all(each.keys() == {"logprob", "rank", "decoded_token"} for each in ranked.values())


def test_prompt_logprobs_on_every_route(gateway, server):
    body = {"prompt": TEXT, "max_tokens": 1, "prompt_logprobs": 1, "echo": True, "logprobs": 5}
    assert_in_vllms_format(gateway.call("/v1/completions", body)[1]["choices"][0]["prompt_logprobs"], IDS)
    assert_in_vllms_format(
        gateway.chat(chat("Hi", max_tokens=2, prompt_logprobs=1))[1]["prompt_logprobs"], chat_ids("Hi")
    )
    for model in ("llm", "llm_infer"):
        answer = server.generate({"text_input": TEXT, "max_tokens": 0, "prompt_logprobs": 1}, model)[1]
        assert_in_vllms_format(json.loads(answer["prompt_logprobs"]), IDS)
    assert "prompt_logprobs" not in server.generate({"text_input": TEXT, "max_tokens": 1})[1]


def test_continuations(server):
    endings = [smol_renderer().encode(text) for text in (" a small fish", " Paris")]
    settings = {"continuations": endings}
    (answer,) = server.infer({"input_ids": IDS[:-1], "sampling_parameters": settings})
    scored = json.loads(
        server.generate({"text_input": TEXT, "max_tokens": 0, "prompt_logprobs": 0})[1]["prompt_logprobs"]
    )
    unlikely, likely = answer["cumulative_logprob"]
    assert unlikely < likely == pytest.approx(scored[-1][str(IDS[-1])]["logprob"], abs=0.02)
