"""A grammar in xgrammar's EBNF.

xgrammar caches a mask for each place in a rule, and checks at run time every token that may run past the rule's end.
A repeated group of letters leaves most of the vocabulary to that check: 30 ms a mask. The same language as
right-recursive rules, one for each state of its automaton, takes 20 µs. So that is how strings are written.
"""

import json
import os
from itertools import groupby

from bulkhead.guides.backends.wide_classes import guard_wide_classes
from bulkhead.guides.ir.automata import automaton
from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Alt,
    And,
    Chars,
    Expr,
    Grammar,
    Lexeme,
    Not,
    Quoted,
    Ranges,
    Repeat,
    Rule,
    Seq,
    Shuffle,
    Text,
    Words,
    alt,
    map_parts,
    seq,
    walk,
)
from bulkhead.guides.ir.memo import memoised
from bulkhead.guides.ir.quoting import ESCAPE, QUOTE, RAW, content, quoted, spelt
from bulkhead.guides.ir.regex import class_source

SHORT_STRING = 64
"""The masks for strings of up to this `maxLength` are built at start-up. A longer one costs a mask a character."""
MAX_STATES = 1024
_FEW_RULES = 150
"""Each new mask takes time in proportion to the whole grammar."""
_FEW_WORDS = 256
_FEW_RANGES = 100


def suits_xgrammar(grammar: Grammar) -> bool:
    """Whether xgrammar enforces all of `grammar` with quick masks."""
    parts = [part for expr in (grammar.root, *grammar.rules.values()) for part in walk(expr)]
    if len(grammar.rules) > _FEW_RULES or any(isinstance(part, Shuffle) for part in parts):
        return False
    return all(_is_quick(part) for part in parts if isinstance(part, Lexeme | Quoted))


@memoised(1024)
def _is_quick(lexeme: Lexeme | Quoted) -> bool:
    if isinstance(lexeme, Quoted) and lexeme.item == ANY_TEXT:
        return max(lexeme.low, lexeme.high or 0) <= SHORT_STRING
    expr = quoted(lexeme) if isinstance(lexeme, Quoted) else lexeme.item
    for item in expr.items if isinstance(expr, Seq) else (expr,):
        # Letters are quick only as a bare ASCII class, with or without a star, since anything else becomes a rule.
        bare = item.item if isinstance(item, Repeat) and item.low <= 1 and item.high is None else item
        if isinstance(bare, Chars) and bare.ranges[-1][1] < 0x80:
            continue
        if any(map(_is_slow, walk(item))):
            return False
    return True


def _is_slow(part: Expr) -> bool:
    match part:
        case Words(items) | Alt(items):
            return len(items) > _FEW_WORDS
        case Chars(ranges):
            return len(ranges) > _FEW_RANGES or _has_letters(ranges)
        case Repeat(_, low, high):
            return max(low, high or 0) > SHORT_STRING
    return isinstance(part, And | Not)


def _has_letters(ranges: Ranges) -> bool:
    """Whether most tokens can begin with one of these characters."""
    return sum(max(0, min(high, ord("z")) - max(low, ord("a")) + 1) for low, high in ranges) > 8


def _widened(expr: Expr) -> Expr:
    """A superset without intersections and complements."""
    match expr:
        case And(items):
            return _widened(next((item for item in items if not isinstance(item, Not)), ANY_TEXT))
        case Not():
            return ANY_TEXT
    return map_parts(expr, _widened)


def _trie(texts: list[str]) -> Expr:
    """Sorted texts with their common beginnings written once, since xgrammar follows each alternative apart."""
    options: list[Expr] = []
    for _, members in groupby(texts, lambda text: text[:1]):
        group = list(members)
        shared = os.path.commonprefix(group)  # noqa: RUF071 (characters are what is meant)
        options.append(seq(Text(shared), _trie([text[len(shared) :] for text in group]) if group[1:] else EMPTY))
    return alt(*options)


