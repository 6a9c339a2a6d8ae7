"""Custom tools, `thinking`, stray results and the fingerprint on the chat route."""

import json

import pytest
from openai.types.chat import ChatCompletion

from bulkhead.errors import RequestError
from bulkhead.protocol.answer import Finished, Started, Usage
from bulkhead.protocol.chat_params import chat_params
from bulkhead.protocol.openai import ChatCompletionWriter
from bulkhead_render import CallArguments, CallStart, parse_request
from render.material import WEATHER, called, family, result, user
from support.commands import chat, data_of

GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'fan "(on|off)"'}}
FAN = {"type": "custom", "custom": {"name": "fan", "description": "Switch the fan.", "format": GRAMMAR}}


def test_a_custom_tools_call_goes_round(gateway, openai_client):
    body = chat(
        "Switch the fan on.", max_tokens=60, tools=[FAN], tool_choice={"type": "custom", "custom": {"name": "fan"}}
    )
    whole = ChatCompletion.model_validate_json(json.dumps(gateway.chat(body)[1]), strict=True).choices[0]
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, call.type, call.custom.name) == ("tool_calls", "custom", "fan")
    assert call.custom.input in ('fan "on"', 'fan "off"')
    chunks = openai_client.chat.completions.create(**body, stream=True)
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
    assert (deltas[0].type, "".join(delta.custom["input"] for delta in deltas)) == ("custom", call.custom.input)

    body["messages"] += [whole.message.to_dict(), result("Done.", call.id)]
    assert json.dumps({"input": call.custom.input}) in gateway.call("/v1/chat/completions/render", body)[1]["text"]


def test_custom_calls_of_several_samples_stand_beside_functions_and_may_be_cut():
    writer = ChatCompletionWriter(parse_request(chat(tools=[FAN, WEATHER])), False, "llm", "fp", None)
    writer.add(0, [Started(1), CallStart(0, "a", "fan"), CallArguments(0, '{"input": "fan')])
    writer.add(
        1, [Started(1), CallStart(0, "c", "fan"), CallArguments(0, '{"input": "fa'), Finished("length", None, True)]
    )
    writer.add(0, [CallArguments(0, '\\n"}'), CallStart(1, "b", "weather"), CallArguments(1, "{}")])
    writer.add(0, [Finished("stop", None, True)])
    first, second = (each["message"]["tool_calls"] for each in json.loads(writer.take(Usage(1, 1, 0)))["choices"])
    assert (first[0]["custom"]["input"], first[1]["function"]["arguments"]) == ("fan\n", "{}")
    assert second == [{"id": "c", "type": "custom", "custom": {"name": "fan", "input": "fa"}}]


def test_thinking_sets_the_templates_switch_and_the_budget():
    def text(**fields):
        return family("qwen3").render(chat(**fields)).text

    assert text(thinking={"type": "disabled"}) == text(thinking=False) == text(reasoning_effort="none") != text()
    assert text(thinking={"type": "adaptive"}) == text()
    request = parse_request(chat(thinking={"type": "enabled", "budget_tokens": 7}))
    assert chat_params(request.body, {}).thinking_token_budget == 7
    for fields in ({"thinking": {"type": "deep"}}, {"thinking": True, "enable_thinking": False}):
        with pytest.raises(RequestError, match="thinking"):
            text(**fields)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([result("Cold.")], "call id 'call00001', which no earlier call has"),
        ([called("{}"), result("Cold.", "other")], "call id 'other'"),
        ([result("Cold."), called("{}")], "call id 'call00001'"),
        ([result("Cold.", None)], r"messages\[1\] is a tool result, but no tool call"),
    ],
)
def test_a_result_without_its_call_is_refused(messages, cause):
    with pytest.raises(RequestError, match=cause):
        family("qwen3").render(chat(messages=[user("Hi"), *messages]))


def test_ids_may_be_left_out():
    for messages in ([called("{}"), result("Cold.", None)], [called("{}", call_id=None), result("Cold.")]):
        assert "Cold." in family("qwen3").render(chat(messages=[user("Hi"), *messages])).text


def test_a_call_is_not_dropped_from_a_continued_message():
    with pytest.raises(RequestError, match="cannot continue a tool call"):
        parse_request(chat(messages=[user("Hi"), called("{}", content="Wait.")], continue_final_message=True))


@pytest.mark.parametrize("fields", [{"mirostat": 2}, {"temperature": -1}, {"top_logprobs": 2}, {"audio": {}}])
def test_render_refuses_what_serving_refuses(gateway, fields):
    (status, rendered), (_, served) = (
        gateway.call("/v1/chat/completions/render", chat(**fields)),
        gateway.chat(chat(**fields)),
    )
    assert status == 400
    assert rendered["error"]["message"].split(" (request id")[0] == served["error"]["message"].split(" (request id")[0]


def test_a_completion_and_each_chunk_have_the_fingerprint(gateway):
    (fingerprint,) = gateway.call("/v1/models/llm")[1]["system_fingerprints"]
    with gateway.open("/v1/chat/completions", chat(stream=True, stream_options={"include_usage": True})) as stream:
        chunks = data_of(stream)[:-1]
    assert {each["system_fingerprint"] for each in (gateway.chat(chat())[1], *chunks)} == {fingerprint}
