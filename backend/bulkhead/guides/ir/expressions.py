"""Expressions over Unicode text. Build them with the functions below, which fold away what is empty or trivial."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

Ranges = tuple[tuple[int, int], ...]
"""Sorted, disjoint and inclusive ranges of code points."""

UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


class Expr:
    """Compared by value. Automata hash the same deep expressions again and again, so the hash is kept."""

    __match_args__: tuple[str, ...] = ()

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return (type(self), *(getattr(self, name) for name in self.__match_args__))

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self._hash == other._hash and self._key == other._key)


@dataclass(eq=False)
class Text(Expr):
    text: str


@dataclass(eq=False)
class Words(Expr):
    """Any one of these texts."""

    texts: tuple[str, ...]


@dataclass(eq=False)
class Chars(Expr):
    ranges: Ranges


@dataclass(eq=False)
class Seq(Expr):
    items: tuple[Expr, ...]


@dataclass(eq=False)
class Alt(Expr):
    items: tuple[Expr, ...]


@dataclass(eq=False)
class Repeat(Expr):
    item: Expr
    low: int
    high: int | None


@dataclass(eq=False)
class And(Expr):
    items: tuple[Expr, ...]


@dataclass(eq=False)
class Not(Expr):
    item: Expr


@dataclass(eq=False)
class Rule(Expr):
    name: str


@dataclass(eq=False)
class Lexeme(Expr):
    """A regular expression inside a rule. llguidance reads it greedily, as one terminal."""

    item: Expr


class Delimited(Lexeme):
    """Free text together with the literal that ends it."""


class Punctuation(Lexeme):
    """A lexeme whose whitespace is layout, and means nothing."""


@dataclass(eq=False)
class Quoted(Expr):
    """A lexeme: the JSON strings whose decoded content matches `item` and has `low` to `high` characters."""

    item: Expr
    low: int = 0
    high: int | None = None
    from_input: bool = False
    """The content must also be a span of the request's input."""


@dataclass(eq=False)
class Boundary(Expr):
    """A word boundary, or its absence. It has a meaning only inside `WordBoundaries`."""

    present: bool


@dataclass(eq=False)
class Wrapper(Expr):
    """The texts of `item`, with something more to say of them."""

    item: Expr


class Scope(Wrapper):
    """Within it, no two `Distinct` items are equal."""


class Distinct(Wrapper):
    """A JSON value that differs from those before it in its `Scope`. No grammar engine can follow this."""


@dataclass(eq=False)
class EndsAtRepeat(Distinct):
    """It may equal an earlier one, but that is the end of the answer."""

    meaning: Callable[[str], str]
    """Gives the same for texts that count as equal."""


@dataclass(eq=False)
class Capture(Wrapper):
    name: str


@dataclass(eq=False)
class Shuffle(Expr):
    """One or more separated items: each of `required`, and each of `optional` at most once, in any order.

    Any number of `other` may come once nothing is required. Only llguidance can follow this, by a bit for each item.
    """

    required: tuple[Expr, ...]
    optional: tuple[Expr, ...]
    other: Expr
    separator: Expr


MAX_SHUFFLED = 64


@dataclass
class Grammar:
    root: Expr
    rules: dict[str, Expr] = field(default_factory=dict)
    origins: dict[Expr, str] = field(default_factory=dict)
    """What to report for a part that an engine cannot enforce in full."""


EMPTY = Text("")
NOTHING = Alt(())
ANY_CHAR = Chars(UNICODE)
ANY_TEXT = Repeat(ANY_CHAR, 0, None)


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def invert(ranges: Ranges) -> Ranges:
    """The other characters. A surrogate is not one."""
    taken = merge([(-1, -1), *ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)])
    return tuple((taken[index][1] + 1, taken[index + 1][0] - 1) for index in range(len(taken) - 1))


def without(ranges: Ranges, others: Ranges) -> Ranges:
    return invert(invert(ranges) + others)


def ranges_of(characters: str) -> Ranges:
    return merge((ord(character), ord(character)) for character in characters)


def chars(ranges: Ranges) -> Expr:
    return Chars(ranges) if ranges else NOTHING


