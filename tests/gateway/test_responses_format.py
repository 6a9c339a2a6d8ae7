"""The Responses API's translation in both directions, and its store. None of it needs a model."""

import json

import pytest

from bulkhead.errors import GuideError, InternalError, RequestError
from bulkhead.gateway.apis.responses.answers import ResponseWriter
from bulkhead.gateway.apis.responses.requests import convert
from bulkhead.gateway.apis.responses.store import Recalled
from bulkhead.gateway.apis.turns import Turns
from bulkhead.gateway.http.failures import HttpError
from bulkhead.protocol.answer import Finished, Started, Usage
from bulkhead_render import CallArguments, CallStart, Content, Thought, parse_request
from support.responses import checked, checked_events

LAMP = {"type": "function", "name": "light", "parameters": {"type": "object", "properties": {"room": {}}}}
NOTE = {"type": "custom", "name": "note", "format": {"type": "grammar", "syntax": "regex", "definition": ".+"}}
HOUSE = {"type": "namespace", "name": "house", "description": "The house.", "tools": [LAMP]}
USAGE = Usage(9, 7, 4, 2)


def said(takes_images=False, **fields):
    return convert({"input": "Hi"} | fields, Turns(takes_images, counting=False), Recalled())


def writer(**fields):
    translation = said(**fields)
    return ResponseWriter("llm", translation.settings, translation.callees)


@pytest.mark.parametrize("summary", [None, "auto"])
def test_every_kind_of_item_streams_as_typed_events_and_comes_back_as_input(summary):
    tools = [HOUSE, NOTE]
    answer = writer(tools=tools, reasoning={"summary": summary})
    parts = [
        [Started(9), Thought("It is ")],
        [Thought("dark."), Content("On it.")],
        [CallStart(0, "call_0", "house__light"), CallArguments(0, '{"room": ')],
        [CallArguments(0, '"porch"}'), CallStart(1, "call_1", "note"), CallArguments(1, '{"input": "a \\"b\\"\\n"}')],
    ]
    stream = b"".join(answer.add(events, None) for events in parts)
    events = checked_events(stream + answer.add([Finished("stop", None, True)], USAGE) + answer.end(True))
    response = checked(json.loads(answer.response))
    assert (events[0]["type"], events[-1]["type"], events[-1]["response"]) == (
        "response.created",
        "response.completed",
        response,
    )
    assert [each["item"] for each in events if each["type"] == "response.output_item.done"] == response["output"]
    deltas = [each["delta"] for each in events if "delta" in each]
    assert deltas == ["It is ", "dark.", "On it.", '{"room": ', '"porch"}', 'a "b"\n']
    reasoning, _, call, _ = response["output"]
    assert reasoning["summary" if summary else "content"][0]["text"] == "It is dark."
    assert (call["namespace"], call["name"]) == ("house", "light")
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 2}

    results = [
        {"type": "function_call_output", "call_id": "call_0", "output": "Lit."},
        {"type": "custom_tool_call_output", "call_id": "call_1", "output": [{"type": "input_text", "text": "Noted."}]},
    ]
    items = [{"role": "user", "content": "Hi"}, *response["output"], *results]
    _, assistant, first, second = parse_request(said(input=items, tools=tools).body).messages
    assert (assistant.reasoning, assistant.content) == ("It is dark.", "On it.")
    calls = [(call.id, call.name, call.arguments) for call in assistant.tool_calls]
    assert calls == [("call_0", "house__light", {"room": "porch"}), ("call_1", "note", {"input": 'a "b"\n'})]
    assert [(each.tool_call_id, each.text) for each in (first, second)] == [("call_0", "Lit."), ("call_1", "Noted.")]


@pytest.mark.parametrize("written", ["", "{", '{"inp', '{"input": ', '{"input": "ab', '{"input": "ab\\u00'])
def test_a_cut_call_is_marked_incomplete(written):
    answer = writer(tools=[NOTE])
    parts = [Started(9), CallStart(0, "call_0", "note"), CallArguments(0, written), Finished("length", None, True)]
    response = checked_events(answer.add(parts, USAGE) + answer.end(True))[-1]["response"]
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert response["output"][0]["status"] == "incomplete"
    assert "ab".startswith(response["output"][0]["input"])


@pytest.mark.parametrize(
    ("error", "code"), [(GuideError("no"), "invalid_prompt"), (InternalError("no"), "server_error")]
)
@pytest.mark.parametrize("begun", [False, True])
def test_a_late_error_ends_the_stream_as_failed(error, code, begun):
    answer = writer()
    stream = answer.add([Started(9), Content("Hel")], None) if begun else b""
    *_, flat, failed = checked_events(stream + answer.fail(HttpError.of(error, "id")))
    assert str(error) in flat["message"] == flat["error"]["message"]
    assert (failed["response"]["status"], failed["response"]["error"]["code"]) == ("failed", code)


def test_loose_input_gives_the_body_and_the_response_of_clean_input():
    schema = {"type": "object"}
    clean = {"temperature": 0.5, "max_output_tokens": 9, "store": False, "tools": [LAMP]}
    clean["text"] = {"format": {"type": "json_schema", "name": "response", "schema": schema}}
    loose = {"temperature": "0.5", "max_output_tokens": "9", "store": "false"}
    loose["tools"] = [{"type": "function", "function": {"name": "light", "parameters": json.dumps(LAMP["parameters"])}}]
    loose["text"] = {"format": {"type": "json_schema", "json_schema": {"schema": json.dumps(schema)}}}
    assert said(**loose) == said(**clean)


def test_an_image_keeps_its_position():
    parts = [{"type": "input_text", "text": "What?"}, {"type": "input_image", "image_url": "data:,", "detail": "low"}]
    (image,) = parse_request(said(True, input=[{"role": "user", "content": parts}]).body).images
    assert image.source() == ("input[0].content[1]", "data:,", True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [LAMP, {"type": "shell"}]}, r"tools\[1\] is a tool of type 'shell'"),
        ({"tools": [LAMP, LAMP]}, r"tools\[1\] repeats"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"tools": [NOTE | {"format": {"type": "grammar", "syntax": "abnf", "definition": ""}}]}, "lark or regex"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "use previous_response_id"),
        ({"truncation": "middle"}, "truncation cannot be 'middle'"),
        ({"text": {"verbosity": "loud"}}, "text.verbosity cannot be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema must be"),
        ({"top_logprobs": 21}, "top_logprobs must be between"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort must be"),
        ({"max_tokens": 5}, "use max_output_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens must be between"),
        ({"input": []}, "input must be"),
        ({"input": ["Hi"]}, r"input\[0\] must be an object"),
        ({"input": [{"type": "compaction", "id": "c"}]}, r"input\[0\] is an item of type 'compaction'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, r"input\[0\].content\[0\] is a part"),
    ],
)
def test_what_is_not_served_is_refused_by_name(fields, cause):
    with pytest.raises(RequestError, match=cause):
        said(**fields)


def test_metadata_has_a_limit():
    assert said(metadata={f"key {number}": "x" * 512 for number in range(16)})
    with pytest.raises(RequestError, match=r"metadata has \d+ bytes; the limit is 65536"):
        said(metadata={"note": "x" * 70_000})
