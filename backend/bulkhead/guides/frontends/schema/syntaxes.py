"""Values as some families write a tool's arguments: in Python, in Gemma's notation, or between tags.

`bulkhead_render.parsing.arguments` reads them. Each lexeme that holds bare text ends with the literal that closes it,
because llguidance takes the longest lexeme and never goes back.
"""

from collections.abc import Iterable
from typing import Any

from bulkhead.guides.frontends.schema.builder import GAP, Builder, JsonSyntax, Marks
from bulkhead.guides.frontends.schema.document import shown
from bulkhead.guides.frontends.schema.numbers import number_texts
from bulkhead.guides.frontends.schema.shapes import (
    ANYTHING,
    Arrays,
    Constants,
    Numbers,
    Objects,
    Shape,
    Strings,
    Values,
)
from bulkhead.guides.frontends.schema.values import container
from bulkhead.guides.ir import automata
from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Chars,
    Expr,
    Lexeme,
    Punctuation,
    Quoted,
    Text,
    alt,
    every,
    invert,
    negate,
    ranges_of,
    repeat,
    seq,
    words,
)
from bulkhead.guides.ir.predicates import FromInput
from bulkhead.guides.ir.quoting import content, dumps, escaped, spelt
from bulkhead.guides.ir.regex import translate
from bulkhead.guides.ir.shortest import is_empty
from bulkhead.guides.ir.widening import has_predicates
from bulkhead.guides.tokens import MARK, Marking
from bulkhead_render.errors import GuideError
from bulkhead_render.parsing.notations import GEMMA_QUOTE, Tags

_UNMARKED = repeat(Chars(invert(ranges_of(MARK))))
_BARE_KEY = translate(r"""[^\s\x00-\x1f"'<=:,(){}\[\]][^\x00-\x1f=:,(){}\[\]]*""").expr
_PYTHON_STRINGS = translate(r"""'(?:[^'\\\x1e]|\\[^\x1e]|'[A-Za-z])*'|"(?:[^"\\\x1e]|\\[^\x1e])*["]""").expr


def _is_free(shape: Strings) -> bool:
    return shape.language == ANY_TEXT and not shape.low and shape.high is None and not shape.from_input


def _bare(shape: Strings, closing: str) -> Expr:
    """The strings of `shape` that `closing` does not cut short."""
    language = every(
        content(Quoted(shape.language, shape.low, shape.high)), FromInput() if shape.from_input else ANY_TEXT
    )
    text = every(_UNMARKED, language, negate(seq(ANY_TEXT, Text(closing), ANY_TEXT)))
    return NOTHING if not _is_free(shape) and is_empty(text) else text


def _lexeme(builder: Builder, expr: Expr, origin: str) -> Expr:
    if expr is NOTHING:
        return NOTHING
    builder.origins.setdefault(Lexeme(expr), origin)
    return Lexeme(expr)


def _is_spellable(text: str, closing: str) -> bool:
    return closing not in text and MARK not in text


def _checked_key(key: str, fits: bool) -> str:
    if not fits:
        raise GuideError(f"the property {shown(key)} cannot be written in this model's call format")
    return key


class PythonSyntax(JsonSyntax):
    """JSON and Python's literals alike: templates mix them, and a model refused its `True` might take `false`."""

    def constant(self, value: Any) -> Iterable[str]:
        return (dumps(value), "'" + escaped(value, "'") + "'" if isinstance(value, str) else repr(value))

    def key(self, key: str) -> Iterable[str]:
        return self.constant(key)

    def string(self, builder: Builder, shape: Strings, origin: str) -> Expr:
        if _is_free(shape):
            return Lexeme(_PYTHON_STRINGS)
        double = super().string(builder, shape, origin)
        language = content(Quoted(shape.language, shape.low, shape.high))
        if double is NOTHING or shape.from_input or has_predicates(language):
            return double
        return alt(double, _lexeme(builder, seq(Text("'"), spelt(language, "'"), Text("'")), origin))


class Keywords(PythonSyntax):
    """The arguments of a Python call, with its closing parenthesis."""

    def __init__(self) -> None:
        super().__init__()
        self.marks = Marks(self.marks.comma, EMPTY, self.marks.brackets, (EMPTY, Punctuation(seq(GAP, Text(")")))))

    def key(self, key: str) -> Iterable[str]:
        return [_checked_key(key, automata.matches(_BARE_KEY, key)) + "="]

    def other_key(self, builder: Builder, keys: Expr, origin: str) -> Expr:
        return _lexeme(builder, seq(every(_BARE_KEY, keys), Text("=")), origin)


