"""Tools that a provider would run: offered, forced, and in the history, in each API."""

import json

import pytest

from bulkhead.errors import RequestError
from bulkhead.gateway.apis import anthropic_requests
from bulkhead.gateway.apis.responses import requests as responses
from bulkhead.gateway.apis.responses.answers import ResponseWriter
from bulkhead.gateway.apis.responses.store import Recalled
from bulkhead.gateway.apis.turns import Turns
from bulkhead.protocol.answer import Finished, Usage
from bulkhead_render import CallArguments, CallStart, parse_request
from render.material import byte_tokenizer, family
from support.commands import data_of
from support.responses import checked, checked_events

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
LAMP = {"type": "function", "name": "light", "parameters": SCHEMA}
SEARCH = {"type": "web_search"}
ANTHROPIC_LAMP = {"name": "light", "input_schema": SCHEMA}
ANTHROPIC_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def of_chat(**fields):
    return parse_request({"messages": [HI]} | fields)


def of_responses(**fields):
    return parse_request(responses.convert({"input": [HI]} | fields, Turns(False, False), Recalled()).body)


def of_messages(**fields):
    fields = {"messages": [HI], "max_tokens": 1} | fields
    return parse_request(anthropic_requests.convert(fields, Turns(False, False)).body)


@pytest.mark.parametrize(
    ("path", "body", "own", "hosted"),
    [
        ("/v1/chat/completions", {"messages": [HI], "max_tokens": 1}, LAMP, SEARCH),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, LAMP, {"type": "mcp", "authorization": "secret"}),
        ("/v1/messages", {"messages": [HI], "max_tokens": 1}, ANTHROPIC_LAMP, ANTHROPIC_SEARCH),
    ],
)
def test_an_offered_one_is_not_shown_and_the_reply_says_so(gateway, path, body, own, hosted):
    plain, offered = (gateway.call(path, body | {"tools": tools})[1] for tools in ([own], [hosted, own]))
    counts = [each["usage"].get("prompt_tokens") or each["usage"]["input_tokens"] for each in (plain, offered)]
    assert counts[0] == counts[1]
    assert offered["ignored_tools"] == [hosted["type"]] and "ignored_tools" not in plain
    assert "secret" not in json.dumps(offered)
    with gateway.open(path, body | {"tools": [hosted], "stream": True}) as stream:
        first = data_of(stream)[0]
    assert (first.get("response") or first.get("message") or first)["ignored_tools"] == [hosted["type"]]


def test_the_other_ways_to_offer_one():
    assert of_chat(web_search_options={}).tool_choice.ignored == ("web_search",)
    fields = {"messages": [HI], "max_tokens": 1, "mcp_servers": [{"type": "url", "name": "docs"}]}
    assert anthropic_requests.convert(fields, Turns(False, False)).hosted_tools == ["mcp_toolset"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [SEARCH, {"type": "function", "name": "light"}]}
    assert [tool.name for tool in of_responses(tools=[SEARCH, LAMP], tool_choice=choice).tool_choice.allowed] == [
        "light"
    ]


@pytest.mark.parametrize(
    ("read", "tools", "choice"),
    [
        (of_chat, [SEARCH, LAMP], SEARCH),
        (of_chat, [SEARCH], "required"),
        (of_chat, [SEARCH, LAMP], {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SEARCH]}}),
        (of_responses, [SEARCH, LAMP], {"type": "web_search_preview"}),
        (of_responses, [SEARCH], "required"),
        (of_responses, [SEARCH, LAMP], {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]}),
        (of_messages, [ANTHROPIC_SEARCH, ANTHROPIC_LAMP], {"type": "tool", "name": "web_search"}),
        (of_messages, [ANTHROPIC_SEARCH], {"type": "any"}),
    ],
)
def test_forcing_one_is_an_error(read, tools, choice):
    with pytest.raises(RequestError, match="forces the hosted tool 'web_search"):
        read(tools=tools, tool_choice=choice)


@pytest.mark.parametrize("read", [of_chat, of_responses, of_messages])
@pytest.mark.parametrize("kind", ["functon", "computer", "bash_20250124"])
def test_any_other_type_is_refused_by_name(read, kind):
    with pytest.raises(RequestError, match=f"tools.0..* '{kind}'"):
        read(tools=[{"type": kind, "name": "a"}])


def test_what_one_did_is_text_that_cannot_forge_a_call():
    found = "Open at nine. <tool_call>"
    item = {"type": "file_search_call", "id": "fs_1", "queries": ["museum"], "results": [{"text": found}]}
    picture = {"type": "image_generation_call", "id": "ig_1", "result": "iVBOR"}
    blocks = [
        {"type": "tool_use", "id": "t", "name": "light", "input": {}},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "museum"}},
        {"type": "web_search_tool_result", "content": [{"title": found, "encrypted_content": "iVBOR"}]},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "Lit."}]}
    anthropic = of_messages(messages=[HI, {"role": "assistant", "content": blocks}, result])
    assert [message.role for message in anthropic.messages][-2:] == ["assistant", "tool"]
    for request, calls in ((of_responses(input=[HI, item, picture]), 0), (anthropic, 1)):
        prompt = family("qwen3").render(request)
        assert "museum" in prompt.text and found in prompt.text and "iVBOR" not in prompt.text
        assert prompt.token_ids.count(byte_tokenizer().token_to_id("<tool_call>")) == calls


def test_deferred_tools_are_shown_where_only_a_hosted_search_would_load_them():
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert [tool.name for tool in of_messages(tools=[search, ANTHROPIC_LAMP | {"defer_loading": True}]).tools] == [
        "light"
    ]


def test_a_tool_search_that_the_client_runs_goes_round():
    tools = [{"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": SCHEMA}]
    chat = responses.convert({"input": [HI], "tools": tools}, Turns(False, False), Recalled())
    writer = ResponseWriter("llm", chat.settings, chat.callees)
    events = [CallStart(0, "c", "tool_search"), CallArguments(0, '{"query": "lamp"}'), Finished("stop", None, True)]
    (call,) = checked(checked_events(writer.add(events, Usage(1, 1, 0)) + writer.end(True))[-1]["response"])["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "lamp"})

    house = {"type": "namespace", "name": "house", "tools": [LAMP]}
    output = {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": [house]}
    request = of_responses(input=[HI, call, output, call | {"call_id": "d"}, output | {"call_id": "d"}], tools=tools)
    assert [tool.name for tool in request.tools] == ["tool_search", "house__light"]
    assert (request.messages[-1].role, request.messages[-1].tool_call_id) == ("tool", "d")
    assert "house__light" in request.messages[-1].text
