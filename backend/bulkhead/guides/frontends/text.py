"""The grammars for a regex and for a list of choices."""

import re
from dataclasses import replace

from bulkhead.guides.ir.automata import Predicate, derive
from bulkhead.guides.ir.expressions import NOTHING, And, Grammar, Lexeme, Text, repeat, seq, walk, words
from bulkhead.guides.ir.regex import translate
from bulkhead.guides.ir.shortest import is_empty
from bulkhead_render.errors import GuideError
from bulkhead_render.inputs import load_json, shown


def regex_grammar(source: str, banned: str = "") -> tuple[Grammar, list[str]]:
    """The grammar, and the constructs that it does not enforce."""
    try:
        language = translate(source, banned=banned)
    except re.error as error:
        raise GuideError(f"invalid regex {shown(source)}: {error}") from None
    if "a backreference" in language.relaxed:
        raise GuideError(f"the regex {shown(source)} has a backreference, which no mask can follow")
    expr = language.expr
    if expr is NOTHING or (any(isinstance(part, And | Predicate) for part in walk(expr)) and is_empty(expr)):
        raise GuideError(f"no text matches the regex {shown(source)}")
    grammar = Grammar(Lexeme(expr), origins={Lexeme(expr): "a lookahead or word boundary in the regex"})
    return grammar, [f"{construct} in the regex" for construct in language.relaxed]


def after_leading_space(grammar: Grammar) -> Grammar:
    """The first space is always dropped, so it must be there if the answer itself may begin with one."""
    assert isinstance(grammar.root, Lexeme)
    needed = derive(grammar.root.item, " ") is not NOTHING
    return replace(grammar, root=seq(repeat(Text(" "), 1 if needed else 0, 1), grammar.root))


def read_choices(source: str) -> list[str]:
    choices = load_json(source, "the choice list", GuideError)
    if not isinstance(choices, list) or not choices or not all(isinstance(choice, str) for choice in choices):
        raise GuideError(f"the choice list must hold one or more strings, not {shown(choices)}")
    return choices


def choice_grammar(source: str) -> Grammar:
    return Grammar(Lexeme(words(read_choices(source))))