class GemmaSyntax(JsonSyntax):
    """Keys stand bare, and strings between two markers."""

    def __init__(self, marking: Marking) -> None:
        super().__init__()
        self._quote = marking(GEMMA_QUOTE)
        self.marks = Marks(self.marks.comma, EMPTY, self.marks.brackets, self.marks.braces)

    def constant(self, value: Any) -> Iterable[str]:
        if isinstance(value, str):
            return [self._quote + value + self._quote] if _is_spellable(value, GEMMA_QUOTE) else []
        return ("null", "None") if value is None else (dumps(value),)

    def key(self, key: str) -> Iterable[str]:
        quoted = [text + ":" for text in self.constant(key)]
        return [key + ":", *quoted] if automata.matches(_BARE_KEY, key) else quoted

    def other_key(self, builder: Builder, keys: Expr, origin: str) -> Expr:
        quoted = seq(Text(self._quote), _bare(Strings(keys), GEMMA_QUOTE), Text(self._quote))
        return _lexeme(builder, seq(alt(every(_BARE_KEY, keys), quoted), Text(":")), origin)

    def string(self, builder: Builder, shape: Strings, origin: str) -> Expr:
        quote = Text(self._quote)
        return _lexeme(builder, seq(quote, _bare(shape, GEMMA_QUOTE), quote), origin)


class Tagged(JsonSyntax):
    """The arguments themselves. What they contain is in the builder's own syntax."""

    def __init__(self, tags: Tags, marking: Marking) -> None:
        super().__init__()
        self._tags, self._marking = tags, marking
        end = Lexeme(words(map(marking, tags.ends))) if tags.ends else EMPTY
        self.marks = Marks(EMPTY, EMPTY, self.marks.brackets, (EMPTY, end))
        self._closings = words(map(marking, (tags.padding + tags.value_close, tags.value_close)))

    def key(self, key: str) -> Iterable[str]:
        tags = self._tags
        _checked_key(key, _is_spellable(key, tags.key_close))
        return [self._marking(tags.key_open) + key + self._marking(tags.key_close)]

    def around_key(self, spellings: Expr) -> Expr:
        tags = self._tags
        return seq(GAP if tags.spaced else EMPTY, spellings, repeat(Text(tags.after_key), 0, 1))

    def other_key(self, builder: Builder, keys: Expr, origin: str) -> Expr:
        opening, closing = (Text(self._marking(text)) for text in (self._tags.key_open, self._tags.key_close))
        names = every(_bare(Strings(keys), self._tags.key_close), repeat(Chars(invert(((0, 31),)))))
        return _lexeme(builder, self.around_key(seq(opening, names, closing)), origin)

    def after_key(self, builder: Builder, values: Values) -> Expr:
        return builder.rule((self, values), lambda: self._value(builder, values))

    def _value(self, builder: Builder, values: Values) -> Expr:
        tags, shapes, path = self._tags, builder.shapes(values), values.path
        strings = alt(*(self._string(builder, shape, path) for shape in shapes if shape.type == "string"))
        others = [shape for shape in shapes if shape.type != "string"]
        open_ended = [shape for shape in shapes if isinstance(shape, Strings)] if not tags.string_open else []
        has_containers = any(isinstance(shape, Arrays | Objects) for shape in others)
        if any(map(_is_free, open_ended)) or (open_ended and has_containers):
            # Only its end tells whether "[draft" is a string, so any text is allowed, and what is read is validated.
            if values != ANYTHING and not all(isinstance(shape, Constants) for shape in others):
                builder.leave_to_validator("a union of a string and another type", path)
            strings, others = self._string(builder, Strings(), path), []
        rest = alt(*(self._other(builder, shape, values) for shape in others))
        if tags.string_open:
            return alt(seq(Text(tags.string_open), strings), seq(Text(tags.value_open), rest))
        return seq(Text(self._marking(tags.value_open)), alt(strings, rest))

    def _string(self, builder: Builder, shape: Shape, path: str) -> Expr:
        tags, origin = self._tags, f"pattern, format, length or x-quote at {path}"
        if isinstance(shape, Strings):
            text = _bare(shape, tags.value_close)
        else:
            assert isinstance(shape, Constants)
            text = words(member for member in shape.members if _is_spellable(member, tags.value_close))
        closing = Text(self._marking(tags.value_close))
        if not tags.padding or text is NOTHING:
            return _lexeme(builder, seq(text, closing), origin)
        # Without its padding, a text that ends like the padding would be read as a shorter one.
        unpadded = every(text, negate(seq(ANY_TEXT, Text(tags.padding))))
        return _lexeme(builder, seq(alt(seq(text, Text(tags.padding)), unpadded), closing), origin)

    def _other(self, builder: Builder, shape: Shape, values: Values) -> Expr:
        path = values.path
        if isinstance(shape, Constants):
            return _lexeme(builder, seq(builder.constant_texts([shape]), self._closings), path)
        if isinstance(shape, Numbers):
            texts = NOTHING if builder.number(shape, path) is NOTHING else number_texts(shape)
            return _lexeme(builder, seq(texts, self._closings), f"multipleOf at {path}")
        assert isinstance(shape, Arrays | Objects)
        return seq(container(builder, shape, values), Lexeme(self._closings))
