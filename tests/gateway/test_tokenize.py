import pytest

from support.commands import chat

TEXT = "<|im_start|>An owl 🦉"


def test_a_prompt_has_the_tokens_that_a_completion_reads_and_comes_back(gateway):
    _, answer = gateway.call("/tokenize", {"model": "llm", "prompt": TEXT, "return_token_strs": True})
    _, completion = gateway.call("/v1/completions", {"prompt": TEXT, "max_tokens": 1})
    assert answer["count"] == len(answer["tokens"]) == completion["usage"]["prompt_tokens"]
    assert answer["token_strs"][:3] == ["<|im_start|>", "An", "Ġowl"]
    assert answer["max_model_len"] == gateway.call("/v1/models/llm")[1]["max_model_len"]
    assert gateway.call("/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": TEXT})


def test_messages_have_the_tokens_that_a_chat_reads(gateway):
    body = chat(TEXT, tools=[{"name": "light"}])
    _, answer = gateway.call("/tokenize", body)
    assert answer["tokens"] == gateway.call("/v1/chat/completions/render", body)[1]["token_ids"]
    assert (answer["count"], answer["token_strs"]) == (gateway.chat(body)[1]["usage"]["prompt_tokens"], None)


def test_a_prompt_may_be_longer_than_the_context(gateway):
    assert gateway.call("/tokenize", {"prompt": " owl" * 200_000})[1]["count"] == 200_000


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {"content": "Hi"}, "exactly one of prompt and messages"),
        ("/tokenize", {"prompt": ["Hi"]}, "prompt must be a string"),
        ("/detokenize", {}, "tokens is required"),
        ("/detokenize", {"tokens": [1, 49152]}, "tokens[1] must be a token id from 0 to 49151"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
    ],
)
def test_a_bad_request_names_its_cause_and_needs_a_key(gateway, path, body, cause):
    status, answer = gateway.call(path, body)
    assert status == 400 and cause in answer["error"]["message"]
    assert gateway.call(path, body, headers={})[0] == 401
