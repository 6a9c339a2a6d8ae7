from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from bulkhead.gateway.apis.anthropic_answers import MessageWriter
from bulkhead.gateway.apis.anthropic_requests import convert
from bulkhead.gateway.apis.turns import Turns
from bulkhead.protocol.answer import Finished, Started, Usage
from bulkhead_render import CallArguments, CallStart, Content, Thought

SCHEMA = {"type": "object", "properties": {"room": {"enum": ["kitchen", "porch"]}}, "required": ["room"]}
LAMP = {"name": "light", "description": "Light a lamp.", "input_schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
GREEDY = {"extra_body": {"temperature": 0}}


def ask(content="Name a colour.", **fields):
    return {"model": "llm", "messages": [{"role": "user", "content": content}]} | fields


def test_a_message_whole_and_streamed(anthropic_client):
    request = ask(system="Be brief.", max_tokens=4, **GREEDY)
    whole = anthropic_client.messages.create(**request)
    with anthropic_client.messages.stream(**request) as stream:
        start = next(iter(stream))
        streamed = stream.get_final_message()
    assert start.message.usage.input_tokens == whole.usage.input_tokens
    assert streamed.content[0].text == whole.content[0].text != ""
    assert (streamed.stop_reason, streamed.usage.output_tokens) == (whole.stop_reason, whole.usage.output_tokens)


def test_a_prefill_is_continued_up_to_a_stop_sequence(anthropic_client):
    request = ask("Count to ten.", max_tokens=12, stop_sequences=["6"], **GREEDY)
    request["messages"].append({"role": "assistant", "content": "1, 2, 3,"})
    message = anthropic_client.messages.create(**request)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" 4, 5, ", "stop_sequence", "6")


def test_structured_output(anthropic_client):
    class Colour(BaseModel):
        name: Literal["red", "blue"]

    message = anthropic_client.messages.parse(**ask(max_tokens=30), output_format=Colour)
    assert isinstance(message.parsed_output, Colour)
    assert message.stop_reason == "end_turn"


def test_a_tool_goes_round_and_counts_as_on_the_chat_route(anthropic_client, gateway):
    request = ask("Light the porch.", tools=[LAMP], system=[{"type": "text", "text": "You run a house."}])
    forced = {"max_tokens": 60, "tool_choice": {"type": "tool", "name": "light"}, **GREEDY}
    with anthropic_client.messages.stream(**request, **forced) as stream:
        message = stream.get_final_message()
    (use,) = message.content
    assert (message.stop_reason, use.name) == ("tool_use", "light")
    assert use.input == anthropic_client.messages.create(**request, **forced).content[0].input
    assert use.input["room"] in ("kitchen", "porch")

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Lit."}]}
    request["messages"] += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    call = {"id": use.id, "type": "function", "function": {"name": "light", "arguments": use.input}}
    same = {
        "messages": [
            {"role": "system", "content": "You run a house."},
            {"role": "user", "content": "Light the porch."},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": use.id, "content": "Lit."},
        ],
        "tools": [
            {"type": "function", "function": {"name": "light", "description": "Light a lamp.", "parameters": SCHEMA}}
        ],
        "max_tokens": 1,
    }
    count = anthropic_client.messages.count_tokens(**request).input_tokens
    assert count == anthropic_client.messages.create(**request, max_tokens=1).usage.input_tokens
    assert count == gateway.chat(same)[1]["usage"]["prompt_tokens"]


