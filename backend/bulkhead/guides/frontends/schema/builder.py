"""The grammar under construction for one schema, and its rules for scalars."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from bulkhead.guides.frontends.schema.evaluator import Evaluator
from bulkhead.guides.frontends.schema.numbers import number_texts
from bulkhead.guides.frontends.schema.shapes import Constants, Numbers, Strings, Values
from bulkhead.guides.ir import automata
from bulkhead.guides.ir.automata import Multiple
from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    And,
    Chars,
    Expr,
    Lexeme,
    Quoted,
    Rule,
    Text,
    alt,
    every,
    ranges_of,
    repeat,
    seq,
    words,
)
from bulkhead.guides.ir.quoting import content, dumps
from bulkhead_render.errors import GuideError

MAX_RULES = 100_000
MAX_WHITESPACE = 16
"""Characters between two JSON tokens, under `any_whitespace`."""
MAX_NUMBER_STATES = 1500


@dataclass(frozen=True)
class Layout:
    any_whitespace: bool
    closed: bool
    """Undeclared properties are left out, unless the schema asks for them."""
    shuffled: bool = False
    """Optional properties may come in any order, which needs llguidance."""


@dataclass(frozen=True)
class Punctuation:
    comma: Expr
    colon: Expr
    brackets: tuple[Expr, Expr]
    braces: tuple[Expr, Expr]


_SPACE = repeat(Chars(ranges_of(" \t\r\n")), 0, MAX_WHITESPACE)
ONE_LINE = Punctuation(Text(", "), Text(": "), (Text("["), Text("]")), (Text("{"), Text("}")))
SPACED = Punctuation(
    Lexeme(seq(_SPACE, Text(","), _SPACE)),
    Lexeme(seq(_SPACE, Text(":"), _SPACE)),
    (Lexeme(seq(Text("["), _SPACE)), Lexeme(seq(_SPACE, Text("]")))),
    (Lexeme(seq(Text("{"), _SPACE)), Lexeme(seq(_SPACE, Text("}")))),
)


class Builder:
    """A rule is named at once and written later, so that recursion and depth need no stack."""

    def __init__(self, evaluator: Evaluator, layout: Layout, write_values: "ValuesWriter") -> None:
        self.evaluator = evaluator
        self.layout = layout
        self.marks = SPACED if layout.any_whitespace else ONE_LINE
        self.origins: dict[Expr, str] = {}
        self._write_values = write_values
        self._lexemes: dict[Values, Expr] = {}
        self.bodies: dict[str, Expr] = {}
        self.named: dict[Hashable, Rule] = {}
        self._pending: list[tuple[str, Callable[[], Expr]]] = []

    def rule(self, key: Hashable, write: Callable[[], Expr]) -> Rule:
        if key not in self.named:
            if len(self.named) >= MAX_RULES:
                raise GuideError(f"the schema needs more than the limit of {MAX_RULES} grammar rules")
            self.named[key] = Rule(f"r{len(self.named)}")
            self._pending.append((self.named[key].name, write))
        return self.named[key]

    def finish(self) -> None:
        while self._pending:
            name, write = self._pending.pop()
            self.bodies[name] = write()

    def value(self, values: Values) -> Expr:
        """A lexeme if one is enough, which keeps the grammar small, or else a rule."""
        shapes = self.evaluator.shapes(values)
        if values not in self._lexemes and len(shapes) == 1 and isinstance(shapes[0], Constants | Numbers | Strings):
            self._lexemes[values] = self._write_values(self, values)
        if (lexeme := self._lexemes.get(values, NOTHING)) is not NOTHING:
            return lexeme
        return self.rule(values, lambda: self._write_values(self, values))

    def leave_to_validator(self, keyword: str, path: str) -> None:
        self.evaluator.skipped[f"{keyword} at {path}"] = None

    def constants(self, shapes: list[Constants]) -> Expr:
        members = [member for shape in shapes for member in shape.members]
        whole = [int(member) for member in members if isinstance(member, float) and member.is_integer()]
        texts = words(map(dumps, members + whole))
        return texts if texts is NOTHING or isinstance(texts, Text) else Lexeme(texts)

    def string(self, shape: Strings, origin: str) -> Expr:
        lexeme = Quoted(shape.language, shape.low, shape.high)
        if shape.language != ANY_TEXT and isinstance(content(lexeme), And) and automata.is_empty(content(lexeme)):
            return NOTHING
        self.origins.setdefault(lexeme, origin)
        return NOTHING if shape.language is NOTHING else lexeme

    def number(self, shape: Numbers, path: str) -> Expr:
        texts, enforced = number_texts(shape)
        if isinstance(texts, And) and any(isinstance(item, Multiple) for item in texts.items):
            states = automata.automaton(texts, MAX_NUMBER_STATES)
            if states is not None:
                return self._number_state(states, 0) if states else NOTHING
            texts, enforced = every(*(item for item in texts.items if not isinstance(item, Multiple))), False
        if not enforced:
            self.leave_to_validator("multipleOf", path)
        if texts is NOTHING or (isinstance(texts, And) and automata.is_empty(texts)):
            return NOTHING
        self.origins.setdefault(Lexeme(texts), f"multipleOf at {path}")
        return Lexeme(texts)

    def _number_state(self, states: dict[int, automata.State], number: int) -> Rule:
        state = states[number]

        def write() -> Expr:
            moves = (seq(Chars(ranges), self._number_state(states, to)) for to, ranges in state.moves.items())
            return alt(*moves, EMPTY if state.final else NOTHING)

        return self.rule(state, write)


ValuesWriter = Callable[[Builder, Values], Expr]