def _simplest(parts: tuple[Expr, ...], of_none: Expr, of_many: Callable[[tuple[Expr, ...]], Expr]) -> Expr:
    if len(parts) > 1:
        return of_many(parts)
    return parts[0] if parts else of_none


def words(texts: Iterable[str]) -> Expr:
    distinct = tuple(dict.fromkeys(texts))
    return Words(distinct) if len(distinct) > 1 else alt(*map(Text, distinct))


def seq(*items: Expr) -> Expr:
    flat: list[Expr] = []
    for item in items:
        if item is NOTHING:
            return NOTHING
        if isinstance(item, Seq):
            flat += item.items
        elif not isinstance(item, Text) or item.text:
            flat.append(item)
    return _simplest(tuple(flat), EMPTY, Seq)


def alt(*items: Expr) -> Expr:
    flat = [inner for item in items for inner in (item.items if isinstance(item, Alt) else (item,))]
    return _simplest(tuple(dict.fromkeys(flat) if len(flat) > 1 else flat), NOTHING, Alt)  # one item needs no hash


def repeat(item: Expr, low: int = 0, high: int | None = None) -> Expr:
    if high is not None and high < low:
        return NOTHING
    if item is NOTHING:
        return NOTHING if low else EMPTY
    if high == 0 or item == EMPTY:
        return EMPTY
    if isinstance(item, Repeat) and item.low <= 1:  # nested counts leave no gaps, and are ambiguous, so slow
        return repeat(item.item, low * item.low, None if high is None or item.high is None else high * item.high)
    return item if low == high == 1 else Repeat(item, low, high)


def shuffle(required: Iterable[Expr], optional: Iterable[Expr], other: Expr, separator: Expr) -> Expr:
    possible_optional = tuple(item for item in optional if item is not NOTHING)
    result = Shuffle(tuple(required), possible_optional, other, separator)
    possible = NOTHING not in result.required and (result.required or result.optional or other is not NOTHING)
    return result if possible else NOTHING


def in_any_order(required: list[Expr], optional: Expr, other: Expr, separator: Expr) -> Expr:
    """`required` in their order, with any number of `optional` among them, and after them also of `other`."""
    extra = alt(optional, other)
    if not required:
        return seq(extra, repeat(seq(separator, extra)))
    later = (seq(repeat(seq(separator, optional)), separator, item) for item in required[1:])
    return seq(repeat(seq(optional, separator)), required[0], *later, repeat(seq(separator, extra)))


def every(*items: Expr) -> Expr:
    flat = (inner for item in items for inner in (item.items if isinstance(item, And) else (item,)))
    distinct = tuple(item for item in dict.fromkeys(flat) if item != ANY_TEXT)
    if NOTHING in distinct or any(isinstance(item, Not) and item.item in distinct for item in distinct):
        return NOTHING
    return _simplest(distinct, ANY_TEXT, And)


def negate(item: Expr) -> Expr:
    if isinstance(item, Not):
        return item.item
    if item == ANY_TEXT or (isinstance(item, Alt) and ANY_TEXT in item.items):
        return NOTHING
    return ANY_TEXT if item is NOTHING else Not(item)


def map_parts(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` with `change` applied to each of its direct parts. A lexeme has none."""
    match expr:
        case Seq(items):
            return seq(*map(change, items))
        case Alt(items):
            return alt(*map(change, items))
        case And(items):
            return every(*map(change, items))
        case Not(item):
            return negate(change(item))
        case Repeat(item, low, high):
            return repeat(change(item), low, high)
        case Wrapper(item):
            return NOTHING if (changed := change(item)) is NOTHING else replace(expr, item=changed)
        case Shuffle(required, optional, other, separator):
            return shuffle(map(change, required), map(change, optional), change(other), separator)
    return expr


def walk(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        yield (expr := pending.pop())
        if isinstance(expr, Seq | Alt | And):
            pending += expr.items
        elif isinstance(expr, Repeat | Not | Wrapper):
            pending.append(expr.item)
        elif isinstance(expr, Shuffle):
            pending += [*expr.required, *expr.optional, expr.other, expr.separator]
