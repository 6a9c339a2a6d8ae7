"""Whole answers through a helper's masks, with a scripted or a random model in place of a real one."""

import json
import random
import re

import pytest
from jsonschema import Draft202012Validator

from bulkhead import GuideError
from bulkhead.guides.helper.layout import LayoutHabits
from bulkhead_render import Guide, Reasoning
from guides.driving import at_random, build, default_compiler, generate, schema_guide, wanting
from guides.test_random import random_regex, random_schema
from guides.test_schemas import INTEGER, STRING, record
from render.material import CITY, chat, family, read, tool

CLOSE = {"closes": True, "must_close": True}
ORDER = record(
    buyer=STRING, lines={"type": "array", "items": record(item=STRING, count=INTEGER)}, paid={"type": "boolean"}
)
AN_ORDER = {"buyer": "Ada", "lines": [{"item": "pen", "count": 12}, {"item": "ink", "count": 3}], "paid": True}
QUOTE = {**STRING, "x-quote": True}


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_the_models_own_layout_is_kept_and_drafted(layout):
    text, habits = json.dumps(AN_ORDER, **layout), LayoutHabits()
    first, second = (generate(schema_guide(ORDER), wanting(text), habits=habits) for _ in range(2))
    assert first.text == second.text == text
    assert second.steps <= first.steps and second.steps <= 0.62 * second.tokens


def test_forced_text_has_its_usual_tokens_whatever_the_model_prefers():
    table, guide = default_compiler().tokens, Guide("choice", '["a", "an unmistakable conclusion"]')

    def single_letters(text, allowed):
        return min(set(allowed) - set(table.eos_ids), key=lambda token: len(table.pieces[token]))

    answer = generate(guide, single_letters)
    assert answer.text == "an unmistakable conclusion" and answer.tokens < len(answer.text) - 10
    assert generate(guide, wanting("a")).text == "a"


@pytest.mark.parametrize(
    "items",
    [
        {**STRING, "maxLength": 2},
        {"enum": ["red", "reed", "r", 1]},
        {**INTEGER, "minimum": 8, "maximum": 11},
        record(a={"type": "boolean"}, b=record(c={"type": "boolean"})),
        {**STRING, "pattern": "^[é🦉]{2}$"},
    ],
)
def test_a_set_never_runs_into_a_repeat(items):
    schema = {"type": "array", "items": items, "uniqueItems": True, "minItems": 4, "maxItems": 6}
    for seed in range(2):
        first = json.dumps(json.loads(generate(schema_guide(items), at_random(seed)).text), ensure_ascii=False)
        answer = generate(schema_guide(schema), wanting(f"[{', '.join([first] * 6)}]", seed), 900)
        assert answer.reason == "stop" and answer.text.startswith(f"[{first}")
        Draft202012Validator(schema).validate(json.loads(answer.text))


def test_a_quotation_is_a_span_of_one_source():
    sources = ('She said "déjà vu"\nand left.', "Room 🦉 12")
    for wanted in ('said "déjà vu"\nand', "🦉 12", ""):
        text = json.dumps(wanted, ensure_ascii=False)
        assert generate(schema_guide(QUOTE, sources=sources), wanting(text)).text == text
    for seed in range(12):
        guide = schema_guide(QUOTE | {"minLength": 5}, sources=sources)
        value = json.loads(generate(guide, wanting('"left.Room"' if seed else '"nand l"', seed)).text)
        assert len(value) >= 5 and any(value in source for source in sources)


@pytest.mark.parametrize(
    ("wanted", "start"),
    [
        ("Bicycle", "bicycle"),
        ("Rainjacket", "rain jacket"),
        (" kayak", "kayak"),
        ("two lines", "two\r\nlines"),
        ("two, lines", "two\r\nlines"),
        ("ÉTÉ", "été"),
    ],
)
@pytest.mark.parametrize("options", [{}, CLOSE])
def test_a_quotation_in_another_case_or_spacing_becomes_the_span_that_was_meant(wanted, start, options):
    source = "Bill to Rae: a bicycle, a kayak and a rain jacket for été, on two\r\nlines."
    model = wanting(json.dumps(wanted, ensure_ascii=False))
    value = json.loads(generate(schema_guide(QUOTE, sources=(source,), **options), model, 60).text)
    assert value == start


