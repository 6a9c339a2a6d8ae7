"""The options of `structured_outputs` on every route and on Triton, with the real model."""

import json
import math

import jsonschema
import pytest

from support.chats import chat, content, guided

STORY = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 1}, "true": {"type": "boolean"}},
    "required": ["story", "true"],
}
TAGS = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}, "required": ["tags"]}
ASK = "Tell a very long story about a lighthouse."
OPTIONS = {"json": STORY, "on_max_tokens": "close", "confidence": True}
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>"
)


def assert_closed(text, confidence):
    jsonschema.validate(value := json.loads(text), STORY)
    assert text == json.dumps(value, ensure_ascii=False)
    assert confidence.keys() == {"/story", "/true"} and confidence["/story"] == 0 <= confidence["/true"] <= 1


@pytest.mark.parametrize("stream", [False, True])
def test_chat(openai_client, stream):
    reply = openai_client.chat.completions.create(
        model="llm",
        **chat(ASK, max_tokens=20),
        stream=stream,
        logprobs=True,
        extra_body={"structured_outputs": OPTIONS},
    )
    choices = [choice for chunk in reply for choice in chunk.choices] if stream else reply.choices
    text = "".join((choice.delta if stream else choice.message).content or "" for choice in choices)
    assert_closed(text, choices[-1].confidence)
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert json.loads("".join(entry.token for entry in entries)) == json.loads(text)
    assert choices[-1].finish_reason == "length" and len(entries) <= 20 and not entries[0].top_logprobs


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(openai_client):
    extra = {"structured_outputs": OPTIONS}
    reply = openai_client.completions.create(model="llm", prompt=ASK, max_tokens=16, n=2, seed=1, extra_body=extra)
    for choice in reply.choices:
        assert_closed(choice.text, choice.confidence)
        assert (choice.finish_reason, choice.logprobs) == ("length", None)


def test_messages(anthropic_client):
    message = anthropic_client.messages.create(
        model="llm",
        max_tokens=20,
        messages=chat(ASK)["messages"],
        extra_body={"structured_outputs": OPTIONS, "temperature": 0},
    )
    assert_closed(message.content[0].text, message.confidence)
    assert message.stop_reason == "max_tokens"


def test_messages_takes_a_chats_guide_fields(anthropic_client):
    request = {"model": "llm", "max_tokens": 9, "messages": chat()["messages"]}
    assert anthropic_client.messages.create(**request, extra_body={"regex": "[0-9]{2}"}).content[0].text.isdigit()


@pytest.mark.parametrize("model", ["llm", "llm_infer", "ensemble"])
def test_triton_with_the_guide_in_tensors(server, model):
    request = {"text_input": ASK, "max_tokens": 16, "temperature": 0, "exclude_input_in_output": True}
    request |= {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(STORY)}
    status, answer = server.generate(request | {"structured_outputs": json.dumps(OPTIONS | {"json": None})}, model)
    assert status == 200, answer
    assert_closed(answer["text_output"], json.loads(answer["confidence"]))
    assert "confidence" not in server.generate(request, model)[1]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (chat(structured_outputs=OPTIONS, max_tokens=3), "a shortest valid answer needs"),
        (chat(structured_outputs={"confidence": True}), "confidence needs a guide"),
        (chat(structured_outputs={"on_max_tokens": "finish"}), "cut, close"),
        (chat(thinking_token_budget=-2), "thinking_token_budget"),
    ],
)
def test_refusals(server, body, cause):
    status, message = server.chat(body)
    assert status == 400 and cause in message


def test_a_list_is_the_one_that_the_model_meant(server):
    ask = "List the tags in order, as JSON: apple, pear, plum."
    status, answer = server.generate({"chat_request": json.dumps(guided(TAGS, ask))})
    assert (
        content(json.loads(answer["chat_response"])) == answer["text_output"] == '{"tags": ["apple", "pear", "plum"]}'
    )
    as_written = content(server.chat(guided(TAGS, ask, structured_outputs={"disable_any_whitespace": False}))[1])
    assert status == 200 and "\n" in as_written and json.loads(as_written) == json.loads(answer["text_output"])


def test_a_price_keeps_its_cents(server):
    schema = {"properties": {"price": {"type": "number", "multipleOf": 0.01, "maximum": 5}}, "required": ["price"]}
    assert (
        content(server.chat(guided(schema | {"type": "object"}, "The price is 0.57. Give the price."))[1])
        == '{"price": 0.57}'
    )


def test_a_quotation_comes_from_the_input_however_hot_the_sampling(server):
    text = "The Qxyzzy-9 toaster arrived dented. Which product?"
    body = guided({"type": "string", "x-quote": True, "minLength": 6}, text, n=8, temperature=2, seed=5)
    values = [json.loads(choice["message"]["content"]) for choice in server.chat(body)[1]["choices"]]
    assert all(len(value) >= 6 and value in text for value in values) and len(set(values)) > 2


def test_a_choice_and_a_call_have_a_confidence(server):
    body = chat("Is water wet? Answer Yes or No.", structured_outputs={"choice": ["Yes", "No"], "confidence": True})
    choice = server.chat(body | {"logprobs": True})[1]["choices"][0]
    assert choice["confidence"][""] == pytest.approx(math.exp(choice["logprobs"]["content"][0]["logprob"]), abs=0.05)
    tools = [{"name": "tag", "parameters": {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}}]
    body = chat(tools=tools, tool_choice="required", parallel_tool_calls=False, structured_outputs={"confidence": True})
    assert server.chat(body)[1]["choices"][0]["confidence"].keys() == {"/0", "/0/n"}


@pytest.mark.parametrize("guide", [{}, {"guided_choice": ["north", "south"]}])
@pytest.mark.parametrize("budget", [0, 5])
def test_reasoning_ends_at_its_budget(server, guide, budget):
    body = chat(ASK, chat_template=THINKING, max_tokens=30, logprobs=True, **guide)
    unlimited = server.chat(body)[1]["choices"][0]
    assert not unlimited["message"]["content"]
    answer = server.chat(body | {"thinking_token_budget": budget})[1]
    choice, reasoned = answer["choices"][0], answer["usage"]["completion_tokens_details"]["reasoning_tokens"]
    tokens = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert "".join(tokens[budget:reasoned]) == "</think>"
    assert tokens[:budget] == [entry["token"] for entry in unlimited["logprobs"]["content"][:budget]]
    assert "".join(tokens[budget:]).startswith("</think>") and choice["message"]["content"]
    assert not guide or choice["message"]["content"] in guide["guided_choice"]


def test_anthropics_budget_and_closing_leave_room_for_the_answer(anthropic_client):
    request = {"model": "llm", "max_tokens": 60, "messages": chat(ASK)["messages"]}
    extra = {"chat_template": THINKING, "temperature": 0}
    thinking = {"type": "enabled", "budget_tokens": 4}
    thought, answer = anthropic_client.messages.create(**request, thinking=thinking, extra_body=extra).content
    assert len(thought.thinking.split()) <= 4 and answer.text
    thought, answer = anthropic_client.messages.create(
        **request, extra_body=extra | {"structured_outputs": OPTIONS}
    ).content
    assert len(thought.thinking.split()) > 20 and json.loads(answer.text)["story"]
