"""Finite automata by Brzozowski's derivatives, which handle intersection and complement as easily as union."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache

from bulkhead.guides.ir.expressions import (
    EMPTY,
    NOTHING,
    UNICODE,
    Alt,
    And,
    Chars,
    Expr,
    Not,
    Ranges,
    Repeat,
    Seq,
    Text,
    Words,
    alt,
    every,
    merge,
    negate,
    ranges_of,
    repeat,
    seq,
    without,
    words,
)

_CACHED = 20_000
_EMPTINESS_STATES = 300


@dataclass(eq=False)
class Multiple(Expr):
    """Texts whose digits, written after `remainder`, are a multiple of `modulus`. Only an automaton can follow it."""

    modulus: int
    remainder: int = 0


@dataclass(frozen=True, eq=False)
class State:
    final: bool
    moves: dict[int, Ranges]
    """The characters that lead to each next state. State 0 is the start."""


@lru_cache(_CACHED)
def nullable(expr: Expr) -> bool:
    match expr:
        case Text(text):
            return not text
        case Words(texts):
            return "" in texts
        case Seq(items) | And(items):
            return all(map(nullable, items))
        case Alt(items):
            return any(map(nullable, items))
        case Repeat(item, low, _):
            return not low or nullable(item)
        case Not(item):
            return not nullable(item)
        case Multiple(_, remainder):
            return not remainder
    return False


@lru_cache(_CACHED)
def _derive(expr: Expr, character: str) -> Expr:
    """What may follow `character` in the texts of `expr` that begin with it."""
    match expr:
        case Text(text):
            return Text(text[1:]) if text[:1] == character else NOTHING
        case Words(texts):
            return words(text[1:] for text in texts if text[:1] == character)
        case Chars(ranges):
            index = bisect_right(ranges, (ord(character), 0x110000))
            return EMPTY if index and ord(character) <= ranges[index - 1][1] else NOTHING
        case Seq(items):
            rest, first = seq(*items[1:]), _derive(items[0], character)
            options = [seq(option, rest) for option in (first.items if isinstance(first, Alt) else (first,))]
            return alt(*options, _derive(rest, character) if nullable(items[0]) else NOTHING)
        case Alt(items):
            return alt(*(_derive(item, character) for item in items))
        case And(items):
            return every(*(_derive(item, character) for item in items))
        case Not(item):
            return negate(_derive(item, character))
        case Repeat(item, low, high):
            fewer = repeat(item, 0 if nullable(item) else max(low - 1, 0), None if high is None else high - 1)
            return seq(_derive(item, character), fewer)
        case Multiple(modulus, remainder) if "0" <= character <= "9":
            return Multiple(modulus, (remainder * 10 + int(character)) % modulus)
    return expr


@lru_cache(_CACHED)
def _first_classes(expr: Expr) -> frozenset[Ranges]:
    """The sets of characters that `expr` tells apart at its start."""
    match expr:
        case Text(text):
            return frozenset([ranges_of(text[:1])])
        case Words(texts):
            return frozenset(map(ranges_of, {text[:1] for text in texts}))
        case Chars(ranges):
            return frozenset([ranges])
        case Seq(items):
            reach = next((index for index, item in enumerate(items) if not nullable(item)), len(items))
            return frozenset().union(*map(_first_classes, items[: reach + 1]))
        case Alt(items) | And(items):
            return frozenset().union(*map(_first_classes, items))
        case Repeat(item, _, _) | Not(item):
            return _first_classes(item)
    return frozenset(map(ranges_of, "0123456789"))


@lru_cache(1024)
def _partition(classes: frozenset[Ranges]) -> list[Ranges]:
    parts = [UNICODE]
    for ranges in sorted(classes):
        outsides = [without(part, ranges) for part in parts]
        parts = [part for part in [*map(without, parts, outsides), *outsides] if part]
    return parts


def _moves(expr: Expr) -> dict[Expr, Ranges]:
    moves: dict[Expr, Ranges] = {}
    for part in _partition(_first_classes(expr)):
        if (target := _derive(expr, chr(part[0][0]))) is not NOTHING:
            moves[target] = merge(moves[target] + part) if target in moves else part
    return moves


def matches(expr: Expr, text: str) -> bool:
    for character in text:
        expr = _derive(expr, character)
    return nullable(expr)


@lru_cache(1024)
def is_empty(expr: Expr) -> bool:
    """Whether a short search proves that no text matches."""
    seen, pending = {expr}, [expr]
    for state in pending:
        if nullable(state) or len(seen) > _EMPTINESS_STATES:
            return False
        targets = [target for target in _moves(state) if target not in seen]
        seen.update(targets)
        pending += targets
    return True


@lru_cache(64)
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