def test_a_quotation_does_not_split_a_word_but_may_split_a_script_without_spaces():
    compiled = build(schema_guide(QUOTE))
    for text, expected in {
        "Bil": False,
        "ill": False,
        "Bill": True,
        "kg": True,
        "Name": True,
        "房的": True,
        "417": False,
    }.items():
        matcher = compiled.matcher(["Bill 5kg getName 厨房的灯 20417"])
        assert all(map(matcher.accept, default_compiler().tokens.split(f'"{text}"'.encode()))) == expected, text


def test_a_quotation_obeys_its_other_keywords():
    def value(schema, wanted):
        return json.loads(
            generate(schema_guide(schema, sources=("Sent 2024-02-30, or 2024-03-01",)), wanting(wanted)).text
        )

    assert value(QUOTE | {"format": "date"}, '"2024-02-30"') == "2024-03-01"
    assert value(QUOTE | {"enum": ["Lost", "Sent"]}, '"Lost"') == "Sent"
    assert value({"anyOf": [{**STRING, "pattern": "@"}, {"type": "null"}], "x-quote": True}, '"a@b"') is None
    contact = {"properties": {"n": INTEGER, "email": QUOTE | {"pattern": "@"}}, "required": ["n"], "type": "object"}
    assert value(contact, '{"n": 1, "email": "a@b"}').keys() == {"n"}
    with pytest.raises(GuideError, match="no span of the input fits the x-quote string at #/properties/email"):
        value(contact | {"required": ["n", "email"]}, "")
    with pytest.raises(GuideError, match="x-quote"):
        value({"type": "array", "x-quote": True}, "[]")


@pytest.mark.parametrize("batch", range(2))
def test_every_closed_answer_is_valid_and_fits(batch):
    reasons = []
    for seed in range(60 * batch, 60 * batch + 60):
        rng = random.Random(seed)
        schema, room = record(a=random_schema(rng), b=STRING, c=random_schema(rng)), rng.randrange(12, 40)
        try:
            if default_compiler().prepare(schema_guide(schema)).checked_at_end:
                continue
            answer = generate(schema_guide(schema, **CLOSE), at_random(seed), room)
        except GuideError as error:
            assert re.search(r"no value satisfies|needs \d+ tokens", error.reason), (seed, error.reason)
            continue
        assert answer.reason != "cut" and answer.tokens <= room
        Draft202012Validator(schema).validate(json.loads(answer.text))
        reasons.append(answer.reason)
    assert reasons.count("closed") > 20


def test_regexes_and_reasoning_are_closed_too():
    for seed in range(25):
        source = f"(?s).*{random_regex(random.Random(seed), 2)}é!"
        assert re.fullmatch(source, generate(Guide("regex", source, **CLOSE), at_random(seed), 40).text)
    guide = schema_guide(record(a=INTEGER), reasoning=Reasoning("<think>", "</think>", False), **CLOSE)
    thought, _, answer = generate(guide, wanting("<think>" + "Hm. " * 50), 30).text.partition("</think>")
    assert thought.startswith("<think>Hm.") and json.loads(answer).keys() == {"a"}


def test_closing_leaves_an_answer_that_fits_as_it_is():
    text = json.dumps(AN_ORDER, indent=2)
    free = generate(schema_guide(ORDER), wanting(text))
    assert generate(schema_guide(ORDER, **CLOSE), wanting(text), free.tokens)[:2] == (text, "stop")
    closed = generate(schema_guide(ORDER, **CLOSE), wanting(text), free.tokens - 12)
    assert closed.reason == "closed" and json.loads(closed.text)["lines"][0] == AN_ORDER["lines"][0]


def test_too_little_room_is_refused_with_the_number_that_is_enough():
    guide = schema_guide(ORDER, **CLOSE)
    with pytest.raises(GuideError, match=r"needs \d+ tokens.* leave 5") as refusal:
        generate(guide, at_random(0), 5)
    needed = int(re.search(r"\d+", refusal.value.reason)[0])
    assert json.loads(generate(guide, at_random(0), needed).text).keys() == ORDER["properties"].keys()


def test_a_grammar_cannot_be_closed():
    with pytest.raises(GuideError, match="on_max_tokens cannot be close"):
        generate(Guide("grammar", 'root ::= "a"+', **CLOSE), at_random(0))
    assert generate(Guide("grammar", 'root ::= "a"+', closes=True), wanting("a" * 99), 2).reason == "cut"


