import json
import re
from typing import Literal

import pydantic
import pytest

from bulkhead import GuideError
from bulkhead.guides.frontends.schema.validation import Validator
from bulkhead_render.guide import Guide
from guides.driving import build, default_compiler, follows, judge, schema_guide, verdict

DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    name: str = pydantic.Field(pattern=r"^\p{Lu}\p{Ll}+$", max_length=5)


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    annex: "Home | None" = None


# name: (schema, allowed, blocked)
CASES = {
    "pydantic": (
        Home.model_json_schema(),
        [{"pet": {"kind": "cat", "lives": 9}, "annex": {"pet": {"kind": "dog", "name": "Émil"}, "annex": None}}],
        [{"pet": {"kind": "dog", "lives": 9}}, {"pet": {"kind": "dog", "name": "Maxima"}}, {"pet": {"lives": 1}}],
    ),
    "pattern with lengths": (
        {**STRING, "pattern": "^[a-z ]+$", "minLength": 3, "maxLength": 6},
        ["abc", "ab cde"],
        ["ab", "abcdefg", "ABC"],
    ),
    "unanchored pattern": ({**STRING, "pattern": r"a\d|^x"}, ['"a1\n', "xy"], ["ax", "yx"]),
    "classes of both dialects": ({**STRING, "pattern": r"^[\w\W][\s\S]\d$"}, ["é\xa01"], ["aa٣"]),
    "hyphen beside a class": ({**STRING, "pattern": r"^[\w-\.]+@[.-\d]-\d$"}, ["a-b.c@--1"], ["a,@.-1", "a@/-1"]),
    "set of a short range": (
        {"type": "array", "items": {**INTEGER, "minimum": 1, "exclusiveMaximum": 5}, "uniqueItems": True},
        [[4, 1, 2], []],
        [[1, 2, 1], [5]],
    ),
    "lookahead": ({**STRING, "pattern": r"^(?=.*\d)(?!x)\w+$"}, ["a1"], ["ab", "x1"]),
    "escapes count once": ({**STRING, "maxLength": 4}, ['"\\\n\x01', "é🦉é🦉"], ["\n\n\n\n\n"]),
    "huge maxLength": ({**STRING, "minLength": 1, "maxLength": 120000}, ["a" * 300], [""]),
    "no limit": ({"maxLength": 2**53, "maxItems": 2**53, "minimum": 5e-324}, ["a", [1], 0.5], [0]),
    "nullable": ({"type": ["string", "null"], "maxLength": 2}, [None, "ab"], ["abc", 1]),
    "allOf": (
        {"$defs": {"A": record(a={**INTEGER, "minimum": 40})}, "allOf": [{"$ref": "#/$defs/A"}, record(b=STRING)]},
        [{"a": 40, "b": ""}],
        [{"a": 39, "b": ""}, {"a": 40}, {"a": 40, "b": "", "c": 1}],
    ),
    "$ref with siblings": ({"$defs": {"n": INTEGER}, "$ref": "#/$defs/n", "maximum": 3}, [3], [4, "a"]),
    "draft 7 ignores them": (
        {"$schema": DRAFT_7, "definitions": {"n": INTEGER}, "$ref": "#/definitions/n", "maximum": 3},
        [4],
        ["a"],
    ),
    "$id and $anchor": (
        {"$id": "https://example.com/a", "$defs": {"n": {"$anchor": "n", **INTEGER}}, "items": {"$ref": "a#n"}},
        [[1]],
        [["a"]],
    ),
    "anyOf beside properties": (
        {"type": "object", "properties": {"a": STRING, "b": STRING}, "anyOf": [{"required": [k]} for k in "ab"]},
        [{"a": ""}, {"b": ""}, {"a": "", "b": ""}],
        [{}],
    ),
    "oneOf is exclusive": ({"oneOf": [{**INTEGER, "maximum": 5}, {**INTEGER, "minimum": 3}]}, [2, 6], [3, 5]),
    "old tuple": ({"items": [STRING, INTEGER], "additionalItems": False}, [["a", 1], ["a"]], [[1], ["a", 1, 1]]),
    "draft 4 bounds": ({"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": True}, [0.5, 1e-07], [0, -1]),
    "unique enum": (
        {"items": {"enum": ["r", "g", "b"]}, "uniqueItems": True, "minItems": 2},
        [["b", "r"], ["g", "b", "r"]],
        [["r", "r"], ["r"]],
    ),
    "multiples": ({**INTEGER, "multipleOf": 7}, [0, -14, 700007], [1, 700008]),
    "round multiples": ({**INTEGER, "multipleOf": 100, "minimum": 0}, [0, 12300], [150, -100]),
    "cents": ({"multipleOf": 0.01, "minimum": 0, "maximum": 50}, [0.29, 19.99, 0.07, 3], [0.295, 50.01]),
    "decimal steps": ({"multipleOf": 0.35}, [0.7, -1.05, 350000.35, 7], [0.4, 1, 350000.7001]),
    "large steps": ({**INTEGER, "multipleOf": 86400, "minimum": 1}, [86400, 8640000], [0, 86401]),
    "set": (
        {"uniqueItems": True},
        [["a", "ab", 1, True, [1], {"a": 1}, {"a": 2}], [[1, 1], [1]]],
        [["é", "é"], [1, 1.0], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [None, 1, None]],
    ),
    "sets in a set": (
        {"uniqueItems": True, "items": {"uniqueItems": True}},
        [[[1, 2], [2, 1]]],
        [[[1, 1]], [[1], [1]]],
    ),
    "word boundary": ({**STRING, "pattern": r"\bcat\b"}, ["a\ncat.", "cat"], ["cats", "écat", "a_cat"]),
    "not blank, and long": ({**STRING, "pattern": r"\S", "maxLength": 3000}, [" a"], ["", "  "]),
    "OpenAPI's nullable": (
        record(a={**STRING, "nullable": True, "enum": ["x"]}, b={"allOf": [INTEGER], "nullable": True}, c=STRING),
        [{"a": None, "b": None, "c": ""}, {"a": "x", "b": 1, "c": ""}],
        [{"a": None, "b": None, "c": None}, {"a": 1, "b": 1, "c": ""}],
    ),
    "a tag that only has a default": (
        {"anyOf": [{"properties": {"kind": {"const": kind, "default": kind}, "n": INTEGER}} for kind in "ab"]},
        [{"n": 1, "kind": "b"}],
        [{"n": 1}, {}],
    ),
    "a tag that comes first in only one branch": (
        {"oneOf": [record(kind={"const": "a"}, n=INTEGER), record(m=INTEGER, kind={"const": "b"})]},
        [{"kind": "b", "m": 1}, {"n": 1, "kind": "a"}],
        [{"kind": "b", "n": 1}, {"kind": "b"}],
    ),
    "metaschema": (
        record(s={"$ref": "https://json-schema.org/draft/2020-12/schema"}, t={"$ref": DRAFT_7}),
        [{"s": {"type": "array", "items": {"minimum": 1}}, "t": {"required": ["a"]}}],
        [{"s": {"items": {"type": "text"}}, "t": True}, {"s": True, "t": {"required": ["a", "a"]}}],
    ),
    "a root that names its draft, again": (
        {"$schema": DRAFT_7, "properties": {"a": {"$ref": "#"}, "b": {"multipleOf": 0.01}}},
        [{"a": {"b": 19.99}}],
        [{"a": {"b": 0.001}}],
    ),
    "few of many": (
        {"properties": dict.fromkeys("abcd", INTEGER), "required": ["c"], "minProperties": 2, "maxProperties": 3},
        [{"d": 1, "c": 1, "a": 1}],
        [{"c": 1}, {"a": 1, "b": 1, "d": 1}, dict.fromkeys("abcd", 1)],
    ),
    "2,000 optional": (
        {"properties": {f"f{number}": STRING if number % 2 else {"const": number} for number in range(2000)}},
        [{"f1999": "", "f4": 4, "f3": ""}],
        [{"f4": 2}, {"f2000": ""}],
    ),
    "2,000 required": (
        record(**{f"f{number}": {"type": "boolean"} for number in range(2000)}),
        [{f"f{number}": True for number in range(2000)}],
        [{"f0": True}],
    ),
    "dates": ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["2031-04-31", "1900-02-29", "0000-01-01"]),
    "unknown format": ({**STRING, "format": "colour"}, ["anything"], [1]),
    "unevaluated": (
        {"allOf": [record(a=INTEGER)], "unevaluatedProperties": STRING},
        [{"a": 1, "b": ""}],
        [{"a": 1, "b": 1}],
    ),
    "no undeclared": (record(a=INTEGER), [{"a": 1}], [{"a": 1, "b": 1}]),
    "asked for": (
        {**record(a=INTEGER), "additionalProperties": True},
        [{"a": 1, "b": []}, {"b": 1, "a": 1}],
        [{"b": 1}],
    ),
    "no properties": ({"type": "object"}, [{}, {"b": {"c": 1}}], [[]]),
    "by pattern": ({"properties": {}, "patternProperties": {"^x": INTEGER}}, [{"x1": 1}], [{"x1": ""}, {"y": 1}]),
    "needed to be valid": ({"type": "object", "properties": {}, "minProperties": 1}, [{"a": 1}], [{}]),
    "many counts": ({"items": INTEGER, "minItems": 150, "maxItems": 300}, [[1] * 150], [[1] * 149, [1] * 301]),
    "huge enum": ({"enum": [f"v{number * 7}" for number in range(20000)]}, ["v0", "v139993"], ["v1", "v139994"]),
}


