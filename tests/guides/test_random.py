"""Generated guides against independent checkers: `jsonschema` and `re`."""

import json
import os
import random
import re
from itertools import takewhile

import pytest
from jsonschema import Draft202012Validator
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bulkhead import GuideError
from bulkhead.guides.compiler import Compiler
from bulkhead.guides.frontends.schema.formats import FORMATS
from bulkhead.guides.frontends.schema.validation import FORMAT_CHECKER
from bulkhead.guides.tokens import unpack
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead_render.guide import Guide
from guides.driving import (
    build,
    default_compiler,
    judge,
    mask_of,
    schema_guide,
    walk,
)

ROUNDS = int(os.environ.get("GUIDE_FUZZ_ROUNDS", "1"))
KEYS = ["a", "b", "xé", 'q"']
SCALARS = [None, True, False, 0, 1, -3, 7, 2.5, -0.25, 15, "", "a", "ab", "\nb", "é1", "2020-02-29"]
PATTERNS = ["^a", "b$", "^[a-c]+$", r"\d", "^(a|é)[^x]{0,2}$", "^x|b", r"^\S*$"]


def random_value(rng, depth=2):
    kind = rng.random()
    if depth and kind < 0.2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if depth and kind < 0.45:
        return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(2))}
    return rng.choice(SCALARS)


def random_schema(rng, depth=3):
    def sub():
        return random_schema(rng, depth - 1)

    def count():
        return rng.randrange(4)

    def number():
        return rng.choice([-3, -0.25, 0, 1, 2.5, 7, 120])

    flat = {
        "enum": lambda: [random_value(rng) for _ in range(3)],
        "type": lambda: rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 2),
    }
    groups = {
        "number": dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number)
        | {"multipleOf": lambda: rng.choice([0.5, 3, 5])},
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)},
        "array": dict.fromkeys(["minItems", "maxItems", "maxContains"], count)
        | {"items": sub, "contains": sub, "prefixItems": lambda: [sub(), sub()], "uniqueItems": lambda: True},
        "object": {
            "properties": lambda: {key: sub() for key in rng.sample(KEYS, 2)},
            "required": lambda: rng.sample(KEYS, 1),
            "additionalProperties": lambda: rng.choice([False, True, sub()]),
            "patternProperties": lambda: {rng.choice(PATTERNS): sub()},
            "propertyNames": lambda: {"maxLength": 1},
            "dependentRequired": lambda: {"a": ["b"]},
            "minProperties": lambda: 1,
            "maxProperties": count,
        },
    }
    groups["integer"] = groups["number"]
    logic = dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [sub(), sub()]) | {"not": sub}
    kind = rng.choice(list(groups) if depth > 0 else ["number", "integer", "string"])
    schema = {"type": kind} if rng.random() < 0.7 else {}
    schema |= {keyword: make() for keyword, make in groups[kind].items() if rng.random() < 0.3}
    schema |= {keyword: make() for keyword, make in flat.items() if rng.random() < 0.08}
    if depth > 0:
        schema |= {keyword: make() for keyword, make in logic.items() if rng.random() < 0.1}
        schema |= {"if": sub(), "then": sub(), "else": sub()} if rng.random() < 0.07 else {}
    return schema


@pytest.mark.parametrize("batch", range(4 * ROUNDS))
def test_schemas(batch):
    compiler, finished = default_compiler(), 0
    for seed in range(50 * batch, 50 * batch + 50):
        rng = random.Random(seed)
        schema = random_schema(rng)
        reference, values = Draft202012Validator(schema), SCALARS + [random_value(rng) for _ in range(20)]
        guide = schema_guide(schema, disable_additional_properties=seed % 2 == 1)
        try:
            plan = compiler.prepare(guide)
        except GuideError as error:
            assert "no value satisfies" in error.reason and not any(map(reference.is_valid, values)), schema
            continue
        compiled = compiler.compile(plan)
        for value in values:
            word = judge(compiled, json.dumps(value, ensure_ascii=False)).word
            if not reference.is_valid(value):
                assert word == "blocked" or (word == "caught" and plan.checked_at_end), (schema, value)
            elif not guide.disable_additional_properties:
                assert word == "allowed", (schema, value)
        for attempt in range(2):
            if (tokens := walk(compiled, 2 * seed + attempt, steps=40)) is None:
                continue
            answer = json.loads(compiler.tokens.join(tokens))
            if reference.is_valid(answer):
                compiled.validate(tokens)
                finished += 1
            else:
                assert plan.checked_at_end, (schema, answer)
                with pytest.raises(GuideError, match="breaks the schema"):
                    compiled.validate(tokens)
    assert finished > 40


def random_regex(rng, depth=3):
    atoms = ["a", "b", "é", r"\.", "[ab]", "[^a]", r"\d", r"\w", r"\s", ".", "[^\u0400-\u04ff]", r"[^\W\d]", "(?i:k)"]
    if not depth:
        return rng.choice(atoms)
    left, right = random_regex(rng, depth - 1), random_regex(rng, depth - 1)
    count = rng.choice(["*", "+", "?", "{2}", "{1,3}", "+?"])
    forms = [left, left + right, left + right, f"(?:{left}|{right})", f"({left}){count}", f"({left}){count}{right}"]
    return rng.choice(forms + ([f"^{left}$", f"(?!{left}){right}", f"(^{left}|{right}$)+"] if depth == 3 else []))


