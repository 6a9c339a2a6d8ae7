"""The JSON lexer, and the translator with its map of positions."""

import json

from hypothesis import given
from hypothesis import strategies as st

from bulkhead_render.translation.lexer import JsonLexer, compact, json_values
from bulkhead_render.translation.translator import json_translator
from render.material import cut, dumps

TEXTS = st.text(st.sampled_from('a "\\/~{}[],:\né'), max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)
CONTAINERS = st.lists(VALUES, max_size=3) | st.dictionaries(TEXTS, VALUES, max_size=3)
LAYOUTS = st.sampled_from([{}, {"indent": 2}, {"separators": (",", ":")}, {"separators": (" ,\t", " : ")}])
CUTS = st.lists(st.integers(0, 500), max_size=12)


def leaves(value, pointer=""):
    if not value or not isinstance(value, list | dict):
        return [(pointer, value)]
    members = value.items() if isinstance(value, dict) else enumerate(value)
    steps = [(str(key).replace("~", "~0").replace("/", "~1"), member) for key, member in members]
    return [leaf for step, member in steps for leaf in leaves(member, f"{pointer}/{step}")]


@given(VALUES, LAYOUTS)
def test_each_value_has_its_pointer_and_its_place(value, layout):
    text = json.dumps(value, **layout)
    found = [(each.pointer, json.loads(text[each.start : each.end])) for each in json_values(text + " [1]")]
    assert found == leaves(value)


@given(CONTAINERS, LAYOUTS, CUTS)
def test_paths_do_not_depend_on_the_cuts(value, layout, cuts):
    def paths(pieces):
        lexer = JsonLexer()
        read = ((piece, lexer.pointer) for text in pieces for piece in lexer.pieces(text) if piece.kind == "value")
        return [pointer for piece, pointer in read for _ in piece.text]

    text = json.dumps(value, **layout)
    assert paths(cut(text, cuts)) == paths([text])
    assert compact(text) == json.dumps(value, separators=(",", ":"))


@given(CONTAINERS, LAYOUTS, CUTS)
def test_each_character_maps_to_the_one_that_the_model_wrote(value, layout, cuts):
    written, translator = "\n " + json.dumps(value, ensure_ascii=False, **layout), json_translator()
    text = "".join(map(translator.feed, cut(written, cuts)))
    assert text == dumps(value)
    sources = [translator.positions.source(offset) for offset in range(len(text))]
    assert [source.start for source in sources] == sorted(source.start for source in sources)
    for character, source in zip(text, sources, strict=True):
        assert written[source.start : source.stop] == character or (character == " " and not source)


def test_text_from_another_notation_maps_to_its_whole_source():
    translator = json_translator()
    assert translator.feed('{"a": ', range(10, 12)) + translator.feed("7}", range(12, 14)) == '{"a": 7}'
    assert [translator.positions.source(offset) for offset in (2, 6)] == [range(10, 12), range(12, 13)]


def test_whitespace_between_two_values_stays():
    assert json_translator().feed("[1\n  2 ,3]") == "[1 2, 3]"
