"""Conversations as agents send them."""

import pytest

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.anthropic_answers import MessageWriter
from bulkhead.gateway.apis.anthropic_requests import convert
from bulkhead.gateway.apis.turns import Turns
from bulkhead.protocol.answer import Finished, Started, Usage
from bulkhead_render import parse_request

HI = {"role": "user", "content": "Hi"}


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}} | fields


def use(name):
    return {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": name, "input": {}}]}


def result(content, **fields):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": content} | fields]}


def parsed(*messages, **fields):
    turns = Turns(takes_images=False, counting=False)
    return parse_request(convert({"max_tokens": 5, "messages": list(messages)} | fields, turns).body)


def test_a_changed_billing_line_leaves_the_prompt_cached(anthropic_client):
    def turn(stamp, messages):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cch={stamp}f3;"}
        rules = {
            "type": "text",
            "text": "Keep the orchard's ledger tidy. " * 40,
            "cache_control": {"type": "ephemeral"},
        }
        return anthropic_client.messages.create(model="llm", max_tokens=2, system=[billing, rules], messages=messages)

    first = turn(17, [HI])
    second = turn(94, [HI, {"role": "assistant", "content": first.content}, HI])
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= 0.9 * prompt


def test_only_the_billing_line_is_dropped():
    line = "x-anthropic-billing-header: cch=1;"
    assert parsed(HI, system=f"{line}\r\nBe brief.").messages[0].text == "Be brief."
    assert [message.text for message in parsed({"role": "user", "content": line}, system=line).messages] == [line]


def test_no_tokens_warms_the_cache(anthropic_client):
    request = {"model": "llm", "messages": [{"role": "user", "content": "Count the plum trees. " * 20}]}
    request["cache_control"] = {"type": "ephemeral"}
    whole = anthropic_client.messages.create(**request, max_tokens=0)
    with anthropic_client.messages.stream(**request, max_tokens=0) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert streamed.usage.cache_read_input_tokens > 100


def test_a_deferred_tool_is_offered_once_it_is_loaded():
    tools = [tool("mail", defer_loading=True), tool("search"), tool("print", defer_loading=True)]

    def offered(*messages, **fields):
        return [each.name for each in parsed(HI, *messages, tools=tools, **fields).tools]

    def change(kind, **reference):
        return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference"} | reference}]}

    found = result([{"type": "tool_reference", "tool_name": "mail"}])
    assert offered() == ["search"]
    assert offered(use("search"), found) == offered(use("mail"), result("Sent.")) == ["search", "mail"]
    assert "mail" in parsed(HI, use("search"), found, tools=tools).messages[-1].text
    assert offered(tool_choice={"type": "tool", "name": "print"}) == ["search", "print"]
    assert offered(change("tool_addition", name="print"), change("tool_removal", name="search")) == ["print"]
    assert offered(change("tool_addition", type="tool_definition", definition=tool("fax"))) == ["search", "fax"]
    with pytest.raises(RequestError, match="'fax', which is not among the tools"):
        offered(use("search"), result([{"type": "tool_reference", "tool_name": "fax"}]))


def test_a_system_turn_stays_in_its_place_for_as_long_as_it_asks():
    brief = {
        "role": "system",
        "content": "Be brief.",
        "clear_at": "next_user_message",
        "output_config": {"effort": "low"},
    }
    reply = {"role": "assistant", "content": "Hello."}
    now, later = parsed(HI, brief), parsed(HI, brief, reply, HI)
    assert ([message.text for message in now.messages], now.reasoning_effort) == (["Hi", "Be brief."], "low")
    assert ([message.text for message in later.messages], later.reasoning_effort) == (["Hi", "Hello.", "Hi"], None)
    assert parsed(HI, brief | {"clear_at": "never"}, reply, HI).messages[1].text == "Be brief."


def test_a_failed_result_reads_as_an_error():
    texts = [parsed(HI, use("a"), result("No.", status=status)).messages[-1].text for status in ("failed", "completed")]
    assert texts == ["Error:\nNo.", "No."]


def test_a_search_result_is_its_title_its_source_and_its_text():
    found = {"type": "search_result", "title": "Gate", "source": "wiki/7", "content": [{"type": "text", "text": "58"}]}
    for message in (result([found]), {"role": "user", "content": [found]}):
        assert parsed(HI, use("a"), message).messages[-1].text == "Gate (wiki/7)\n58"
    with pytest.raises(RequestError, match=r"content\[0\].citations is not supported"):
        parsed(HI, use("a"), result([found | {"citations": {"enabled": True}}]))


def test_a_document_of_text_counts_as_that_text(anthropic_client):
    def count(*blocks):
        messages = [{"role": "user", "content": list(blocks)}]
        return anthropic_client.messages.count_tokens(model="llm", messages=messages).input_tokens

    text = {"type": "text", "text": "The gate code is 58."}
    plain = {"type": "text", "media_type": "text/plain", "data": text["text"]}
    for source in (plain, {"type": "content", "content": [text]}, {"type": "content", "content": text["text"]}):
        assert count({"type": "document", "source": source}) == count(text)


@pytest.mark.parametrize(("room", "reason"), [(9, "max_tokens"), (8, "model_context_window_exceeded")])
def test_the_stop_reason_says_which_limit_came_first(room, reason):
    writer = MessageWriter("llm", reports_cache=False, prompt_room=room)
    assert writer.whole([Started(9), Finished("length", None, False)], Usage(9, 2, 0))["stop_reason"] == reason


def test_a_tools_examples_are_shown():
    (shown,) = parsed(HI, tools=[tool("mail", description="Send.", input_examples=[{"to": "Ada"}])]).tools
    assert shown.function["description"] == 'Send.\nExample input: {"to": "Ada"}'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"container": "c"}, "container is not supported"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"context_management": {"edits": [{"type": "clear_thinking_20251015"}, {"type": "compact"}]}}, r"edits\[1\]"),
    ],
)
def test_what_is_not_served_is_refused_by_name(fields, cause):
    with pytest.raises(RequestError, match=cause):
        parsed(HI, **fields)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
        {"type": "reasoning", "reasoning": "Hm."},
    ],
)
def test_thinking_parts_in_an_openai_history_are_reasoning(part):
    content = [part, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Hello."}]
    reply = parse_request({"messages": [HI, {"role": "assistant", "content": content}, HI]}).messages[1]
    assert (reply.reasoning, reply.text, reply.media) == ("Hm.", "Hello.", ())
