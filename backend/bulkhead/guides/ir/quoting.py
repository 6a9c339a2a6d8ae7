"""How the characters of a JSON string are spelt between its quotes."""

import json
from dataclasses import dataclass

from bulkhead.guides.ir.automata import Predicate, contains, derive, first_classes, nullable
from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    NOTHING,
    UNICODE,
    Alt,
    And,
    Chars,
    Expr,
    Not,
    Quoted,
    Ranges,
    Repeat,
    Seq,
    Text,
    Words,
    alt,
    chars,
    every,
    invert,
    map_parts,
    merge,
    negate,
    ranges_of,
    repeat,
    seq,
    without,
    words,
)
from bulkhead.guides.ir.memo import memoised
from bulkhead.guides.ir.regex import translate

QUOTE, BACKSLASH = Text('"'), Text("\\")
_ESCAPED: Ranges = ((0, 0x1F), *ranges_of('"\\'))
_ENCODER = json.JSONEncoder(ensure_ascii=False)

RAW = Chars(without(UNICODE, _ESCAPED))
ESCAPE = translate(
    r'["\\/bfnrt]|u(?:[0-9a-cefA-CEF]H|[dD][0-7]|[dD][89abAB]HH\\u[dD][c-fC-F])HH'.replace("H", "[0-9a-fA-F]")
).expr
"""What may follow a backslash: one character, never half of a surrogate pair."""


def dumps(value: object) -> str:
    return _ENCODER.encode(value)


def content(string: Quoted) -> Expr:
    return every(string.item, repeat(Chars(UNICODE), string.low, string.high))


def quoted(string: Quoted) -> Expr:
    if string.item == ANY_TEXT:
        return seq(QUOTE, repeat(alt(RAW, seq(BACKSLASH, ESCAPE)), string.low, string.high), QUOTE)
    return seq(QUOTE, spelt(content(string)), QUOTE)


@memoised(4096)
def spelt(expr: Expr, quote: str = '"') -> Expr:
    """Each character has the one spelling of `json.dumps`, so that no other can slip past a complement."""
    match expr:
        case Text(text):
            return Text(escaped(text, quote))
        case Words(texts):
            return words(escaped(text, quote) for text in texts)
        case Chars(ranges):
            special = merge([(0, 0x1F), *ranges_of(quote + "\\")])
            codes = (code for low, high in without(ranges, invert(special)) for code in range(low, high + 1))
            escapes = words(escaped(chr(code), quote)[1:] for code in codes)
            return alt(chars(without(ranges, special)), seq(BACKSLASH, escapes))
        case Not(item):
            return every(spelt(ANY_TEXT, quote), negate(spelt(item, quote)))
        case Seq() | Alt() | And() | Repeat():
            return map_parts(expr, lambda part: spelt(part, quote))
    raise TypeError(f"{type(expr).__name__} is not a regular expression")


def escaped(text: str, quote: str) -> str:
    """Escape it for JSON's double quotes, or for Python's single ones."""
    if quote == '"':
        return dumps(text)[1:-1]
    return '"'.join(dumps(piece)[1:-1] for piece in text.split('"')).replace("'", "\\'")


_ESCAPES = {dumps(character)[1:-1]: character for character in ['"', "\\", *map(chr, range(0x20))]}


@dataclass(eq=False)
class Spelt(Predicate):
    """The texts of any `item`, with JSON's escapes. `escape` is the part of one that has been read."""

    item: Expr
    escape: str = ""

    def nullable(self) -> bool:
        return not self.escape and nullable(self.item)

    def derive(self, character: str) -> Expr:
        if not self.escape and character != "\\":
            rest = derive(self.item, character) if contains(RAW.ranges, character) else NOTHING
        elif (escape := self.escape + character) in _ESCAPES:
            rest = derive(self.item, _ESCAPES[escape])
        else:
            return longer if (longer := Spelt(self.item, escape)).escapes() else NOTHING
        return NOTHING if rest is NOTHING else Spelt(rest)

    def first_classes(self) -> frozenset[Ranges]:
        if self.escape:
            return frozenset(ranges_of(rest[0]) for rest in self.escapes())
        return first_classes(self.item) | {RAW.ranges, ranges_of("\\")}

    def escapes(self) -> dict[str, Expr]:
        """Each way to finish `escape`, and what may follow it."""
        begun = {escape: character for escape, character in _ESCAPES.items() if escape.startswith(self.escape)}
        rests = {escape[len(self.escape) :]: derive(self.item, character) for escape, character in begun.items()}
        return {text: rest for text, rest in rests.items() if rest is not NOTHING}
