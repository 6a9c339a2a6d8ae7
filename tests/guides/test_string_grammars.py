"""`x-grammar`, against Lark's own parser."""

import lark
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bulkhead.errors import GuideError
from bulkhead.guides.frontends.string_grammar import string_language
from bulkhead.guides.ir.automata import Predicate, matches

GRAMMARS = {
    'start: "(" start ")" start |': "()",
    'start: sum\n?sum: sum "+" term -> add | term\nterm: INT | "(" sum ")"\n%import common.INT\n%ignore " "': "1+() ",
    'start: WORD ("," WORD)~1..2 ["!"]\nWORD: "a"i+ | "b".."c"': "aAb,!",
    "start: ESCAPED_STRING+\n%import common.ESCAPED_STRING": '"\\a',
    "start: C_COMMENT\n%import common.C_COMMENT": ["/*", "*/", "*", "a"],
}
PARSERS = {
    source: lark.Lark(source, lexer="dynamic" if "ESCAPED" in source or "COMMENT" in source else "dynamic_complete")
    for source in GRAMMARS
}


def lark_accepts(source, text):
    try:
        PARSERS[source].parse(text)
    except lark.LarkError:
        return False
    return True


@pytest.mark.parametrize("source", GRAMMARS)
@settings(max_examples=300)
@given(data=st.data())
def test_the_language_is_larks(source, data):
    text = "".join(data.draw(st.lists(st.sampled_from(GRAMMARS[source]), max_size=7)))
    language = string_language("lark", source)
    assert matches(language, text) == lark_accepts(source, text)
    if isinstance(language, Predicate) and matches(language, text):
        assert matches(language.superset(), text)


def test_rules_that_would_explode_when_written_out_stay_rules():
    rules = "\n".join(f"r{depth}: r{depth + 1} r{depth + 1}?" for depth in range(40))
    language = string_language("lark", f'\ufeff{rules}\r\nr40: "a"')
    assert matches(language, "aaa") and not matches(language, "ab")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("start: other", "'other' used but not defined"),
        ('start: "a" (', "invalid Lark grammar"),
        ("start: /(/", "invalid"),
        ('start: "a" start', "no text matches"),
        ("start: A\n%declare A", "A has no definition"),
        ("start: NAME\n%import python.NAME", "only from common"),
        ("start: NAME\n%import .common.NAME", "only from common"),
        ('start: two{"a"}\ntwo{x}: x x', "templates"),
        ("", "no rule"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(source, cause):
    with pytest.raises(GuideError, match=cause):
        string_language("lark", source)
