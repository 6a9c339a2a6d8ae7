"""Each kind of guide, and what it outranks, on the real server."""

import json
import re

import pytest
import tritonclient.grpc as grpc

from support.chats import PET, assert_valid, chat, content, guided

EOS, NEWLINE = "2", "198"
TAG = {"type": "tag", "begin": "<pet>", "content": {"type": "json_schema", "json_schema": PET}, "end": "</pet>"}


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"json": PET}, r'\{"name": ".*", "legs": \d\}'),
        ({"json": json.dumps(PET)}, r'\{"name": ".*", "legs": \d\}'),
        ({"json_object": True}, r"\{.*\}"),
        ({"regex": r"[A-Z]{2}-\d{3}"}, r"[A-Z]{2}-\d{3}"),
        ({"choice": ["🦉 梟", "a|b.*"]}, r"🦉 梟|a\|b\.\*"),
        ({"grammar": 'root ::= pet " and " pet\npet ::= "cat" | "dog"'}, "(cat|dog) and (cat|dog)"),
        ({"structural_tag": {"type": "structural_tag", "format": TAG}}, r'<pet>\{"name": ".*", "legs": \d\}</pet>'),
    ],
)
def test_each_kind_streamed_and_whole(server, guide, pattern):
    body = chat('Repeat: {"name": "Rex", "legs": 4}', structured_outputs=guide)
    status, completion = server.chat(body)
    assert status == 200 and completion["choices"][0]["finish_reason"] == "stop"
    assert re.fullmatch(pattern, content(completion))
    chunks = [json.loads(each["chat_response"][0]) for each in server.infer({"chat_request": body | {"stream": True}})]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == content(completion)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert chunks[-1]["usage"]["total_tokens"] == completion["usage"]["total_tokens"]


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ['"', "legs"], "stop_token_ids": list(range(4000))},
        {"min_tokens": 70},
        {"ignore_eos": True},
        {"logit_bias": {EOS: 100, "1": 100, NEWLINE: 100}, "max_tokens": 300},
        {"logit_bias": {EOS: -100}},
        {"n": 3, "temperature": 1.5, "seed": 1, "logprobs": True, "top_logprobs": 5},
    ],
)
def test_the_guide_outranks_sampling_settings(server, fields):
    status, completion = server.chat(guided(**fields))
    assert status == 200 and len(completion["choices"]) == fields.get("n", 1)
    assert_valid(completion)


def test_max_tokens_cuts_an_answer_and_says_so(server):
    whole = server.chat(guided())[1]
    for spare, reason in ((1, "stop"), (-2, "length")):  # it takes a token to see that `4,` is not `4,000`
        cut = server.chat(guided(max_tokens=whole["usage"]["completion_tokens"] + spare))[1]
        assert cut["choices"][0]["finish_reason"] == reason and content(whole).startswith(content(cut))


def test_an_answer_that_only_validation_catches_is_an_error_with_no_finish_reason(server):
    schema = {"type": "string", "pattern": "^[(]$", "format": "regex"}
    body = guided(schema)
    status, message = server.chat(body)
    assert status == 400 and message.startswith("Guided decoding error: ") and '"format"' in message
    _, events = server.post("/v2/models/llm/generate_stream", {"chat_request": json.dumps(body), "stream": True})
    *chunks, last = [json.loads(line.removeprefix("data: ")) for line in events.split("\n") if line]
    assert '"format"' in last["error"]
    assert not any(json.loads(chunk["chat_response"])["choices"][0]["finish_reason"] for chunk in chunks)


def test_token_ids_in_with_guide_tensors_and_only_the_wanted_output(server):
    tensors = {"input_ids": [504, 3575], "guided_decoding_guide_type": "regex", "guided_decoding_guide": "x{40}"}
    wanted = [grpc.InferRequestedOutput("text_output")]
    assert server.infer(tensors | {"return_finish_reason": True}, outputs=wanted) == [{"text_output": ["x" * 40]}]
