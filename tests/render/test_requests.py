import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bulkhead_render import Guide, GuideError, RenderError, RequestError, parse_guide, parse_request
from bulkhead_render.inputs import as_bool, as_float, as_int, load_json, shown
from render.material import CITY, CLOCK, NAMED, WEATHER, called, chat, family, response_format, result, tool, user


def nested(depth):
    return json.loads('{"not": ' * depth + "true" + "}" * depth)


def test_a_body_is_the_same_as_values_text_or_bytes_with_a_bom():
    body = chat(user("é"), tools=[WEATHER], temperature="0.1")
    before = copy.deepcopy(body)
    request = parse_request(body)
    assert request == parse_request(json.dumps(body)) == parse_request(b"\xef\xbb\xbf" + json.dumps(body).encode())
    assert body == before
    body["tools"] = None
    assert request.body["tools"] == [WEATHER]
    with pytest.raises(TypeError):
        request.body["temperature"] = 1


def test_a_message_object_of_the_openai_client_can_be_sent_back():
    from openai.types.chat import ChatCompletionMessage

    message = called("{}")
    assert parse_request(chat(ChatCompletionMessage(**message))).messages == parse_request(chat(message)).messages


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": }', "line 1 column 7"),
        ('{"a": NaN}', "NaN"),
        ("[1e999]", "1e999"),
        (b'"\xff"', "position 1"),
        ("[" * 200 + "]" * 200, "nests deeper"),
        ("[" * 100_000, "nests deeper"),
        (" " * (33 << 20), "larger than"),
    ],
    ids=range(7),
)
def test_bad_json_names_the_field_and_the_cause(text, cause):
    with pytest.raises(GuideError, match=f"^Guided decoding error: field .*{cause}"):
        load_json(text, "field", GuideError)


def test_loose_values():
    assert (as_float("0.1", "x"), as_int(3.0, "x"), as_int("3.0", "x"), as_bool("True", "x")) == (0.1, 3, 3, True)
    assert as_int(str(2**63 - 1), "x") == 2**63 - 1
    for convert, value in [(as_int, 1.5), (as_int, True), (as_float, "nan"), (as_float, 10**400), (as_bool, 2)]:
        with pytest.raises(RequestError, match="field must be"):
            convert(value, "field")
    assert "\n" not in shown("a\nb" * 1000) and len(shown("a" * 1000)) <= 80


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[]", "must be a JSON object"),
        ({"messages": []}, "messages"),
        ({"messages": [user("a")] * 10_001}, "limit is 10000"),
        (chat({"role": "robot"}), r"messages\[0\].role .*'robot'"),
        (chat(user(5)), r"messages\[0\].content"),
        (chat(user([{"type": "text"}])), r"content\[0\].text"),
        (chat(temperature=float("nan")), "NaN"),
        (chat(tools=[WEATHER, WEATHER]), "repeats the name 'weather'"),
        (chat(tools=[tool("a\nb", CITY)]), r"tools\[0\].function.name"),
        (chat(tools=[CLOCK], tool_choice=NAMED), "'weather', which is not among"),
        (chat(tool_choice="required"), "no tools"),
        (chat(tools=[CLOCK], tool_choice="always"), "'always'"),
        (chat(reasoning_effort="huge"), "'huge'"),
        (chat(continue_final_message=True, add_generation_prompt=True), "cannot both"),
        (chat(chat_template_kwargs={"chat_template": "x"}), "cannot set chat_template"),
        (chat(chat_template_kwargs={"messages": []}), "cannot set messages"),
        (chat(response_format={"type": "yaml"}), "'yaml'"),
        (chat(response_format={"type": "json_schema", "json_schema": {"name": "a"}}), "schema is missing"),
        (chat(response_format=response_format(CITY), guided_regex="a"), "guided_regex and response_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(body, cause):
    with pytest.raises(RenderError, match=cause):
        parse_request(body)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": response_format(CITY)},
        {"response_format": response_format(json.dumps(CITY))},
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"structured_outputs": {"json": CITY, "regex": None, "json_object": False, "_backend": "x"}},
        {"guided_decoding": json.dumps({"json": json.dumps(CITY, indent=2)})},
        {"guided_json": CITY, "response_format": {"type": "text"}},
    ],
)
def test_every_spelling_of_a_schema_gives_one_guide(fields):
    assert parse_request(chat(**fields)).guide == Guide("json_schema", json.dumps(CITY))


def test_options_alone_apply_to_the_other_guide():
    options = {"disable_any_whitespace": "false", "disable_additional_properties": False}
    assert parse_guide(options) is None
    for fields in ({"response_format": response_format(CITY)}, {"tools": [WEATHER]}):
        guide = family("qwen2_5").render(chat(structured_outputs=options, **fields)).guide
        assert guide.any_whitespace and not guide.disable_additional_properties


def test_the_older_structural_tag_is_converted():
    old = {"structures": [{"begin": "<a>", "schema": CITY, "end": "</a>"}], "triggers": ["<a"]}
    tag = json.loads(parse_guide({"structural_tag": old}).source)["format"]
    assert tag["triggers"] == ["<a"] and tag["tags"][0]["content"] == {"type": "json_schema", "json_schema": CITY}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a", "choice": ["a"]}, "one guide"),
        ({"grammar": ""}, "grammar"),
        ({"choice": []}, "choice"),
        ({"json": "{"}, "json is not valid JSON"),
        ({"json": CITY, "whitespace_pattern": " "}, "whitespace_pattern"),
        ({"jsno": CITY}, "'jsno'"),
        ({"json": nested(110)}, "nests deeper than 100"),
        ({"regex": "a" * (1 << 20) + "a"}, "the limit is"),
    ],
    ids=range(8),
)
def test_bad_guide_options(options, cause):
    with pytest.raises(GuideError, match=cause):
        parse_guide(options)


FULL = chat(
    user([{"type": "text", "text": "a"}]),
    called("{}", reasoning="r"),
    result("r"),
    tools=[WEATHER],
    tool_choice=NAMED,
    parallel_tool_calls=True,
    response_format=response_format(CITY),
    structured_outputs={"json": None, "choice": None, "structural_tag": None},
    chat_template_kwargs={"enable_thinking": True},
    reasoning_effort="low",
    continue_final_message=False,
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "text", "{}", "\ud800", "<s>"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "name", "format"]), inner),
    max_leaves=3,
)


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@settings(max_examples=25)
@given(JSON)
def test_any_value_in_any_field_renders_or_is_refused(gpt_oss, value):
    body = copy.deepcopy(FULL)
    outcomes = set()
    for holder, key in list(slots(body)):
        original, holder[key] = holder[key], value
        for renderer in (family("qwen3"), family("smollm2"), gpt_oss):
            try:
                outcomes.add(renderer.render(body).exact)
            except RenderError as error:
                outcomes.add(str(error).encode().startswith(error.prefix.encode()))
        holder[key] = original
    assert outcomes == {True}


@pytest.mark.parametrize(
    "fields",
    [
        {"respone_format": {"type": "json_object"}},
        {"on_max_tokens": "close"},
        {"format": "yaml"},
        {"extra_body": {"guided_regex": "a"}},
    ],
)
def test_a_misplaced_guide_is_not_ignored(fields):
    with pytest.raises(GuideError, match=next(iter(fields))):
        parse_request({"messages": [user("a")], "stream_options": {"include_usage": True}, **fields})