class EbnfWriter:
    def __init__(self, grammar: Grammar, capture: str | None = None) -> None:
        self._origins = grammar.origins
        self._lines: list[str] = []
        self._names: dict[Expr, str] = {}
        self._strings: set[str] = set()
        self.relaxed: list[str] = []
        """The origins of the lexemes that had to be widened."""
        root = f'root[capture="{capture}"]' if capture else "root"
        for name, expr in {root: grammar.root, **grammar.rules}.items():
            self._define(name, expr)
        self.text = guard_wide_classes("\n".join(self._lines))

    def _define(self, name: str, expr: Expr) -> None:
        options = expr.items if isinstance(expr, Alt) else (expr,)
        self._lines.append(f"{name} ::= {' | '.join(map(self._write, options))}")

    def _write(self, expr: Expr) -> str:
        match expr:
            case Text(text):
                return json.dumps(text, ensure_ascii=False)
            case Words(texts):
                return self._write(_trie(sorted(texts)) if len(texts) > 8 else Alt(tuple(map(Text, texts))))
            case Chars(ranges):
                return f"[{class_source(ranges)}]"
            case Seq(items):
                return " ".join(map(self._write, items))
            case Alt(items):
                return "(" + " | ".join(map(self._write, items)) + ")"
            case Repeat(Chars() as item, 1, None):
                return f"{self._write(item)} {self._write(item)}*"
            case Repeat(item, low, high):
                inner = self._write(item) if isinstance(item, Chars) else f"({self._write(item)})"
                signs = {(0, None): "*", (1, None): "+", (0, 1): "?"}
                return inner + signs.get((low, high), f"{{{low},{'' if high is None else high}}}")
            case Rule(name):
                return name
            case Lexeme() | Quoted():
                if expr not in self._names:
                    name = self._names[expr] = f"lexeme{len(self._names)}"
                    self._define(name, self._lexeme(name, expr))
                return self._names[expr]
        raise TypeError(f"EBNF has no {type(expr).__name__}")

    def _lexeme(self, name: str, lexeme: Lexeme | Quoted) -> Expr:
        in_string = isinstance(lexeme, Quoted)
        if isinstance(lexeme, Quoted) and lexeme.item == ANY_TEXT:
            low, high = min(lexeme.low, MAX_STATES), None if (lexeme.high or 0) > MAX_STATES else lexeme.high
            self._note(lexeme, relaxed=(low, high) != (lexeme.low, lexeme.high))
            return seq(QUOTE, self._string(low, high))
        quote = QUOTE if in_string else EMPTY
        language = content(lexeme) if isinstance(lexeme, Quoted) else lexeme.item
        if not _is_quick(lexeme) and not isinstance(language, Words):
            for attempt in dict.fromkeys([language, _widened(language)]):
                if states := automaton(attempt, MAX_STATES):
                    self._note(lexeme, relaxed=attempt != language)
                    for number, state in states.items():
                        moves = [
                            seq(step, Rule(f"{name}_{target}"))
                            for target, ranges in state.moves.items()
                            for step in _steps(Chars(ranges), in_string)
                        ]
                        self._define(f"{name}_{number}", alt(*moves, quote if state.final else NOTHING))
                    return seq(quote, Rule(f"{name}_0"))
        widened = _widened(language)
        self._note(lexeme, relaxed=widened != language)
        return seq(quote, spelt(widened) if in_string else widened, quote)

    def _string(self, low: int, high: int | None) -> Rule:
        """The rest of a string of any `low` to `high` characters. Equal rules share their masks between grammars."""
        if not self._strings:
            self._define("escape", ESCAPE)
        first = name = f"string_{low}_{high}"
        while name not in self._strings:
            self._strings.add(name)
            options = [] if low else ['"\\""']
            following = name
            if high != 0:
                low, high = max(low - 1, 0), None if high is None else high - 1
                following = f"string_{low}_{high}"
                options += [f"{_RAW} {following}", f'"\\\\" escape {following}']
            self._lines.append(f"{name} ::= {' | '.join(options)}")
            name = following
        return Rule(first)

    def _note(self, lexeme: Expr, relaxed: bool) -> None:
        if relaxed:
            self.relaxed.append(self._origins.get(lexeme, "regex"))


_RAW = f"[{class_source(RAW.ranges)}]"


def _steps(characters: Chars, in_string: bool) -> tuple[Expr, ...]:
    step = spelt(characters) if in_string else characters
    return step.items if isinstance(step, Alt) else (step,)