@pytest.mark.parametrize("place", ["alone", "in a tag", "in a tag that needs xgrammar"])
@pytest.mark.parametrize("name", CASES)
def test_masks_enforce(name, place):
    schema, allowed, blocked = CASES[name]
    form = {"type": "json_schema", "json_schema": schema}
    if "xgrammar" in place:
        form = {"type": "or", "elements": [form, {"type": "regex", "pattern": "No[.!]"}]}
    compiled = build(
        schema_guide(schema) if place == "alone" else Guide("structural_tag", json.dumps({"format": form}))
    )
    for expected, instances in (("allowed", allowed), ("blocked", blocked)):
        for instance in instances:
            text = json.dumps(instance, ensure_ascii=False)
            assert judge(compiled, text, every_mask=len(text) < 2000).word == expected, instance


@pytest.mark.parametrize("extra", [{}, {"maxLength": 8}, {"maxLength": 800}, {"pattern": "^[^x]*$"}])
def test_strings_hold_only_well_formed_text(extra):
    compiled, tokens = build(schema_guide({**STRING, **extra})), default_compiler().tokens
    for bad in (b"\t", b"\n", b"\xed\xa0\x80", b"\xc3", b"\x80", b"\\x", b"\\ud83e"):
        assert not follows(compiled, [tokens.by_piece[bytes([byte])] for byte in b'"%s"' % bad]), bad
    quote = tokens.by_piece[b'"']
    assert follows(compiled, [quote, quote])
    assert not any(follows(compiled, [quote, special, quote]) for special in tokens.special_ids.values())


