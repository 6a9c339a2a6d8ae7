"""The real model spells values in its own way, and each route gives what it meant."""

import json

import pytest

from support import eventually
from support.chats import chat
from support.engines import smol_renderer

ASK = 'Repeat exactly: {"due": "03/04/2024", "total": "$4,317.25"}'
PROPERTIES = {"due": {"type": "string", "format": "date"}, "total": {"type": "number"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
OPTIONS = {"json": SCHEMA, "locale": "en-GB"}
MEANT = '{"due": "2024-04-03", "total": 4317.25}'
ADJUSTED = {
    "/due": {"written": "03/04/2024", "action": "converted"},
    "/total": {"written": "$4,317.25", "action": "converted"},
}
PROMPT = f"<|im_start|>user\n{ASK}<|im_end|>\n<|im_start|>assistant\n"


def test_chat_streamed_or_not(openai_client):
    request = {"model": "llm", **chat(ASK, max_tokens=50), "temperature": 0}
    extra = {"structured_outputs": OPTIONS | {"confidence": True}}
    whole = openai_client.chat.completions.create(**request, extra_body=extra)
    chunks = [
        chunk.choices[0] for chunk in openai_client.chat.completions.create(**request, stream=True, extra_body=extra)
    ]
    assert whole.choices[0].message.content == "".join(chunk.delta.content or "" for chunk in chunks) == MEANT
    assert whole.choices[0].adjusted == chunks[-1].adjusted == ADJUSTED
    assert min(whole.choices[0].confidence.values()) > 0.2
    assert whole.usage.completion_tokens == len(smol_renderer().encode(ASK[ASK.index("{") :]))  # as the model wrote it


def test_without_a_locale_the_confidence_shows_the_doubt(openai_client):
    def choice(**options):
        extra = {"structured_outputs": {"json": SCHEMA, "confidence": True, **options}}
        request = {"model": "llm", **chat(ASK, max_tokens=50), "temperature": 0, "extra_body": extra}
        return openai_client.chat.completions.create(**request).choices[0]

    unsure = choice()
    assert json.loads(unsure.message.content)["due"] in ("2024-03-04", "2024-04-03")
    assert unsure.adjusted["/due"]["action"] == "chosen"
    assert 0 < unsure.confidence["/due"] < choice(locale="en-US").confidence["/due"]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_other_routes(openai_client, anthropic_client):
    common = {"model": "llm", "extra_body": {"structured_outputs": OPTIONS, "temperature": 0}}
    [choice] = openai_client.completions.create(prompt=PROMPT, max_tokens=50, **common).choices
    message = anthropic_client.messages.create(messages=chat(ASK)["messages"], max_tokens=50, **common)
    response = openai_client.responses.create(input=ASK, max_output_tokens=50, **common)
    assert choice.text == message.content[0].text == response.output_text == MEANT
    assert choice.adjusted == message.adjusted == response.adjusted == ADJUSTED


@pytest.mark.parametrize("model", ["llm", "ensemble"])
def test_tritons_output_and_metric(server, model):
    before = server.metric("bulkhead:adjusted_values_total")
    fields = {"text_input": PROMPT, "max_tokens": 50, "temperature": 0, "exclude_input_in_output": True}
    _, answer = server.generate(fields | {"structured_outputs": json.dumps(OPTIONS)}, model)
    assert (answer["text_output"], json.loads(answer["adjusted"])) == (MEANT, ADJUSTED)
    eventually(lambda: server.metric("bulkhead:adjusted_values_total") >= before + 2)


def test_a_bias_does_not_push_a_value_out_of_its_guide(gateway):
    schema = {"type": "object", "properties": {"legs": {"type": ["integer", "null"]}}, "required": ["legs"]}
    bias = {str(smol_renderer().tokenizer.token_to_id("start")): 100}
    body = chat("A dog has 4 legs. Say so in JSON.", max_tokens=90, temperature=0, logit_bias=bias)
    choice = gateway.chat(body | {"structured_outputs": {"json": schema}})[1]["choices"][0]
    assert (choice["message"]["content"], choice.get("adjusted")) == ('{"legs": 4}', None)