@pytest.mark.parametrize("batch", range(2 * ROUNDS))
def test_regexes_mean_what_fullmatch_means(batch):
    finished = 0
    for seed in range(50 * batch, 50 * batch + 50):
        rng = random.Random(seed)
        source = random_regex(rng)
        texts = ["".join(rng.choices("aabbé.1 Kж٣", k=rng.randrange(5))) for _ in range(60)]
        try:
            compiled = build(Guide("regex", source))
        except GuideError as error:
            assert "no text matches" in error.reason and not any(re.fullmatch(source, text) for text in texts)
            continue
        for text in texts:
            expected = "allowed" if re.fullmatch(source, text) else "blocked"
            assert judge(compiled, text).word == expected, (source, text)
        if (tokens := walk(compiled, seed, steps=20)) is not None:
            assert re.fullmatch(source, default_compiler().tokens.join(tokens).decode()), source
            finished += 1
    assert finished > 25


@pytest.mark.parametrize("count", [1, 3, 40, 400])
def test_choices_are_literal_text(count):
    rng = random.Random(count)
    choices = ["".join(rng.choices('ab\\"|.*[\n\t\0\x7f é🦉/%', k=rng.randrange(1, 6))) for _ in range(count)]
    compiled = build(Guide("choice", json.dumps(choices)))
    assert {judge(compiled, choice).word for choice in choices} == {"allowed"}
    for seed in range(20):
        assert default_compiler().tokens.join(walk(compiled, seed)).decode() in choices


@pytest.mark.parametrize("name", FORMATS)
def test_no_format_is_wider_than_the_validator(name):
    compiled = build(schema_guide({"type": "string", "format": name}))
    answers = list(filter(None, (walk(compiled, seed, steps=150) for seed in range(5 * ROUNDS))))
    assert answers
    for tokens in answers:
        FORMAT_CHECKER.check(json.loads(default_compiler().tokens.join(tokens)), name)


@pytest.mark.parametrize(
    ("text", "is_iri"),
    [("https://例え.jp/größe?q=é", True), ("http://[::1]/é", True), ("größe", False), ("http://a/é b", False)],
)
def test_an_iri_is_checked(text, is_iri):
    assert FORMAT_CHECKER.conforms(text, "iri") == is_iri


def test_number_ranges():
    rng = random.Random(0)
    for _ in range(60 * ROUNDS):
        low, high = sorted(round(rng.uniform(-1, 1) * 10 ** rng.randrange(5), rng.randrange(4)) for _ in range(2))
        schema = {"type": rng.choice(["number", "integer"]), "maximum": high + 2}
        schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
        compiled, reference = build(schema_guide(schema)), Draft202012Validator(schema)
        near = [round(edge + rng.uniform(-1, 1), rng.choice([None, 1, 3])) for edge in (low, high + 2) * 15]
        for value in [low, high + 2, *near]:
            value = int(value) if value == int(value) else value
            expected = "allowed" if reference.is_valid(value) else "blocked"
            assert judge(compiled, json.dumps(value)).word == expected, (schema, value)


def test_accept_agrees_with_every_bit_of_the_mask():
    """The benchmark and `check_schema` rely on this. The vocabulary is small, with many tokens that span rules."""
    rng = random.Random(0)
    spanning = ["".join(rng.choices('aab.1Ġ"k,0}]-x:', k=rng.randrange(2, 5))) for _ in range(300)]
    pieces = list(dict.fromkeys(["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *spanning]))
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    compiler = Compiler(Vocabulary(tokenizer.to_str(), len(pieces), (0,)))
    guides = [Guide("grammar", 'root ::= "a"+ [0\u0660-\u0669] [^\u0420-\u0461] "k" # [é]')]
    for _ in range(50 * ROUNDS):
        guides += [
            Guide("regex", random_regex(rng)),
            schema_guide(random_schema(rng)),
        ]
    engines = set()
    for guide in guides:
        try:
            plan = compiler.prepare(guide)
        except GuideError:
            continue
        engines.add(plan.engine)
        matcher = compiler.compile(plan).matcher()
        for _ in range(8):
            allowed, accepted = unpack(mask_of(matcher, compiler)), []
            for token in range(1, len(pieces)):
                if matcher.accept(token):
                    matcher.rollback(1)
                    accepted.append(token)
            masked = [token for token in range(1, len(pieces)) if allowed[token]]
            assert set(accepted) <= set(masked) if plan.needs_parser else accepted == masked, guide.source
            if accepted:
                matcher.accept(rng.choice(accepted))
    assert engines == {"xgrammar", "llguidance"}


@pytest.mark.parametrize("seed", range(4))
def test_a_mask_after_a_rollback_is_that_of_a_new_matcher(seed):
    """llguidance would give the mask of `"a":` again after `"b":`."""
    fields = {"a": {"const": "x"}, "b": {"const": 1}, "c": {"type": "boolean"}, "d": {"enum": [[], "yes sir"]}}
    compiled = build(schema_guide({"type": "object", "properties": fields, "required": list(fields)}))
    draw, table, matcher, tokens = random.Random(seed), default_compiler().tokens, compiled.matcher(), []
    for _ in range(150):
        values = {"a": "x", "b": 1, "c": draw.random() < 0.5, "d": draw.choice([[], "yes sir"])}
        wanted = table.encode(json.dumps(dict(draw.sample(list(values.items()), 4))))[: draw.randrange(12)]
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(tokens, wanted, strict=False)))
        matcher.rollback(len(tokens) - shared)
        new, tokens = compiled.matcher(), wanted
        assert all(map(matcher.accept, wanted[shared:])) and all(map(new.accept, wanted))
        assert (mask_of(matcher) == mask_of(new)).all(), table.join(wanted)