@pytest.mark.parametrize("closed", [True, False])
def test_layout_is_free_but_bounded(closed):
    compiled = build(
        schema_guide(record(a={"items": INTEGER}, b={"type": "number"}), disable_additional_properties=closed)
    )
    value = {"a": [1, 2], "b": 1.5}
    for layout in ({}, {"indent": 8}, {"indent": "\t"}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}):
        assert verdict(compiled, json.dumps(value, **layout)) == "allowed"
    assert verdict(compiled, json.dumps(value, indent=2).replace("\n", "\r\n")) == "allowed"
    for gap in ("\n" * 5, " " * 5, "\n" + " " * 70):
        assert verdict(compiled, "{" + gap + '"a": [], "b": 1}') == "blocked"
    for number in ("1" * 41, "0." + "1" * 41, "1e1000"):
        assert verdict(compiled, f'{{"a": [], "b": {number}}}') == "blocked"
    assert verdict(compiled, json.dumps(value | {"c": 1})) == ("blocked" if closed else "allowed")
    assert verdict(compiled, '{"a": [], "b": 1, "\\u0062": ""}') == "blocked"


@pytest.mark.parametrize("more", [0, 70])
def test_keys_come_in_any_order_and_each_once(more):
    properties = dict.fromkeys([*"abcd", *map(str, range(more))], INTEGER) | {"e": False}
    schema = {"properties": properties, "required": ["b", "d"]}
    closed, lifted = (build(schema_guide(schema, disable_additional_properties=flag)) for flag in (True, False))

    def verdicts(keys):
        text = "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
        return verdict(closed, text), verdict(lifted, text)

    assert verdicts("abcd") == verdicts("bd") == verdicts("cbda") == ("allowed", "allowed")
    assert verdicts("db") == (("blocked",) if more else ("allowed",)) * 2  # too many properties keep their order
    assert verdicts("bdxa") == ("blocked", "allowed")
    assert {verdicts(keys) for keys in ("abda", "b", "xybd", "bde", "bdxx", "")} == {("blocked", "blocked")}


