"""The grammar under construction for one schema, and its rules for scalars."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from bulkhead.guides.frontends.schema.evaluator import Evaluator
from bulkhead.guides.frontends.schema.numbers import number_texts
from bulkhead.guides.frontends.schema.shapes import Constants, Numbers, Shape, Strings, Values
from bulkhead.guides.ir import automata
from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    NOTHING,
    And,
    Distinct,
    Expr,
    Lexeme,
    Punctuation,
    Quoted,
    Rule,
    Text,
    every,
    negate,
    repeat,
    seq,
    words,
)
from bulkhead.guides.ir.quoting import content, dumps
from bulkhead.guides.ir.regex import translate
from bulkhead.guides.ir.shortest import Search, is_empty, shortest
from bulkhead_render.errors import GuideError

MAX_RULES = 100_000


@dataclass(frozen=True)
class Layout:
    closed: bool
    """Undeclared properties are left out, unless the schema asks for them."""
    one_line: bool = False
    """Only for JSON that could not be found again in the answer, to put it on one line afterwards."""
    excludes: tuple[str, ...] = ()
    """Texts that no string may hold."""
    listed_keys: tuple[tuple[str, ...], ...] = ()
    """As in `Guide`."""


@dataclass(frozen=True)
class Marks:
    comma: Expr
    colon: Expr
    brackets: tuple[Expr, Expr]
    braces: tuple[Expr, Expr]


# A model that is refused its line break picks another token, such as a digit more or a string that holds a comma.
# So whitespace is allowed wherever JSON has it, in the shapes in which people write it.
GAP = translate(r"[ \t]{0,2}(?:(?:\r?\n){1,2}(?: {0,64}|\t{0,16}))?").expr
LEADING_GAP = Punctuation(repeat(Text(" "), 0, 1))
"""For tokenizers that begin a text with a space."""
_FREE = Marks(
    Punctuation(seq(GAP, Text(","), GAP)),
    Punctuation(seq(GAP, Text(":"), GAP)),
    (Punctuation(seq(Text("["), GAP)), Punctuation(seq(GAP, Text("]")))),
    (Punctuation(seq(Text("{"), GAP)), Punctuation(seq(GAP, Text("}")))),
)
_ONE_LINE = Marks(
    Punctuation(Text(", ")),
    Punctuation(Text(": ")),
    (Punctuation(Text("[")), Punctuation(Text("]"))),
    (Punctuation(Text("{")), Punctuation(Text("}"))),
)


class JsonSyntax:
    """How scalars and properties are written. `syntaxes.py` has the others."""

    def __init__(self, one_line: bool = False) -> None:
        self.marks = _ONE_LINE if one_line else _FREE

    def constant(self, value: Any) -> Iterable[str]:
        """Its spellings."""
        return [dumps(value)]

    def string(self, builder: "Builder", shape: Strings, origin: str) -> Expr:
        lexeme = Quoted(shape.language, shape.low, shape.high, shape.from_input)
        if isinstance(content(lexeme), And | automata.Predicate) and is_empty(content(lexeme)):
            return NOTHING
        builder.origins.setdefault(lexeme, origin)
        return NOTHING if shape.language is NOTHING else lexeme

    def key(self, key: str) -> Iterable[str]:
        """Its spellings."""
        return [dumps(key)]

    def around_key(self, spellings: Expr) -> Expr:
        """With the layout that belongs to the key's lexeme."""
        return spellings

    def other_key(self, builder: "Builder", keys: Expr, origin: str) -> Expr:
        return self.string(builder, Strings(keys), origin)

    def after_key(self, builder: "Builder", values: Values) -> Expr:
        return seq(self.marks.colon, builder.value(values))


class Builder:
    """A rule is named at once and written later, so that recursion and depth need no stack."""

    def __init__(
        self, evaluator: Evaluator, layout: Layout, syntax: JsonSyntax, write_values: "ValuesWriter", prefix: str
    ) -> None:
        """`prefix` begins each rule's name."""
        self._prefix = prefix
        self.evaluator = evaluator
        self.layout = layout
        self.syntax = syntax
        self.marks = syntax.marks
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
            self.named[key] = Rule(f"{self._prefix}{len(self.named)}")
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

    def shapes(self, values: Values) -> list[Shape]:
        """Without the strings that the layout excludes."""
        shapes = list(self.evaluator.shapes(values))
        return [_excluding(shape, self.layout.excludes) for shape in shapes] if self.layout.excludes else shapes

    def leave_to_validator(self, keyword: str, path: str) -> None:
        self.evaluator.skipped[f"{keyword} at {path}"] = None

    def constant_texts(self, shapes: list[Constants]) -> Expr:
        members = [member for shape in shapes for member in shape.members]
        whole = [int(member) for member in members if isinstance(member, float) and member.is_integer()]
        return words(text for member in members + whole for text in self.syntax.constant(member))

    def number(self, shape: Numbers, path: str) -> Expr:
        texts = number_texts(shape)
        if texts is NOTHING or (isinstance(texts, And) and shortest(texts) is Search.EMPTY):
            return NOTHING
        self.origins.setdefault(Lexeme(texts), f"multipleOf at {path}")
        return Lexeme(texts)

    def distinct(self, item: Expr, origin: str) -> Expr:
        self.origins.setdefault(Distinct(item), origin)
        return NOTHING if item is NOTHING else Distinct(item)


def _excluding(shape: Shape, texts: tuple[str, ...]) -> Shape:
    if isinstance(shape, Strings):
        return replace(shape, language=every(shape.language, negate(seq(ANY_TEXT, words(texts), ANY_TEXT))))
    if isinstance(shape, Constants) and shape.type == "string":
        return replace(shape, members=tuple(each for each in shape.members if not any(text in each for text in texts)))
    return shape


def as_lexeme(texts: Expr) -> Expr:
    return texts if texts is NOTHING or isinstance(texts, Text) else Lexeme(texts)


ValuesWriter = Callable[[Builder, Values], Expr]
