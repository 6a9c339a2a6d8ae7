"""Regular expressions as Python's `re` reads them, through its own parser."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined, unused-ignore]
from typing import Any

import numpy as np
import regex

from bulkhead.guides.ir.automata import nullable
from bulkhead.guides.ir.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    UNICODE,
    Boundary,
    Expr,
    Ranges,
    Text,
    alt,
    chars,
    every,
    invert,
    merge,
    negate,
    ranges_of,
    repeat,
    seq,
    without,
)
from bulkhead.guides.ir.memo import memoised
from bulkhead.guides.ir.predicates import WordBoundaries

MAX_COUNT = 1_000_000
_STARTS = {"AT_BEGINNING", "AT_BEGINNING_STRING"}
_ENDS = {"AT_END", "AT_END_STRING"}
_BOUNDARIES = {"AT_BOUNDARY", "AT_NON_BOUNDARY"}
_LOOKAROUNDS = {"ASSERT", "ASSERT_NOT"}
_ASSERTIONS = _STARTS | _ENDS | _LOOKAROUNDS
_REPEATS = {"MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT"}
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_CLASS_BESIDE_HYPHEN = r"\\[wdsWDS]-|-\\[wdsWDS]-?"
_ECMA_SYNTAX = re.compile(
    _CLASS_BESIDE_HYPHEN + r"|\\[pP]\{[\w=]+\}|\\u\{[0-9a-fA-F]{1,6}\}|\\.|\(\?<(?![=!])|\[\^\]|\[\^?|\]", re.DOTALL
)

Items = Sequence[tuple[Any, Any]]


@dataclass(frozen=True)
class Language:
    expr: Expr
    relaxed: tuple[str, ...]
    """The constructs that `expr` does not enforce, so that it may match too much."""


@cache
def _all_characters() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@lru_cache(1024)
def character_class(source: str, flags: int = 0) -> Ranges:
    """Ask the regex engine itself, so that categories and case folding mean what they mean there."""
    engine = regex if source[:2] in (r"\p", r"\P") else re
    runs = engine.finditer(f"(?:{source})+", _all_characters(), flags)
    return without(tuple((run.start(), run.end() - 1) for run in runs), ())


def class_source(ranges: Ranges) -> str:
    """The inside of a class, as Python, xgrammar and llguidance all read it."""

    def escaped(code: int) -> str:
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return "".join(escaped(low) + (f"-{escaped(high)}" if high > low else "") for low, high in ranges)


@memoised(1024)
def python_pattern(pattern: str) -> str:
    """A schema's pattern, with what only ECMA-262 can spell put in Python's words."""
    in_class = False

    def respell(match: re.Match[str]) -> str:
        nonlocal in_class
        text = match[0]
        if text[:3] in (r"\p{", r"\P{"):
            try:
                source = class_source(character_class(text))
            except regex.error:
                raise re.error(f"unknown property {text}") from None
            return source if in_class else f"[{source}]"
        if in_class and re.fullmatch(_CLASS_BESIDE_HYPHEN, text):  # no range to ECMA-262, and an error to Python
            return text.replace("-", r"\-")
        if text.startswith(r"\u{"):
            return f"\\U{int(text[3:-1], 16):08x}"
        if not in_class and text in ("(?<", "[^]"):
            return "(?P<" if text == "(?<" else r"[\s\S]"
        if text[0] in "[]":
            in_class = text[-1] != "]"
        return text

    return _ECMA_SYNTAX.sub(respell, pattern)


@memoised(1024)
def translate(source: str, *, in_schema: bool = False, banned: str = "") -> Language:
    r"""The texts that `re.fullmatch` accepts, or for a schema `re.search`, less `banned` characters. Raises `re.error`.

    In a schema \d and \w are ASCII to ECMA-262 and Unicode to Python's validator: only what both accept is kept.
    """
    with warnings.catch_warnings(action="ignore"):
        try:
            re.compile(source)
        except (OverflowError, ValueError) as error:
            raise re.error(str(error)) from None
        parsed = _parser.parse(source)
    translator, items, flags = _Translator(in_schema, banned), list(parsed), parsed.state.flags
    expr = translator.then(items, ANY_TEXT if in_schema else EMPTY, flags, at_start=True)
    if in_schema:
        later = translator.then(items, ANY_TEXT, flags, at_start=False)
        expr = seq(ANY_TEXT, expr) if later == expr else alt(expr, seq(ANY_CHAR, ANY_TEXT, later))
    if _holds(items, _BOUNDARIES):
        dialects = {flags & re.ASCII, re.ASCII} if in_schema else {flags & re.ASCII}
        expr = every(*(WordBoundaries(expr, character_class(r"\w", each)) for each in sorted(dialects)))
    return Language(expr, tuple(translator.relaxed))


def _holds(items: Items, names: set[str]) -> bool:
    """Whether any operator or anchor in `items`, at any depth, has one of these names."""
    for operator, value in items:
        if (value.name if operator.name == "AT" else operator.name) in names:
            return True
        if any(_holds(inner, names) for inner in _children(operator.name, value)):
            return True
    return False


def _children(name: str, value: Any) -> Sequence[Items]:
    if name in _REPEATS or name in ("SUBPATTERN", "ASSERT", "ASSERT_NOT"):
        return [value[-1]]
    if name == "BRANCH":
        return value[1]
    return [value] if name == "ATOMIC_GROUP" else []


class _Translator:
    def __init__(self, in_schema: bool, banned: str) -> None:
        self._banned = banned
        self._in_schema = in_schema
        self.relaxed: dict[str, None] = {}

    def then(self, items: Items, tail: Expr, flags: int, at_start: bool = False) -> Expr:
        """`items` followed by `tail`. Anchors and lookaheads speak of all that follows, so it is passed along."""
        items = list(items)
        if at_start and items and _holds(items[1:], _STARTS):
            # A later `^` holds only if the first item matches nothing.
            rest = self.then(items[1:], tail, flags, at_start=True)
            if items[0][0].name in {"AT", *_LOOKAROUNDS}:
                return self._item(*items[0], rest, flags, at_start=True)
            rest = rest if nullable(self._item(*items[0], EMPTY, flags, at_start=True)) else NOTHING
            return alt(rest, self._item(*items[0], self.then(items[1:], tail, flags), flags, at_start=True))
        plain: list[Expr] = []
        for index in reversed(range(len(items))):
            if _holds(items[index : index + 1], _ASSERTIONS):
                tail = self._item(*items[index], seq(*reversed(plain), tail), flags, at_start and not index)
                plain = []
            else:
                plain.append(self._item(*items[index], EMPTY, flags))
        return seq(*reversed(plain), tail)

    def _item(self, operator: Any, value: Any, tail: Expr, flags: int, at_start: bool = False) -> Expr:
        name = operator.name
        if name in ("ATOMIC_GROUP", "POSSESSIVE_REPEAT"):
            self.relaxed["atomic matching"] = None
        if name == "SUBPATTERN":
            return self.then(value[3], tail, flags & ~value[2] | value[1], at_start)
        if name in ("BRANCH", "ATOMIC_GROUP"):
            return alt(*(self.then(branch, tail, flags, at_start) for branch in _children(name, value)))
        if name in _REPEATS:
            return self._repeat(value, tail, flags, at_start)
        if name == "AT" and value.name in _STARTS | _ENDS:
            if flags & re.MULTILINE and not value.name.endswith("STRING"):
                return self._relax("a multiline anchor", tail)
            if value.name in _STARTS:
                return tail if at_start else NOTHING
            ends = [Boundary(present) for present in (True, False) if nullable(tail, present)]
            return EMPTY if len(ends) == 2 else alt(*ends)
        if name == "AT":
            return seq(Boundary(value.name == "AT_BOUNDARY"), tail)
        if name in _LOOKAROUNDS:
            if value[0] < 0:
                return self._relax("a lookbehind", tail)
            inner = _Translator(self._in_schema, self._banned)
            ahead = inner.then(value[1], ANY_TEXT, flags, at_start)
            self.relaxed |= inner.relaxed
            return tail if inner.relaxed else every(tail, ahead if name == "ASSERT" else negate(ahead))
        if name in ("GROUPREF", "GROUPREF_EXISTS"):
            return self._relax("a backreference", seq(ANY_TEXT, tail))
        if name == "FAILURE":
            return NOTHING
        ranges = self._ranges(name, value, flags)
        ranges = without(ranges, ranges_of(self._banned)) if self._banned else ranges
        single = len(ranges) == 1 and ranges[0][0] == ranges[0][1]
        return seq(Text(chr(ranges[0][0])) if single else chars(ranges), tail)

    def _repeat(self, value: Any, tail: Expr, flags: int, at_start: bool = False) -> Expr:
        low, high, body = value[0], None if value[1] == _parser.MAXREPEAT else value[1], value[2]
        if max(low, high or 0) > MAX_COUNT:
            raise re.error(f"a repetition count is over the limit of {MAX_COUNT}")
        if high == 0:
            return tail
        if high != 1 and _holds(body, _LOOKAROUNDS):
            unchecked = self.then(_dropping(body, _ASSERTIONS, None), EMPTY, flags)
            return self._relax("a lookaround inside a repetition", seq(repeat(unchecked, low, high), tail))
        if not _holds(body, _ASSERTIONS):
            return seq(repeat(self.then(body, EMPTY, flags), low, high), tail)
        # Only the first round can use `^`, and only the last one `$`.
        options = [tail if not low else NOTHING, self.then(body, tail, flags, at_start) if low <= 1 else NOTHING]
        if high != 1:
            rounds = repeat(self._inner_round(body, flags), max(low - 2, 0), None if high is None else high - 2)
            options.append(seq(self._inner_round(body, flags, at_start), rounds, self.then(body, tail, flags)))
        return alt(*options)

    def _inner_round(self, body: Items, flags: int, at_start: bool = False) -> Expr:
        return self.then(_dropping(body, _ENDS, _parser.FAILURE), EMPTY, flags, at_start)

    def _relax(self, construct: str, expr: Expr) -> Expr:
        self.relaxed[construct] = None
        return expr

    def _ranges(self, name: str, value: Any, flags: int) -> Ranges:
        if name == "ANY":
            breaks = "\n\r\u2028\u2029" if self._in_schema else "\n"
            return UNICODE if flags & re.DOTALL else invert(ranges_of(breaks))
        members = value if name == "IN" else [(_parser.LITERAL, value)]
        negated = name == "NOT_LITERAL" or members[0][0].name == "NEGATE"
        listed = merge(
            (member, member) if kind.name == "LITERAL" else member
            for kind, member in members
            if kind.name in ("LITERAL", "RANGE")
        )
        if listed and flags & re.IGNORECASE:
            listed = character_class(f"[{class_source(listed)}]", flags & (re.IGNORECASE | re.ASCII))
        categories = [member.name for kind, member in members if kind.name == "CATEGORY"]
        refused: Ranges = ()
        for ecma in (False, True) if self._in_schema and categories else (False,):
            inside = listed + tuple(span for category in categories for span in _category(category, flags, ecma))
            refused += inside if negated else invert(inside)
        return invert(refused)


def _category(name: str, flags: int, ecma: bool) -> Ranges:
    source = _CATEGORIES[name.rpartition("_")[2]]
    if ecma and source == r"\s":
        ranges = without(character_class(source), ranges_of("\x1c\x1d\x1e\x1f\x85")) + ranges_of("\ufeff")
    else:
        ranges = character_class(source, re.ASCII if ecma else flags & re.ASCII)
    return invert(ranges) if "_NOT_" in name else ranges


def _dropping(items: Items, names: set[str], replacement: Any) -> Items:
    """`items` with the named operators and anchors replaced, or left out if `replacement` is None."""
    kept = []
    for operator, value in items:
        if (value.name if operator.name == "AT" else operator.name) in names:
            kept += [] if replacement is None else [(replacement, ())]
            continue
        inner = [_dropping(child, names, replacement) for child in _children(operator.name, value)]
        if operator.name == "BRANCH":
            value = (None, inner)
        elif inner:
            value = inner[0] if operator.name == "ATOMIC_GROUP" else (*value[:-1], inner[0])
        kept.append((operator, value))
    return kept