@pytest.mark.parametrize(
    ("second", "reversed_verdict"),
    [(STRING, "blocked"), ({"type": "number"}, "allowed"), ({"type": ["string", "integer"]}, "allowed")],
)
def test_listed_keys_keep_their_order_unless_their_values_could_be_swapped(second, reversed_verdict):
    schema = record(outer=record(a=INTEGER, b=second), other=STRING)
    compiled, b = build(schema_guide(schema, listed_keys=(("a", "b"),))), "" if second is STRING else 2
    assert verdict(compiled, json.dumps({"other": "", "outer": {"a": 1, "b": b}})) == "allowed"
    assert verdict(compiled, json.dumps({"other": "", "outer": {"b": b, "a": 1}})) == reversed_verdict


def test_a_multiple_may_have_trailing_zeros():
    compiled = build(schema_guide({"type": "number", "multipleOf": 0.05, "minimum": 0, "maximum": 5}))
    assert [verdict(compiled, text) for text in ("1.50", "1.500", "2.0", "1.51")] == [*["allowed"] * 3, "blocked"]


def test_digits_cannot_round_onto_an_exclusive_bound():
    compiled = build(schema_guide({"type": "number", "exclusiveMaximum": 1}))
    assert [verdict(compiled, "0." + "9" * count) for count in (16, 17)] == ["allowed", "blocked"]


def test_json_object_is_any_object():
    compiled = build(Guide("json_object"))
    assert [verdict(compiled, text) for text in ('{"a": [{"b": null}]}', "[]")] == ["allowed", "blocked"]


def test_xgrammar_is_the_default():
    plain = {"prefixItems": [{**STRING, "maxLength": 40}, {**INTEGER, "maximum": 9}, {"pattern": r"^T-\d{5}$"}]}
    assert default_compiler().prepare(schema_guide(plain)).engine == "xgrammar"
    assert default_compiler().prepare(schema_guide(CASES["pattern with lengths"][0])).engine == "llguidance"


def test_a_large_tagged_union_is_exact():
    union = {"oneOf": [record(kind={"const": number}, text=STRING) for number in range(600)]}
    assert default_compiler().prepare(schema_guide(union)).checked_at_end == ()


@pytest.mark.parametrize(
    ("keyword", "schema", "instance"),
    [
        ("format", {"format": "regex"}, "("),
        ("pattern", {"pattern": r"^(.)\1$"}, "ab"),
    ],
)
def test_the_validator_catches_what_the_plan_lists(keyword, schema, instance):
    plan = default_compiler().prepare(schema_guide(record(x=schema)))
    assert plan.checked_at_end == (f"{keyword} at #/properties/x",)
    word, reason = judge(default_compiler().compile(plan), json.dumps({"x": instance}))
    assert word == "caught" and f'"{keyword}" at #/properties/x' in reason and "$.x" in reason


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "mentions"),
    [
        (record(a={"type": "text"}), ['"type"', "#/properties/a", '"text"']),
        (record(a={"pattern": "^(ab$"}), ['"pattern"', "#/properties/a", "^(ab$"]),
        (record(a={"maxLength": -1}), ['"maxLength"', "-1"]),
        (record(a=None), ["#/properties/a", "null"]),
        (record(a={"minItems": 2**40}), ['"minItems"', "limit"]),
        (record(a={"$id": "http://["}), ['"$id"', "#/properties/a"]),
        ({"required": True}, ['"required"', "true"]),
        (record(a={"$ref": "#/$defs/gone"}), ['"$ref"', "#/$defs/gone"]),
        ({"$ref": "https://example.invalid/schema.json"}, ["remote", "example.invalid"]),
        ({"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}, ['"$ref" cycle']),
        (record(a={"$ref": "#"}), ["no value", "$ref"]),
        (record(a={**INTEGER, "minimum": 5, "maximum": 4}), ["no value", '"minimum": 5', "#/properties/a"]),
        ({**INTEGER, "minimum": 1, "maximum": 6, "multipleOf": 7}, ["no value", "multipleOf"]),
        ({**STRING, "pattern": "^a{5}$", "maxLength": 4}, ["no value", "pattern"]),
        ({**STRING, "format": "uuid", "maxLength": 30}, ["no value", "format"]),
        ({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "uniqueItems": True}, ["no value"]),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, ["no value"]),
        (False, ["no value"]),
        (nested(70), ["nested", "64"]),
    ],
)
def test_refusals_name_the_cause(schema, mentions):
    with pytest.raises(GuideError) as caught:
        build(schema_guide(schema))
    assert all(text in caught.value.reason for text in ["schema", *mentions]), caught.value.reason
    assert not re.search(r"\.cc|\d\d:\d\d:\d\d", caught.value.reason)


