import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from support import SMOL
from support.commands import chat, data_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

LAMP = {
    "type": "function",
    "function": {
        "name": "set_lamp",
        "parameters": {
            "type": "object",
            "properties": {"room": {"enum": ["kitchen", "porch"]}, "on": {"type": "boolean"}},
            "required": ["room", "on"],
        },
    },
}
IMAGE = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


def test_parse_gives_a_pydantic_model(openai_client):
    completion = openai_client.chat.completions.parse(**chat("My dog is 4.", max_tokens=40), response_format=Pet)
    assert isinstance(completion.choices[0].message.parsed, Pet)
    assert completion.choices[0].finish_reason == "stop"


def test_a_streamed_tool_call_goes_round(openai_client):
    request = chat("Switch the porch lamp on.", max_tokens=80, tools=[LAMP], parallel_tool_calls=False)
    with openai_client.chat.completions.stream(**request, tool_choice="required") as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "set_lamp")
    assert json.loads(call.function.arguments).keys() == {"room", "on"}

    request["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "The lamp is lit."}]
    reply = openai_client.chat.completions.create(**request | {"max_tokens": 4}, tool_choice="none")
    assert reply.choices[0].message.content


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_equals_the_whole_answer(gateway, include_usage):
    request = chat("Name a river.", logprobs=True, top_logprobs=2)
    whole = gateway.chat(request)[1]
    request |= {"stream": True, "stream_options": {"include_usage": include_usage}}
    *chunks, done = data_of(gateway.open("/v1/chat/completions", request))
    assert done == "[DONE]"
    if include_usage:
        last = chunks.pop()
        assert last["choices"] == []
        assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
        assert last["usage"]["prompt_tokens_details"]["cached_tokens"] >= 16
    assert not any("usage" in chunk for chunk in chunks)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(each["delta"].get("content", "") for each in choices) == whole["choices"][0]["message"]["content"]
    assert [each["finish_reason"] for each in choices] == [None] * (len(choices) - 1) + ["length"]
    assert [len(token["top_logprobs"]) for each in choices for token in each["logprobs"]["content"]] == [2] * 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"chat_template": "{% for m in messages %}"}, "chat_template_error", "^Chat template error: .*endfor"),
        ({"messages": [{"role": "user", "content": IMAGE}]}, "invalid_request", "^Invalid request: .*image_url"),
        ({"structured_outputs": {"json": {"type": "text"}}}, "guided_decoding_error", "^Guided decoding error: .*text"),
        ({"temperature": "Engine stopped: "}, "invalid_request", "^Invalid request: temperature"),
        ({"stream_options": 3}, "invalid_request", "^Invalid request: stream_options"),
    ],
)
def test_a_clients_fault_is_a_400_with_the_cause(openai_client, fields, code, cause, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        openai_client.chat.completions.create(**chat(), stream=stream, extra_body=fields)
    message = caught.value.body["message"]
    assert caught.value.code == code
    assert re.search(cause, message)
    assert message.count(caught.value.request_id) == 1


def test_the_model_has_three_names(openai_client):
    assert [model.id for model in openai_client.models.list()] == ["small", SMOL, "llm"]
    assert openai_client.models.retrieve(SMOL).max_model_len == 8192
    for name in ("small", SMOL):
        assert openai_client.chat.completions.create(**chat(model=name, max_tokens=1)).usage.completion_tokens == 1
    with pytest.raises(openai.NotFoundError, match="'large' does not exist"):
        openai_client.chat.completions.create(**chat(model="large"))


def test_render_gives_the_served_prompt(gateway, server):
    request = chat("Is the lamp on?", tools=[LAMP], max_tokens=1)
    status, prompt = gateway.call("/v1/chat/completions/render", request)
    assert (status, prompt["exact"], prompt["fingerprint"]) == (200, True, server.status()["fingerprint"])
    assert len(prompt["token_ids"]) == prompt["num_input_tokens"] == gateway.chat(request)[1]["usage"]["prompt_tokens"]
    assert prompt["text"].endswith("Is the lamp on?<|im_end|>\n<|im_start|>assistant\n")
    assert gateway.call("/v1/chat/completions/render", chat(IMAGE))[0] == 400


def test_completions_of_several_prompts_whole_and_streamed(openai_client):
    request = {"model": "llm", "prompt": ["One, two,", "Monday, Tuesday,"], "n": 2, "max_tokens": 2, "temperature": 0}
    whole = openai_client.completions.create(**request, echo=True)
    texts = [choice.text for choice in whole.choices]
    assert texts == ["One, two, three,"] * 2 + ["Monday, Tuesday, Wednesday,"] * 2
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, 8)

    *chunks, last = openai_client.completions.create(
        **request, echo=True, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(each.text for each in choices if each.index == index) for index in range(4)] == texts
    assert sorted(each.index for each in choices if each.finish_reason) == [0, 1, 2, 3]
    assert last.usage == whole.usage


def test_completions_of_ids_with_logprobs_and_cached_tokens(openai_client):
    request = {"model": "llm", "prompt": list(range(1000, 1040)), "max_tokens": 3, "temperature": 0, "logprobs": 2}
    first, second = (openai_client.completions.create(**request) for _ in range(2))
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 32]
    table = first.choices[0].logprobs
    assert "".join(table.tokens) == first.choices[0].text
    assert table.token_logprobs == [max(top.values()) for top in table.top_logprobs]
    assert table.text_offset == [len("".join(table.tokens[:count])) for count in range(3)]


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [7]}}}}, "7"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
    ],
)
def test_completions_take_a_guide(openai_client, guide, pattern):
    assert re.fullmatch(
        pattern, openai_client.completions.create(model="llm", prompt="So", extra_body=guide).choices[0].text
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt must be"),
        ({"prompt": [1, 2**40]}, "prompt must be"),
        ({"prompt": ["fine", [10**6]], "stream": True}, "token id 1000000"),
        ({"prompt": ["a"] * 129}, "limit is 128"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2, "n": 3}, "best_of"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_completions_refuse_by_name(gateway, fields, cause):
    status, answer = gateway.call("/v1/completions", {"prompt": "So"} | fields)
    assert status == 400
    assert cause in answer["error"]["message"]


def test_the_example_runs(gateway):
    example = Path(__file__).parents[2] / "client_examples" / "openai_sdk.py"
    environment = os.environ | {"BULKHEAD_API_KEY": gateway.key}
    output = subprocess.check_output(
        [sys.executable, example, "--url", f"{gateway.url}/v1"], env=environment, text=True
    )
    assert re.fullmatch(r"parsed: Order\(.+\)\ncalled: SetLamp\(.+\)\nrefused: Guided decoding error: .+\n", output)