def test_count_tokens_equals_the_served_prompt_and_skips_media(anthropic_client, gateway):
    count = anthropic_client.messages.count_tokens(**ask("Grüß dich")).input_tokens
    assert count == gateway.chat(ask("Grüß dich", max_tokens=1))[1]["usage"]["prompt_tokens"]
    with_image = ask([IMAGE, {"type": "text", "text": "Grüß dich"}])
    assert anthropic_client.messages.count_tokens(**with_image).input_tokens == count

    usage = anthropic_client.messages.create(
        **ask("Grüß dich"), max_tokens=1, cache_control={"type": "ephemeral"}
    ).usage
    assert usage.cache_read_input_tokens >= 16
    assert usage.input_tokens + usage.cache_read_input_tokens == count


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"chat_template": "{{ 1 +"}, "Chat template error: "),
        (ask([IMAGE], system="Look."), r"messages\[0\].content\[0\] is a block of type 'image'"),
        ({"max_tokens": None}, "max_tokens is required"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, r"tools\[0\].type"),
        ({"tool_choice": {"type": ["any"]}}, "tool_choice.type"),
        ({"messages": [{"role": "tool", "content": "x"}]}, r"messages\[0\].role"),
        (ask([{"type": "tool_use", "name": "light"}]), "belongs in a message of the assistant"),
    ],
)
def test_a_clients_fault_is_a_400_in_anthropics_shape(anthropic_client, fields, cause, stream):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        anthropic_client.messages.create(**ask(max_tokens=2), stream=stream, extra_body=fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_count_tokens_refuses_a_broken_template_and_an_unknown_model(anthropic_client):
    with pytest.raises(anthropic.BadRequestError, match="Chat template error: "):
        anthropic_client.messages.count_tokens(**ask(), extra_body={"chat_template": "{{ 1 +"})
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        anthropic_client.messages.count_tokens(**ask(model="large"))


def test_thinking_goes_to_the_template():
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "Red."}]
    request = ask(max_tokens=9, thinking={"type": "enabled", "budget_tokens": 1024})
    request["messages"] += [{"role": "assistant", "content": blocks}, {"role": "user", "content": "Why?"}]
    body = convert(request, Turns(takes_images=False, counting=False)).body
    assert body["chat_template_kwargs"] == {"enable_thinking": True}
    assert (body["messages"][1]["reasoning"], body["messages"][1]["content"]) == ("Hm.", "Red.")


def test_each_block_closes_before_the_next_opens_however_chunks_are_cut():
    chunks = [
        [Started(5), Thought("Hm")],
        [Thought("."), Content("So:"), CallStart(0, "a", "f"), CallArguments(0, "{")],
        [CallArguments(0, "}"), Content("Done."), CallStart(1, "b", "g"), Finished("stop", None, True)],
    ]
    writer, blocks, open_index = MessageWriter("llm", False), [], None
    for chunk in chunks:
        for event in writer.events(chunk, Usage(5, 9, 0) if chunk is chunks[-1] else None):
            if event["type"] == "content_block_start":
                assert (open_index, event["index"]) == (None, len(blocks))
                open_index = event["index"]
                blocks.append([event["content_block"]["type"], ""])
            elif event["type"] == "content_block_delta":
                assert event["index"] == open_index
                blocks[-1][1] += list(event["delta"].values())[1]
            elif event["type"] == "content_block_stop":
                open_index = None
    assert blocks == [["thinking", "Hm."], ["text", "So:"], ["tool_use", "{}"], ["text", "Done."], ["tool_use", ""]]
    whole = MessageWriter("llm", False).whole([event for chunk in chunks for event in chunk], Usage(5, 9, 0))
    assert [block["type"] for block in whole["content"]] == [kind for kind, _ in blocks]
    assert (open_index, event["type"]) == (None, "message_stop")


def test_the_tool_runner_keeps_its_conversation(anthropic_client):
    @anthropic.beta_tool
    def light(on: bool) -> str:
        """Switch the porch light."""
        return "Done."

    request = ask("Light the porch.", tools=[light], tool_choice={"type": "tool", "name": "light"}, **GREEDY)
    first, second = anthropic_client.beta.messages.tool_runner(**request | {"max_tokens": 60}, max_iterations=2)
    assert second.stop_reason == "tool_use" and second.usage.input_tokens > first.usage.input_tokens