def test_the_validator_reads_each_value_of_a_repeated_key():
    validator = Validator({"additionalProperties": {"maxItems": 1}})
    validator.check(b'{"a": [1], "a": [2]}')
    with pytest.raises(GuideError, match="maxItems"):
        validator.check(b'{"a": [1], "a": [1, 1], "a": [2]}')


def test_the_validator_divides_in_decimal():
    validator = Validator({"multipleOf": 0.07})
    validator.check(b"700000000000000000.07")
    with pytest.raises(GuideError, match="multiple"):
        validator.check(b"700000000000000000.08")


@pytest.mark.parametrize("keyword", ["maxlength", "max_length", "maxLenght", "MaxLength"])
def test_a_misspelt_keyword_counts_as_the_real_one(keyword):
    compiled = build(schema_guide({"properties": {keyword: {**STRING, keyword: 2}}}))
    assert [verdict(compiled, f'{{"{keyword}": "{text}"}}') for text in ("ab", "abc")] == ["allowed", "blocked"]


def test_a_doubtful_keyword_is_refused_and_a_switched_off_one_ignored():
    for schema in ({"cost": 5}, {"maxLength": 3, "maxlength": 2}, {"mixItems": 1}):
        with pytest.raises(GuideError, match=list(schema)[-1]):
            build(schema_guide(schema))
    assert verdict(build(schema_guide({"_format": "date", "note": "x", "examples": [{"cost": 1}]})), '"a"') == "allowed"


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        (
            {"format": "date", "formatMinimum": "2024-02-28", "formatExclusiveMaximum": "2024-03-10"},
            ["2024-02-28", "2024-02-29", "2024-03-09"],
            ["2024-02-27", "2024-03-10", "2023-12-31", "2024-02-30"],
        ),
        (
            {"format": "time", "formatMaximum": "17:00:00Z"},
            ["17:00:00Z", "09:30:00.5Z"],
            ["17:00:00.1Z", "16:00:00-05:00"],
        ),
        (
            {"format": "date-time", "formatExclusiveMinimum": "2024-03-05T12:00:00+01:00"},
            ["2024-03-05T12:00:01+01:00", "2024-03-05T11:30:00Z", "2024-04-01T00:00:00+09:00"],
            ["2024-03-05T12:00:00+01:00", "2024-03-05T13:00:00+09:00", "2024-03-05T10:59:59Z"],
        ),
    ],
)
def test_the_bounds_of_a_format(bounds, inside, outside):
    compiled, validator = build(schema_guide(STRING | bounds)), Validator(bounds)
    assert {verdict(compiled, f'"{text}"') for text in inside} == {"allowed"}
    assert {verdict(compiled, f'"{text}"') for text in outside} == {"blocked"}
    for text in outside:
        with pytest.raises(GuideError, match="format"):
            validator.check(f'"{text}"')


def test_an_integer_may_be_written_with_a_point():
    assert [verdict(build(schema_guide(INTEGER)), text) for text in ("1.0", "1.5")] == ["allowed", "blocked"]