@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        ('{"buyer": "A', 'da", "lines": [], "paid": true}'),
        ('{\n      "paid":      true,\n', '"lines": [], "buyer": ""}'),
        ('{"lines": [{"item": "", "count": 1', '2}], "buyer": "", "paid": true}'),
        (json.dumps(AN_ORDER), ""),
    ],
)
def test_a_prefill_is_continued(prefill, rest):
    assert generate(schema_guide(ORDER, prefill=prefill), wanting(rest))[:2] == (rest, "stop")


def test_a_prefill_that_breaks_the_schema_is_named():
    with pytest.raises(GuideError, match=r"prefill.*buyer.:7"):
        generate(schema_guide(ORDER, prefill='{"buyer": 7'), at_random(0))


def call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def calls_of(text, max_tokens=300, **fields):
    prompt = family("smollm2").render(chat(**fields))
    answer = generate(prompt.guide, wanting(text), max_tokens)
    return answer.reason, read(prompt, answer.text)[2]


def test_a_required_call_that_repeats_ends_the_answer():
    oslo, rome = ('{"city": "Oslo"}', '{"city": "Rome"}')
    text = call("go", oslo) + call("go", rome) + call("go", '{\n  "city":"Oslo"\n}') + call("go", '{"city": "Bonn"}')
    assert calls_of(text, tools=[tool("go", CITY)], tool_choice="required") == ("stop", [("go", oslo), ("go", rome)])
    assert len(calls_of(text, tools=[tool("go", CITY)])[1]) == 4


def test_a_call_is_closed():
    fields = {"tools": [tool("go", CITY)], "structured_outputs": {"on_max_tokens": "close"}}
    reason, [(_, arguments)] = calls_of("Well. " + call("go", json.dumps({"city": "Oslo " * 40})), 40, **fields)
    assert reason == "closed" and json.loads(arguments)["city"].startswith("Oslo Oslo")


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"properties": {"a": {"$ref": "#/gone"}}}, "#/gone"), ({"type": "dict"}, "dict"), ({"type": "string"}, "string")],
)
def test_a_malformed_tool_fails_only_when_it_is_called(parameters, cause):
    tools = [tool("go", CITY), tool("tag", parameters), tool("wait", [])]
    assert calls_of(call("go", '{"city": "Oslo"}'), tools=tools)[0] == "stop"
    for fields in ({}, {"tool_choice": {"type": "function", "function": {"name": "tag"}}}):
        with pytest.raises(GuideError, match=f"the tool 'tag'.*{cause}"):
            calls_of(call("tag", "{}"), tools=tools, **fields)


@pytest.mark.parametrize(
    "schema", [{**STRING, "minLength": 1700}, {"type": "array", "items": STRING, "uniqueItems": True, "minItems": 60}]
)
def test_closing_finds_an_ending_that_is_short_in_tokens(schema):
    assert len(build(schema_guide(schema, closes=True)).matcher().ending()) < 150


def test_a_bare_string_between_tags_is_held_to_the_input():
    content = {"type": "json_schema", "json_schema": record(name=QUOTE), "style": "qwen_xml"}
    tag = json.dumps({"format": {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}})
    guide = Guide("structural_tag", tag, sources=("For Ada Lovelace.",))
    text = "<f><parameter=name>\n%s\n</parameter></f>"
    assert generate(guide, wanting(text % "ada lovelace")).text == text % "Ada Lovelace"


def test_a_model_that_stalls_in_whitespace_is_made_to_go_on_but_a_string_keeps_its_spaces():
    table, rest = default_compiler().tokens, list('{"a":7,"b":"' + " " * 20 + '"}')

    def choose(text, allowed):
        in_string = text.count(b'"') % 2
        stalls = [] if in_string or not rest else [table.by_piece[piece] for piece in (b" ", b"\n")]
        if text and (stall := next((token for token in stalls if token in allowed), None)):
            return stall
        token = table.by_piece[rest.pop(0).encode()] if rest else table.eos_ids[0]
        assert token in allowed
        return token

    answer = generate(schema_guide(record(a=INTEGER, b=STRING)), choose, max_tokens=90)
    assert (answer.reason, json.loads(answer.text)) == ("stop", {"a": 7, "b": " " * 20})
