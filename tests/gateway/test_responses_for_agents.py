"""Truncation, logprobs, input items and cut calls on the Responses route."""

import asyncio
import json

import openai
import pytest
from openai.types.responses import ResponseItemList

from bulkhead.gateway.apis.responses.truncation import Cuts
from support.commands import chat
from support.responses import checked, checked_events

BRIEF = {"model": "llm", "temperature": 0, "max_output_tokens": 3}
LOGPROBS = {"include": ["message.output_text.logprobs"]}
ROOM = {"type": "object", "properties": {"room": {"type": "string", "minLength": 200}}, "required": ["room"]}
LAMP = {"type": "function", "name": "light", "parameters": ROOM}


def said(role, text):
    return {"role": role, "content": text}


def test_every_cut_keeps_the_instructions_the_question_and_each_call_with_its_result():
    def call(name):
        return said("assistant", "") | {"tool_calls": [{"id": name, "function": {}}]}

    def result(name):
        return said("tool", "") | {"tool_call_id": name}

    user, system, reply = (said(role, "") for role in ("user", "system", "assistant"))
    messages = [system, user, call("a"), user, result("a"), reply, user, system, reply, user]
    messages += [call("b"), result("b"), call("c"), result("c")]

    async def count(indices):
        return len(indices)

    kept = [asyncio.run(Cuts(messages).least(count, room)) for room in (14, 13, 8, 6, 0)]
    assert kept == [list(range(14)), [0, *range(6, 14)], [0, 7, *range(9, 14)], *[[0, 7, 9, 12, 13]] * 2]


def test_more_than_the_renderer_takes_is_cut_without_being_rendered():
    async def count(indices):
        assert len(indices) == 1
        return 1

    huge = said("assistant", "") | {"tool_calls": [{"id": "a", "function": {"arguments": "x" * (9 << 20)}}]}
    assert asyncio.run(Cuts([huge, said("user", "Hi")]).least(count, 10)) == [1]


def test_truncation_drops_the_oldest_turns_and_says_how_many(gateway):
    old = [said("user", "Count. " + "one two " * 3000), said("assistant", "No.")] * 40
    recent = [said("user", "The loan is for 12 days."), said("assistant", "Noted."), said("user", "How long is it?")]
    days = {"type": "object", "properties": {"days": {"const": 12}}, "required": ["days"]}
    body = {"instructions": "Be brief.", "structured_outputs": {"json": days, "spans": True}, "store": False}
    old[-2] = said("user", "one two " * 4200)  # more than the context
    status, refusal = gateway.call("/v1/responses", body | {"input": old + recent})
    assert (status, refusal["error"]["code"]) == (400, "context_length_exceeded")

    body["truncation"] = "auto"
    cut, short = (checked(gateway.call("/v1/responses", body | {"input": each})[1]) for each in (old + recent, recent))
    assert [(each["truncation"], each["truncated_messages"]) for each in (cut, short)] == [("auto", 80), ("auto", 0)]
    counted = gateway.call("/v1/responses/input_tokens", body | {"input": old + recent})[1]
    assert cut["usage"]["input_tokens"] == short["usage"]["input_tokens"] == counted["input_tokens"]
    assert (cut["spans"]["/days"]["message"], short["spans"]["/days"]["message"]) == (80, 0)
    assert gateway.call("/v1/responses", body | {"input": old[-2:-1]})[1]["error"]["code"] == "context_length_exceeded"


def test_logprobs_are_those_of_the_chat_route(gateway):
    guide = {"structured_outputs": {"regex": "Owl 🦉!"}}
    _, completion = gateway.chat(chat(max_tokens=12, logprobs=True, top_logprobs=2, **guide))
    expected = completion["choices"][0]["logprobs"]["content"]
    body = BRIEF | LOGPROBS | guide | {"input": "Hi", "max_output_tokens": 12, "top_logprobs": 2}
    whole = checked(gateway.call("/v1/responses", body)[1])
    with gateway.open("/v1/responses", body | {"stream": True}) as stream:
        events = checked_events(stream.read())
    deltas = [entry for each in events if each["type"] == "response.output_text.delta" for entry in each["logprobs"]]
    assert deltas == events[-1]["response"]["output"][0]["content"][0]["logprobs"]
    for entries in (whole["output"][0]["content"][0]["logprobs"], deltas):
        assert b"".join(bytes(each["bytes"]) for each in entries).decode() == "Owl 🦉!"
        assert [each["logprob"] for each in entries] == pytest.approx([each["logprob"] for each in expected], abs=0.3)
        assert [len(each["top_logprobs"]) for each in entries] == [len(each["top_logprobs"]) for each in expected]
    assert gateway.call(f"/v1/responses/{whole['id']}")[1] == whole


def test_verbosity_is_a_hint(gateway):
    response = checked(gateway.call("/v1/responses", BRIEF | {"input": "Hi", "text": {"verbosity": "low"}})[1])
    assert response["text"]["verbosity"] == "low"
    assert gateway.chat(chat(verbosity="high"))[0] == 200


def test_input_items_are_paged_and_typed(gateway, openai_client):
    call = {"type": "function_call", "id": "same", "call_id": "c", "name": "light", "arguments": {"room": "porch"}}
    result = {"type": "function_call_output", "id": "same", "call_id": "c", "output": [{"type": "text", "text": "Lit"}]}
    first = openai_client.responses.create(**BRIEF, input=[said("user", "One"), said("assistant", "Two"), call, result])
    second = openai_client.responses.create(**BRIEF, input="Three", previous_response_id=first.id)
    path = f"/v1/responses/{second.id}/input_items"
    listed = ResponseItemList.model_validate_json(json.dumps(gateway.call(f"{path}?order=asc")[1]), strict=True)
    texts = [item.content[0].text for item in listed.data if item.type == "message"]
    assert (texts, listed.has_more) == (["One", "Two", first.output_text, "Three"], False)
    ids = [item.id for item in listed.data]
    assert len(set(ids)) == 6 and first.output[0].id in ids
    assert [item.id for item in openai_client.responses.input_items.list(second.id, limit=4)] == ids[::-1]
    assert [item["id"] for item in gateway.call(f"{path}?order=asc&before={ids[2]}")[1]["data"]] == ids[:2]
    assert [gateway.call(f"{path}?{query}")[0] for query in ("limit=101", "order=up", "after=x")] == [400, 400, 404]
    with pytest.raises(openai.NotFoundError):
        openai_client.with_options(api_key="red-key").responses.input_items.list(second.id)


def test_a_conversation_goes_on_after_a_call_that_was_cut(openai_client):
    request = BRIEF | {"input": "Light the porch.", "tools": [LAMP]}
    cut = openai_client.responses.create(**request | {"max_output_tokens": 24}, tool_choice="required")
    assert cut.output[0].status == "incomplete" and cut.output[0].arguments.startswith('{"room": "')
    assert openai_client.responses.create(**request, previous_response_id=cut.id).usage.output_tokens
