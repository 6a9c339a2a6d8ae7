"""Finite automata by Brzozowski's derivatives, which handle intersection and complement as easily as union."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    UNICODE,
    Alt,
    And,
    Boundary,
    Chars,
    Expr,
    Not,
    Ranges,
    Repeat,
    Seq,
    Text,
    Words,
    alt,
    map_parts,
    merge,
    ranges_of,
    repeat,
    seq,
    words,
)
from bulkhead.guides.ir.memo import memoised

_CACHED = 20_000


class Predicate(Expr, ABC):
    """A language that is given by its derivatives, because no grammar engine could be told of it."""

    @abstractmethod
    def nullable(self) -> bool: ...

    @abstractmethod
    def derive(self, character: str) -> Expr: ...

    @abstractmethod
    def first_classes(self) -> frozenset[Ranges]: ...

    def min_length(self) -> int:
        """A lower bound, which guides the search for a shortest text."""
        return 0 if self.nullable() else 1

    def superset(self) -> Expr:
        return ANY_TEXT


@dataclass(frozen=True, eq=False)
class State:
    final: bool
    moves: dict[int, Ranges]
    """The characters that lead to each next state. State 0 is the start."""


@memoised(_CACHED)
def nullable(expr: Expr, boundary: bool | None = None) -> bool:
    """`boundary`: whether this place in the text is a word boundary, where that is known."""
    match expr:
        case Text(text):
            return not text
        case Words(texts):
            return "" in texts
        case Seq(items) | And(items):
            return all(nullable(item, boundary) for item in items)
        case Alt(items):
            return any(nullable(item, boundary) for item in items)
        case Repeat(item, low, _):
            return not low or nullable(item, boundary)
        case Not(item):
            return not nullable(item, boundary)
        case Boundary(present):
            return present is boundary
        case Predicate():
            return expr.nullable()
    return False


@memoised(_CACHED)
def derive(expr: Expr, character: str, boundary: bool | None = None) -> Expr:
    """What may follow `character` in the texts of `expr` that begin with it."""
    match expr:
        case Text(text):
            return Text(text[1:]) if text[:1] == character else NOTHING
        case Words(texts):
            return words(text[1:] for text in texts if text[:1] == character)
        case Chars(ranges):
            return EMPTY if contains(ranges, character) else NOTHING
        case Seq(items):
            rest, first = seq(*items[1:]), derive(items[0], character, boundary)
            options = [seq(option, rest) for option in (first.items if isinstance(first, Alt) else (first,))]
            return alt(*options, derive(rest, character, boundary) if nullable(items[0], boundary) else NOTHING)
        case Alt() | And() | Not():
            return map_parts(expr, lambda item: derive(item, character, boundary))
        case Repeat(item, low, high):
            least = 0 if nullable(item, boundary) else max(low - 1, 0)
            return seq(derive(item, character, boundary), repeat(item, least, None if high is None else high - 1))
        case Predicate():
            return expr.derive(character)
    return NOTHING


def contains(ranges: Ranges, character: str) -> bool:
    index = bisect_right(ranges, (ord(character), 0x110000))
    return bool(index) and ord(character) <= ranges[index - 1][1]


@memoised(_CACHED)
def first_classes(expr: Expr) -> frozenset[Ranges]:
    """The sets of characters that `expr` tells apart at its start."""
    match expr:
        case Text(text):
            return frozenset([ranges_of(text[:1])])
        case Words(texts):
            return frozenset(map(ranges_of, {text[:1] for text in texts}))
        case Chars(ranges):
            return frozenset([ranges])
        case Seq(items):
            needed = (index for index, item in enumerate(items) if not (nullable(item, True) or nullable(item, False)))
            return frozenset().union(*map(first_classes, items[: next(needed, len(items)) + 1]))
        case Alt(items) | And(items):
            return frozenset().union(*map(first_classes, items))
        case Repeat(item, _, _) | Not(item):
            return first_classes(item)
        case Predicate():
            return expr.first_classes()
    return frozenset()


@memoised(1024)
def partition(classes: frozenset[Ranges]) -> list[Ranges]:
    """The characters, in groups that belong to the same classes."""
    toggles: dict[int, int] = defaultdict(int)
    for bit, ranges in enumerate([UNICODE, *classes]):
        for low, high in ranges:
            toggles[low] ^= 1 << bit
            toggles[high + 1] ^= 1 << bit
    groups: dict[int, list[tuple[int, int]]] = defaultdict(list)
    members = 0
    for start, end in pairwise(sorted(toggles)):
        members ^= toggles[start]
        if members & 1:
            groups[members].append((start, end - 1))
    return list(map(merge, groups.values()))


def _moves(expr: Expr) -> dict[Expr, Ranges]:
    moves: dict[Expr, Ranges] = {}
    for part in partition(first_classes(expr)):
        if (target := derive(expr, chr(part[0][0]))) is not NOTHING:
            moves[target] = merge(moves[target] + part) if target in moves else part
    return moves


def matches(expr: Expr, text: str) -> bool:
    for character in text:
        expr = derive(expr, character)
    return nullable(expr)


@memoised(64)
def automaton(expr: Expr, limit: int) -> dict[int, State] | None:
    """The states from which a match can be reached, or None if finding them takes more than `limit` states."""
    numbers, pending, states = {expr: 0}, [expr], []
    sources: dict[int, list[int]] = {}
    for number, state in enumerate(pending):
        moves = {}
        for target, ranges in _moves(state).items():
            if target not in numbers:
                numbers[target] = len(pending)
                pending.append(target)
            moves[numbers[target]] = ranges
            sources.setdefault(numbers[target], []).append(number)
        if len(pending) > limit:
            return None
        states.append(State(nullable(state), moves))
    frontier = [number for number, state in enumerate(states) if state.final]
    live = set(frontier)
    while frontier:
        found = set(sources.get(frontier.pop(), ())) - live
        live |= found
        frontier += found
    return {
        number: State(state.final, {target: ranges for target, ranges in state.moves.items() if target in live})
        for number, state in enumerate(states)
        if number in live
    }
