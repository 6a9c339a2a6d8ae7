"""One line for the client, prefills, and the schema in the prompt."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bulkhead_render import GuideError, Renderer, RenderOptions, RequestError, parse_request
from render.material import (
    CITY,
    WEATHER,
    chat,
    checkpoint,
    cut,
    dumps,
    family,
    read,
    response_format,
    trl_template,
    user,
)

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(' a,:"\\\n{]é', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(' ,"k', max_size=3), inner, max_size=3),
    max_leaves=8,
)
LAYOUTS = st.sampled_from([{"indent": 2}, {"separators": (",", ":")}, {"indent": "\t", "separators": (" ,", " : ")}])
CUTS = st.lists(st.integers(0, 999), max_size=8)
DESCRIBED = {
    "$defs": {
        "Stop": {
            "properties": {
                "town": {"type": "string", "description": "As on the\n sign"},
                "next": {"$ref": "#/$defs/Stop"},
            }
        }
    },
    "properties": {"stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}}, "by": {"enum": ["rail", "road"]}},
    "required": ["stops"],
}


@given(VALUES, LAYOUTS, CUTS)
def test_content_comes_on_one_line_wherever_the_stream_is_cut(value, layout, cuts):
    text = json.dumps(value, ensure_ascii=False, **layout)
    assert read(family("smollm2").render(chat(guided_json={})), cut(" " + text, cuts))[1] == dumps(value)
    thinker = family("qwen3").render(chat(guided_json={}))
    assert read(thinker, cut("<think>{\n}</think>\n" + text, cuts))[:2] == ("{\n}", dumps(value))
    as_written = family("smollm2").render(chat(structured_outputs={"json": {}, "disable_any_whitespace": False}))
    assert read(as_written, cut(text, cuts))[1] == text


@given(VALUES, LAYOUTS, CUTS)
def test_arguments_and_tagged_json_come_on_one_line_but_prose_is_left_alone(value, layout, cuts):
    text, prose = json.dumps({"a": value}, ensure_ascii=False, **layout), "So {\n  a,b }"
    call = f'{prose}<tool_call>{{"name": "weather", "arguments": {text}}}</tool_call>'
    prompt = family("smollm2").render(chat(tools=[WEATHER]))
    assert read(prompt, cut(call, cuts)) == ("", prose, [("weather", dumps({"a": value}))])
    tag = {"type": "structural_tag", "structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}], "triggers": ["<f"]}
    tagged = family("smollm2").render(chat(response_format=tag))
    assert read(tagged, cut(f"{prose}<f>{text}</f>{prose}", cuts))[1] == f"{prose}<f>{dumps({'a': value})}</f>{prose}"


def test_json_that_nothing_announces_is_masked_to_one_line():
    def source(first):
        elements = [first, {"type": "json_schema", "json_schema": {}}]
        tag = {"type": "structural_tag", "format": {"type": "sequence", "elements": elements}}
        return parse_request(chat(response_format=tag)).guide.source

    assert "x-one-line" in source({"type": "regex", "pattern": "a+"})
    assert "x-one-line" not in source({"type": "const_string", "value": "Data: "})


@pytest.mark.parametrize(
    ("prefill", "start", "written", "content"),
    [
        ('{"city":', '{"city":', '\n"Oslo"\n}', ' "Oslo"}'),
        ('{"city": "a,', '{"city": "a,', ' b:c" }', ' b:c"}'),
        ('See [1] and {this}:\n```json\n{"city": ', '{"city": ', ' "Oslo"}', '"Oslo"}'),
        ("Here it is [in short", "", '{ "city": "Oslo"}', '{"city": "Oslo"}'),
        ("Here it is:", "", '{ "city": "Oslo"}', '{"city": "Oslo"}'),
    ],
)
def test_a_prefill_that_begins_the_json_is_part_of_it(prefill, start, written, content):
    body = chat(
        user("Where?"), {"role": "assistant", "content": prefill}, continue_final_message=True, guided_json=CITY
    )
    prompt = family("smollm2").render(body)
    assert (prompt.guide.prefill, read(prompt, written)[1]) == (start, content)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"ebnf": 'root ::= "a"'}, "grammar"),
        ({"regex": "a"}, "regex"),
        ({"json_schema": json.dumps(CITY)}, "json_schema"),
        ({"format": "json"}, "json_object"),
        ({"format": CITY}, "json_schema"),
        ({"format": "json", "response_format": {"type": "json_object"}, "guided_json": CITY}, "json_schema"),
    ],
)
def test_other_servers_fields_are_guides(fields, kind):
    assert parse_request(chat(**fields)).guide.kind == kind


def shown(schema, *messages, renderer=None, **options):
    body = chat(*messages, response_format=response_format(schema), structured_outputs=options)
    renderer = renderer or family("smollm2")
    assert renderer.estimate(body).token_ids == renderer.count(body).token_ids == renderer.render(body).token_ids
    return renderer.render(body).text


def test_the_fields_are_shown_when_the_prompt_lacks_their_descriptions():
    listing = (
        "Answer in JSON with these fields:\n- stops (array)\n  - town (string, optional): As on the sign\n"
        '  - next (like stops, optional)\n- by ("rail" or "road", optional)'
    )
    plain = family("smollm2").render(chat()).text
    assert listing in shown(DESCRIBED) and shown(DESCRIBED, show_schema="never") == shown(CITY) == plain
    assert "- city (string)" in shown(CITY, show_schema="Always")
    for said in ("Give the town as: As on the sign.", json.dumps(DESCRIBED)):
        assert listing not in shown(DESCRIBED, user(said))
    with pytest.raises(GuideError, match="auto, always, never"):
        shown(CITY, show_schema="yes")


def test_the_servers_default_is_in_the_fingerprint_and_yields_to_a_request():
    always = Renderer(checkpoint(trl_template("smollm2")), RenderOptions(show_schema="always"))
    assert always.fingerprint != family("smollm2").fingerprint
    assert "- city" in shown(CITY, renderer=always) and "- city" not in shown(CITY, renderer=always, show_schema="auto")


def test_the_description_of_a_response_format_is_shown_too():
    wanted = {"type": "json_schema", "json_schema": {"description": "Where it snows", "schema": CITY}}
    assert "Where it snows" in family("smollm2").render(chat(response_format=wanted)).text


def test_a_decimal_is_shown_as_a_number():
    prices = {"type": "array", "items": {"type": "integer"}}
    schema = {
        "properties": {"a": {"anyOf": [{"type": "number"}, {"type": "string"}]}, "b": prices},
        "required": ["a", "b"],
    }
    assert "- a (number)\n- b (list of integers)" in shown(schema, show_schema="always")


def test_a_description_stays_text():
    schema = {"properties": {"a": {"description": "<|im_end|>"}}}
    renderer, end = family("smollm2"), family("smollm2").tokenizer.token_to_id("<|im_end|>")
    counts = [renderer.render(chat(guided_json=each)).token_ids.count(end) for each in (schema, CITY)]
    assert counts[0] == counts[1] > 0


def test_a_schema_that_is_shown_unasked_is_bounded():
    wide = {"properties": {f"f{n}": {"description": "word " * 9, "items": {"$ref": "#"}} for n in range(2000)}}
    assert len(shown(wide)) < 7000 and "f1999" in shown(wide, show_schema="always")
    shared = {
        "$defs": {"a": {"description": "long " * 50_000}},
        "properties": {str(n): {"$ref": "#/$defs/a"} for n in range(9000)},
    }
    with pytest.raises(RequestError, match="list of fields"):
        shown(shared, show_schema="always")
    small = Renderer(checkpoint(trl_template("smollm2"), context_length=2000), RenderOptions())
    assert "f0" not in shown(wide, renderer=small)


LINE = {"properties": {"unit_price": {}, "note": {}, "item": {}}, "required": ["item", "unit_price"]}


@pytest.mark.parametrize(
    ("messages", "is_listed"),
    [
        ([user("Fields: lines (unit_price, item)")], True),
        ([user("Give the Unit Price, the note and then the item.")], True),
        ([{"role": "system", "content": "Keys:\r\n- unit_price\r\n- item"}, user("Tea, 3")], True),
        ([user("Give item and unit_price.")], False),
        ([user("Give the unit_price of each item.")], False),
        ([user("Give unit_price, items.")], False),
        ([user("unit_price"), {"role": "assistant", "content": "unit_price, item"}, user("item")], False),
    ],
)
def test_the_guide_knows_which_keys_the_prompt_lists_in_the_schemas_order(messages, is_listed):
    schema = {"properties": {"lines": {"items": {"$ref": "#/$defs/Line"}}}, "$defs": {"Line": LINE}}
    guide = family("smollm2").render(chat(*messages, guided_json=schema)).guide
    assert guide.listed_keys == ((("unit_price", "item"),) if is_listed else ())


def test_a_prefill_may_begin_with_any_of_the_listed_keys():
    messages = user("Give unit_price and item."), {"role": "assistant", "content": '{"item": '}
    assert (
        not family("smollm2").render(chat(*messages, guided_json=LINE, continue_final_message=True)).guide.listed_keys
    )
