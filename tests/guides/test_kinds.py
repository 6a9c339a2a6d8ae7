"""Regexes, grammars, structural tags and reasoning, on byte-level and SentencePiece vocabularies."""

import itertools
import json
import pickle
import re
from functools import cache

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from bulkhead import GuideError
from bulkhead.guides.compiler import Compiler
from bulkhead.guides.matcher import has
from bulkhead.guides.tokens import unpack
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead_render import parse_guide
from bulkhead_render.guide import Guide, Reasoning
from guides.driving import build, default_compiler, follows, judge, mask_of, schema_guide, verdict, walk

LEVEL = {"$defs": {"n": {"type": "integer", "maximum": 9}}, "properties": {"n": {"$ref": "#/$defs/n"}}}
TAGS = {"$defs": {"n": {"items": {"format": "regex"}}}, "type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}}
THINK = Reasoning("<think>", "</think>", opened=True)


@cache
def small():
    """SentencePiece with byte fallback, two EOS tokens, and logits wider than the tokenizer."""
    specials = ["<unk>", "</s>", "<end>", "[CALL]", "[ARGS]", "[THINK]", "[/THINK]"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁yes", "yes", "▁", ">yes", ">no", ">▁", "no"]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(specials)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return Compiler(Vocabulary(tokenizer.to_str(), 330, (1, 2)))


def spell(*parts):
    """Each part as its one token if it is one, or else as bytes."""
    tokens = small().tokens
    whole = tokens.special_ids | {piece.decode("latin-1"): id for piece, id in tokens.by_piece.items() if piece[1:]}
    return [id for part in parts for id in ([whole[part]] if part in whole else [7 + byte for byte in part.encode()])]


def allows(guide, *parts):
    return follows(build(guide, small()), spell(*parts), small())


def tag(begin, schema, end):
    return {"type": "tag", "begin": begin, "content": {"type": "json_schema", "json_schema": schema}, "end": end}


def tag_guide(format, **options):
    return Guide("structural_tag", json.dumps({"type": "structural_tag", "format": format}), **options)


@pytest.mark.parametrize(("source", "engine"), [(" [ -~]+", "xgrammar"), ("( .+)+", "llguidance")])
def test_only_ordinary_tokens_and_eos_at_the_end(source, engine):
    plan = small().prepare(Guide("regex", source))
    matcher = small().compile(pickle.loads(pickle.dumps(plan))).matcher()
    assert plan.engine == engine
    for token, ends in ((spell(" ")[0], []), (spell("yes")[0], [1, 2])):
        assert matcher.accept(token)
        allowed = np.flatnonzero(unpack(mask_of(matcher, small())))
        assert [id for id in allowed if not 7 <= id < 270] == ends
    assert not any(matcher.accept(token) for token in (0, 3, 270, 329, 330, -1))
    assert allows(Guide("regex", source), " yes") and not allows(Guide("regex", source), "yes")


def test_left_recursive_grammar():
    compiled = build(Guide("grammar", 'root ::= steps "."\nsteps ::= steps "," [1-3] | [1-3]'))
    assert [verdict(compiled, text) for text in ("1,2.", "1,.")] == ["allowed", "blocked"]
    with pytest.raises(GuideError, match="does not match the grammar"):
        compiled.validate(default_compiler().tokens.tokenizer.encode("1,2").ids)


@pytest.mark.parametrize(
    "source",
    [r"a\b.b", r"(?:\b[ab]+\b ?)+", r"(?!.*\bab\b).*", r"a+\B.", r".*\b$", r"(?a)\w*\b.?", r"a$\b", r"(a|\b)+ b"],
)
def test_word_boundaries_are_masked(source):
    compiled = build(Guide("regex", source))
    for text in ("".join(letters) for length in range(1, 5) for letters in itertools.product("ab é", repeat=length)):
        assert judge(compiled, text).word == ("allowed" if re.fullmatch(source, text) else "blocked"), text


@pytest.mark.parametrize(
    "grammar",
    [
        '?start: "go " side\n\n?side: /le[f]t/ | "back"\n',
        'start: "go" SIDE\r\nSIDE: "left"\r\n    | "back"  // one move\r\n%import common.WS\r\n%ignore WS\r\n',
        '# Without a start rule.\nmove: "go " side -> moved\nside: "left"i | "back"',
        'start: "go " ("left" | "back") ["," NUMBER]\n%import common.NUMBER',
        'root ::= "go " side-name  # one move\r\nside-name ::= "left"\r\n    | "back"\r\n',
        'root ::=\n  "go" [ ] (\n    "left" |\n    "ba" . "k"\n  )\n',
        "root ::= 'go ' ('left' | \"back\")",
    ],
)
def test_grammars_as_people_write_them(grammar):
    compiled = build(Guide("grammar", grammar))
    assert [verdict(compiled, text) for text in ("go left", "go back", "go up")] == ["allowed", "allowed", "blocked"]


@pytest.mark.parametrize(
    ("guide", "mentions"),
    [
        (Guide("regex", "(room-[0-9]{2}"), ["regex", "missing )"]),
        (Guide("regex", r"(a)\1"), ["regex", "backreference"]),
        (Guide("regex", "a$b"), ["regex", "no text"]),
        (Guide("regex", "(" * 5000 + ")" * 5000), ["regex", "nested"]),
        (Guide("choice", "[]"), ["choice"]),
        (Guide("grammar", " "), ["grammar", "empty"]),
        (Guide("grammar", 'root ::= "one " beverage'), ["grammar", "beverage"]),
        (Guide("grammar", 'start ::= "a"'), ["grammar", "root"]),
        (Guide("grammar", 'start: "one " beverage'), ["grammar", "beverage"]),
        (Guide("json_schema", "{"), ["schema", "JSON"]),
        (Guide("structural_tag", "{}"), ["structural tag", "format"]),
        (tag_guide({"type": "table"}), ["structural tag", "table"]),
        (tag_guide({"type": "token", "token": 10**9}), ["structural tag", "vocabulary"]),
        (tag_guide(tag("<note>", None, "</note>")), ["structural tag", "<note>", "schema", "null"]),
        (tag_guide(tag("<f=lamp>", {"type": "text"}, "</f>")), ["structural tag", "lamp", '"type"']),
        (Guide("choice", '[" a"]', reasoning=THINK), ["choice", "whitespace"]),
    ],
)
def test_refusals_name_the_cause(guide, mentions, capfd):
    with pytest.raises(GuideError) as caught:
        build(guide, small())
    assert all(text in caught.value.reason for text in mentions), caught.value.reason
    assert not re.search(r"\.cc|\.h:|\d\d:\d\d:\d\d", caught.value.reason)
    assert not capfd.readouterr().err


def test_each_tag_has_its_own_schema_and_validation():
    structures = [{"begin": f"<f={name}>", "schema": s, "end": "</f>"} for name, s in (("a", LEVEL), ("b", TAGS))]
    compiled = build(parse_guide({"structural_tag": {"structures": structures, "triggers": ["<f="]}}))
    assert verdict(compiled, 'Sure. <f=a>{"n": 9}</f> and <f=b>{"n": ["</f>"]}</f>') == "allowed"
    assert verdict(compiled, '<f=a>{"n": 10}</f>') == verdict(compiled, '<f=a>{"m": 1}</f>') == "blocked"
    word, reason = judge(compiled, '<f=b>{"n": ["("]}</f> <f=b>{"n": [1]}</f>')
    assert word == "caught" and "<f=b>" in reason and "format" in reason


def test_one_of_several_schemas_in_a_place_is_enough():
    parts = [
        {"type": "json_schema", "json_schema": schema} for schema in ({"items": {"format": "regex"}}, {"maxItems": 1})
    ]
    compiled = build(tag_guide({"type": "or", "elements": parts}))
    assert [verdict(compiled, text) for text in ('["("]', '["(", ""]')] == ["allowed", "caught"]


def test_markers_are_tokens_and_only_where_spelt():
    call = tag("[CALL]f[ARGS]", {"type": "string"}, "")
    guide = tag_guide({"type": "triggered_tags", "triggers": ["[CALL]f"], "tags": [call]}, markers=("[CALL]", "[ARGS]"))
    assert allows(guide, "hi", "[CALL]", "f", "[ARGS]", '"[ARGS]"')
    assert not allows(guide, "[CALL]", 'f[ARGS]""')
    assert not allows(guide, "[CALL]", 'f\x1e4\x1f""')
    assert not allows(guide, "[CALL]", "f", "[ARGS]", '"', "[ARGS]", '"')
    assert not any(allows(guide, "hi", marker, "x") for marker in ("[CALL]", "[ARGS]", "[THINK]"))


def test_free_text_ends_at_its_marker():
    message = {"type": "tag", "begin": "[CALL]", "content": {"type": "any_text"}, "end": "[ARGS]"}
    elements = [message, {"type": "regex", "pattern": ".+"}, {"type": "const_string", "value": "<end>"}]
    guide = tag_guide({"type": "sequence", "elements": elements}, markers=("[CALL]", "[ARGS]", "<end>"))
    assert allows(guide, "[CALL]", "free", "[ARGS]", "x")
    assert not allows(guide, "[CALL]", "[CALL]", "[ARGS]", "x")
    assert not allows(guide, "[CALL]", "[ARGS]", "x", "[CALL]")


def test_reasoning_ends_inside_a_token():
    guide = Guide("choice", '["yes", " yes"]', reasoning=THINK)
    assert allows(guide, "a </thin <</think", ">yes") and allows(guide, "</think", "> ", "\n", " yes")
    assert not allows(guide, "</think", ">no") and not allows(guide, "yes")
    assert not allows(guide, "</think>", "\n" * 9, "yes") and not allows(guide, "[CALL]", "</think>", "yes")
    compiled = build(guide, small())
    compiled.validate(spell("no", "</think>", " yes"))
    with pytest.raises(GuideError, match="reasoning"):
        compiled.validate(spell("yes"))


def test_reasoning_is_optional_unless_opened():
    guide = Guide("regex", "<t.*", reasoning=Reasoning("<think>", "</think>", opened=False))
    assert allows(guide, "<thing") and allows(guide, "<think>x</think> <t") and allows(guide, "<t")
    assert not allows(guide, "<think>") and not allows(guide, "<think></think>x") and not allows(guide, " <t")


def test_reasoning_between_special_tokens():
    markers = ("[THINK]", "[/THINK]")
    guide = schema_guide({"type": "string"}, reasoning=Reasoning(*markers, opened=False), markers=markers)
    assert allows(guide, "[THINK]", "a", "[/THINK]", '""') and allows(guide, '""')
    assert not allows(guide, "[THINK]", "[THINK]", "[/THINK]", '""') and not allows(guide, '"', "[/THINK]", '"')


@pytest.mark.parametrize("schema", [{"maxLength": 5}, {"maxLength": 500}])
@pytest.mark.parametrize("opened", [True, False])
def test_rollback_restores_every_mask_and_accept_agrees(schema, opened):
    guide = schema_guide({"type": "string", **schema}, reasoning=Reasoning("<think>", "</think>", opened))
    matcher, tokens = build(guide, small()).matcher(), spell("<think>é</think", "> ", '"é', "yes", '"')
    masks = []
    for token in tokens:
        masks.append(mask_of(matcher, small()))
        for other in range(3, 330):
            assert matcher.accept(other) == has(masks[-1], other)
            matcher.rollback(int(has(masks[-1], other)))
        assert matcher.accept(token)
    for count in range(1, len(tokens) + 1):
        matcher.rollback(count)
        assert (mask_of(matcher, small()) == masks[-count]).all()
        assert all(map(matcher.accept, tokens[-count:]))


@pytest.mark.parametrize("choices", [["aé", "aè"], ["aé", *(f"aè{number}" for number in range(300))]])
def test_forced_text_is_whole_characters(choices):
    matcher = build(Guide("choice", json.dumps(choices)), small()).matcher()
    assert matcher.forced_text() == "a"
    assert all(map(matcher.accept, spell("aé")[:2]))
    assert matcher.forced_text() == ""


def test_walks_on_sentencepiece():
    compiled = build(schema_guide({"type": "string", "minLength": 2, "maxLength": 5}), small())
    for seed in range(30):
        assert 2 <= len(json.loads(small().tokens.join(walk(compiled, seed, compiler=small())))) <= 5


@pytest.mark.parametrize(
    ("grammar", "rule"),
    [
        ('root ::= "y" | b\nb ::= "x" b', "b"),
        ('root ::= "[" items "]"\nitems ::= ([0-9] | "|") "," items{1,2} # or "?"', "items"),
        ('root ::= (a)+\na ::= "(" root ")"', "a"),
    ],
)
def test_a_rule_with_no_base_case_is_refused(grammar, rule):
    with pytest.raises(GuideError, match=f"'{rule}' has no base case"):
        build(Guide("grammar", grammar))


@pytest.mark.parametrize("body", ['"x" b?', '"x" (b)*', '"x" b{0,2}', '"x" (b | "")', '"x" b\n | "x"', 'b "x" | "x"'])
def test_recursion_with_a_base_case_is_served(body):
    assert verdict(build(Guide("grammar", f'root ::= b\nb ::= {body}\nunused ::= "x" unused')), "xx") == "allowed"
