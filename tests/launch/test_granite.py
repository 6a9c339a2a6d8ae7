"""A second family with real weights, through the real Triton: granite-4.0-350m, which runs on transformers' layers."""

import json

import pytest
import transformers

from bulkhead_render.hub import model_folder
from support.chats import chat
from support.server import running

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-4.0-350m"


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_weather", "The current weather in a city.", city={"type": "string"}),
    tool("convert", "Converts money.", amount={"type": "number"}, currency={"enum": ["EUR", "USD", "JPY"]}),
]


@pytest.fixture(scope="module")
def granite():
    with running(model=GRANITE) as server:
        yield server


def message(server, body):
    status, completion = server.chat(body)
    assert status == 200, completion
    return completion["choices"][0]["message"]


def test_it_reads_transformers_prompt_and_answers_in_words(granite):
    body = chat("What is the capital of Norway?", max_tokens=12, tools=TOOLS, tool_choice="none")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(GRANITE))
    expected = tokenizer.apply_chat_template(body["messages"], TOOLS, add_generation_prompt=True)["input_ids"]
    assert granite.generate({"chat_request": json.dumps(body)}, "render")[1]["input_ids"] == expected
    assert "Oslo" in message(granite, chat("What is the capital of Norway?", max_tokens=12))["content"]


def test_it_extracts_a_record(granite):
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["name", "age"]}
    body = chat("Ada Lovelace was 36. Give her name and age as JSON.", structured_outputs={"json": schema})
    assert json.loads(message(granite, body)["content"]) == {"name": "Ada Lovelace", "age": 36}


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_it_chooses_a_tool_and_its_arguments(granite, choice):
    (call,) = message(granite, chat("Convert 250 into JPY.", tools=TOOLS, tool_choice=choice))["tool_calls"]
    assert call["function"]["name"] == "convert"
    assert json.loads(call["function"]["arguments"]) == {"amount": 250, "currency": "JPY"}


def test_it_answers_from_a_tools_result(granite):
    body = chat("What is the weather in Bergen?", tools=TOOLS)
    (call,) = (asked := message(granite, body))["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Bergen"}
    body["messages"] += [asked, {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 17}'}]
    answer = message(granite, body)
    assert "17" in answer["content"] and not answer.get("tool_calls")
