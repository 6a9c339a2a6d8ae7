import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, ConfigDict

from support import eventually
from support.commands import chat
from support.responses import checked, checked_events

GREEDY = {"model": "llm", "temperature": 0, "max_output_tokens": 60}
ROOM = {"type": "object", "properties": {"room": {"enum": ["kitchen", "porch"]}}, "required": ["room"]}
LAMP = {"type": "function", "name": "light", "description": "Light a lamp.", "parameters": ROOM}
SUMS = """
start: sum
sum: term ("+" term)?
term: INT | "(" sum ")"
INT: /[0-9]{1,2}/
"""


class Loan(BaseModel):
    model_config = ConfigDict(extra="forbid")
    item: Literal["tent", "kayak"]
    days: int


def both_ways(gateway, **fields):
    """The whole response, after a check that its stream gives the same."""
    status, whole = gateway.call("/v1/responses", GREEDY | fields)
    assert status == 200, whole
    with gateway.open("/v1/responses", GREEDY | fields | {"stream": True}) as stream:
        streamed = checked_events(stream.read())[-1]["response"]
    outputs = [[item | {"id": "", "call_id": ""} for item in each["output"]] for each in (whole, streamed)]
    assert outputs[0] == outputs[1]
    return checked(whole)


def test_the_answer_and_the_count_are_those_of_the_chat_route(gateway, openai_client):
    response = both_ways(gateway, instructions="Be brief.", input="Name a colour.", max_output_tokens=5)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]
    _, completion = gateway.chat(chat(messages=messages, max_tokens=5))
    assert response["output"][0]["content"][0]["text"] == completion["choices"][0]["message"]["content"]
    assert (response["status"], completion["choices"][0]["finish_reason"]) == ("incomplete", "length")
    count = openai_client.responses.input_tokens.count(model="llm", instructions="Be brief.", input="Name a colour.")
    assert count.input_tokens == response["usage"]["input_tokens"] == completion["usage"]["prompt_tokens"]


def test_the_sdk_parses_and_streams_a_typed_answer(openai_client):
    request = GREEDY | {"input": "As JSON: Ada borrowed the kayak for 12 days.", "text_format": Loan}
    assert openai_client.responses.parse(**request).output_parsed == Loan(item="kayak", days=12)
    with openai_client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == Loan(item="kayak", days=12)


def test_a_call_goes_round_by_id_by_reference_and_in_full(gateway, openai_client):
    ask = {"role": "user", "content": "Light the porch."}
    first = both_ways(gateway, input=[ask], tools=[LAMP], tool_choice={"type": "function", "name": "light"})
    (call,) = first["output"]
    assert call["name"] == "light" and call["arguments"] in ('{"room": "porch"}', '{"room": "kitchen"}')
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Lit."}
    ways = [
        {"previous_response_id": first["id"], "input": [result]},
        {"input": [ask, {"type": "item_reference", "id": call["id"]}, result]},
        {"input": [ask, call, result]},
    ]
    answers = [openai_client.responses.create(**GREEDY | {"max_output_tokens": 4}, tools=[LAMP], **way) for way in ways]
    assert len({(each.usage.input_tokens, each.output_text) for each in answers}) == 1
    assert answers[0].usage.input_tokens > first["usage"]["input_tokens"] + first["usage"]["output_tokens"]


@pytest.mark.parametrize(
    ("syntax", "definition", "pattern"),
    [("regex", r"\d\d\+\d\d", r"\d\d\+\d\d"), ("lark", SUMS, r"[\d()+]+")],
)
def test_a_custom_tool_gets_text_in_its_grammar(gateway, syntax, definition, pattern):
    tool = {"type": "custom", "name": "add", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    response = both_ways(gateway, input="Add 12+30.", tools=[tool], tool_choice={"type": "custom", "name": "add"})
    (call,) = response["output"]
    assert (call["type"], call["status"]) == ("custom_tool_call", "completed")
    assert re.fullmatch(pattern, call["input"]) and call["input"].count("(") == call["input"].count(")")


def test_a_stored_response_belongs_to_its_key_until_it_is_deleted(gateway, openai_client):
    request = GREEDY | {"input": "Hi", "max_output_tokens": 2}
    made, stranger = openai_client.responses.create(**request), openai_client.with_options(api_key="red-key")
    assert openai_client.responses.retrieve(made.id).to_dict() == made.to_dict()
    for use in (stranger.responses.retrieve, stranger.responses.delete):
        with pytest.raises(openai.NotFoundError):
            use(made.id)
    with pytest.raises(openai.NotFoundError):
        stranger.responses.create(**request | {"input": [{"id": made.output[0].id}]})
    openai_client.responses.delete(made.id)
    for gone in (made, openai_client.responses.create(**request, store=False)):
        with pytest.raises(openai.BadRequestError) as refusal:
            openai_client.responses.create(**request, previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


def test_a_request_counts_as_large_as_the_conversation_that_it_recalls(gateway, server):
    padded = [{"role": "user", "content": "Hi", "padding": "x" * 3_000_000}]
    previous = None
    for _ in range(3):
        body = GREEDY | {"input": padded, "max_output_tokens": 1, "previous_response_id": previous}
        previous = gateway.call("/v1/responses", body)[1]["id"]
    tiny = {"input": "Go on.", "previous_response_id": previous, "ignore_eos": True, "stream": True, "user": "greedy"}
    replies = [gateway.open("/v1/responses", tiny) for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 503]
    assert gateway.call("/v1/responses", GREEDY | tiny | {"stream": False, "user": "neighbour"})[0] == 200
    for reply in replies:
        reply.close()
    eventually(server.is_idle)


def test_the_settings_of_a_completion_count_for_each_of_its_prompts(gateway):
    body = {"prompt": ["a"] * 128, "max_tokens": 1, "structured_outputs": {"choice": ["x" * 40_000]}}
    status, answer = gateway.call("/v1/completions", body)
    assert status == 400 and "count for each of the 128 prompts" in answer["error"]["message"]
