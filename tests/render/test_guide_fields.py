"""A guide is honoured in whichever field it comes, or refused by name."""

import json

import pytest

from bulkhead_render import Renderer, RenderError, parse_request
from render.material import CITY, called, chat, response_format, tool, user
from support import SMOL
from support.engines import smol_renderer

NAMED = {"name": "answer", "strict": True, "schema": CITY}
QUOTED = {"type": "object", "properties": {"day": {"type": "string", "x-quote": True}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": NAMED}},
        {"response_format": {"type": "json_object", "json_schema": NAMED}},
        {"response_format": {"type": "json_schema", "json_schema": NAMED, "schema": CITY}},
        {"text": {"format": {"type": "json_schema", **NAMED}}},
        {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
        {"output_format": {"type": "json_schema", "schema": CITY}},
        {"nvext": {"guided_json": CITY}},
    ],
)
def test_another_apis_field_is_honoured(fields):
    assert json.loads(parse_request(chat(**fields)).guide.source) == CITY


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (chat(response_format={"type": "json_schema", "json_schema": NAMED, "schema": {}}), "response_format.schema"),
        (chat(response_format={"type": "text", "json_schema": NAMED}), "json_schema"),
        (chat(generationConfig={"responseSchema": CITY}), "responseSchema"),
        (chat(locale="de"), "locale"),
        (chat(structured_outputs={"json": CITY, "locale": "xx-YY"}), "structured_outputs.locale"),
        (chat(user("Look.") | {"images": ["AAAA"]}), "images"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, named):
    with pytest.raises(RenderError, match=named):
        parse_request(body)


@pytest.mark.parametrize("name", ["en-MY", "en_my", " en_MY.UTF-8"])
def test_a_locale_as_people_write_it(name):
    assert parse_request(chat(structured_outputs={"json": CITY, "locale": name})).guide.locale == "en-MY"


def test_a_worked_example_is_not_quoted():
    def sources(reply, schema=QUOTED, **fields):
        turns = user("Paid 2024-01-09"), reply, user("Paid 5 March")
        return (
            smol_renderer()
            .render(chat(*turns, **(fields or {"response_format": response_format(schema)})))
            .guide.sources
        )

    example, remark = ({"role": "assistant", "content": text} for text in ('{"day": "2024-01-09"}', "Noted."))
    assert sources(example) == sources(example, json.loads(json.dumps(QUOTED).replace("x-quote", "x_quote")))
    assert sources(example) == ("Paid 5 March",)
    assert sources(remark) == ("Paid 2024-01-09", "Paid 5 March")
    assert sources(called("{}", "pay"), tools=[tool("pay", QUOTED)], tool_choice="required") == ("Paid 5 March",)


def test_the_list_of_fields_is_shown_only_where_the_servers_context_has_room():
    body = chat(response_format=response_format({"properties": {"day": {"description": "When it was paid"}}}))
    assert "When it was paid" in smol_renderer().render(body).text
    assert "When it was paid" not in Renderer.from_pretrained(SMOL, max_model_len=512).render(body).text


def test_a_tool_with_empty_properties_takes_no_arguments():
    request = parse_request(chat(tools=[tool("now", {"type": "object", "properties": {}})]))
    assert request.tools[0].schema["additionalProperties"] is False
