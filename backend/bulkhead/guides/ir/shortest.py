"""A shortest text of a regular expression."""

import heapq
from collections.abc import Iterator
from enum import Enum, auto
from itertools import count

from bulkhead.guides.ir.automata import Predicate, contains, derive, first_classes, nullable, partition
from bulkhead.guides.ir.expressions import NOTHING, Alt, And, Chars, Expr, Ranges, Repeat, Seq, Text, Words
from bulkhead.guides.ir.memo import memoised
from bulkhead.guides.ir.predicates import WordBoundaries
from bulkhead.guides.ir.quoting import Spelt, dumps

_PLAINEST = "a0A-. "
"""Of many characters that would do, one of these is chosen."""


class Search(Enum):
    """How a search ended that found no text."""

    EMPTY = auto()
    """The language has none."""
    GAVE_UP = auto()


@memoised(1024)
def is_empty(expr: Expr) -> bool:
    """Whether a short search proves that no text matches."""
    return _search(expr, max_states=300, states_per_character=0) is Search.EMPTY


@memoised(20_000)
def shortest(expr: Expr) -> str | Search:
    match expr:
        case _ if nullable(expr):
            return ""
        case Text(text):
            return text
        case Words(texts):
            return min(texts, key=len)
        case Chars(ranges):
            return representative(ranges)
        case Seq(items):
            parts = list(map(shortest, items))
            failure = next((each for each in Search if each in parts), None)
            return failure or "".join(map(str, parts))
        case Alt(items):
            return _best(list(map(shortest, items)))
        case Repeat(item, low, _):
            return part * low if isinstance(part := shortest(item), str) else part
        case Spelt(item, ""):
            return dumps(part)[1:-1] if isinstance(part := shortest(item), str) else part
        case Spelt():
            rests = {text: shortest(Spelt(rest)) for text, rest in expr.escapes().items()}
            return _best([text + rest if isinstance(rest, str) else rest for text, rest in rests.items()])
    return _search(expr, max_states=3000, states_per_character=4)


def representative(ranges: Ranges) -> str:
    plain = (character for character in _PLAINEST if contains(ranges, character))
    return next(plain, None) or chr(next((max(low, 0x21) for low, high in ranges if high >= 0x21), ranges[0][0]))


def representatives(expr: Expr) -> list[str]:
    """One character of each group that `expr` tells apart at its start, the plainest first."""
    return sorted(map(representative, partition(first_classes(expr))), key=lambda each: (not each.isalnum(), each))


def _best(options: list[str | Search]) -> str | Search:
    texts = [option for option in options if isinstance(option, str)]
    if texts:
        return min(texts, key=len)
    return Search.GAVE_UP if Search.GAVE_UP in options else Search.EMPTY


def _search(start: Expr, max_states: int, states_per_character: int) -> str | Search:
    """A*. It goes deep while its estimate holds, so a state's other characters are tried only when they must be."""
    order, seen = count(), {start}
    frontier: list[tuple[int, int, int, str, Expr, Iterator[str]]] = []

    def push(text: str, expr: Expr, characters: Iterator[str]) -> None:
        heapq.heappush(frontier, (len(text) + _min_length(expr), -len(text), next(order), text, expr, characters))

    push("", start, _untried(start))
    while frontier:
        *_, text, expr, characters = heapq.heappop(frontier)
        if nullable(expr):
            return text
        if len(seen) > max_states + states_per_character * len(text):
            return Search.GAVE_UP
        for character in characters:
            if (rest := derive(expr, character)) is not NOTHING and rest not in seen:
                seen.add(rest)
                push(text + character, rest, _untried(rest))
                push(text, expr, characters)
                break
    return Search.EMPTY


def _untried(expr: Expr) -> Iterator[str]:
    yield from representatives(expr)


@memoised(20_000)
def _min_length(expr: Expr) -> int:
    match expr:
        case Text(text):
            return len(text)
        case Words(texts):
            return min(map(len, texts))
        case Chars():
            return 1
        case Seq(items):
            return sum(map(_min_length, items))
        case Alt(items):
            return min(map(_min_length, items), default=0)
        case And(items):
            return max(map(_min_length, items))
        case Repeat(item, low, _):
            return low * _min_length(item)
        case WordBoundaries(item):
            return _min_length(item)
        case Predicate():
            return expr.min_length()
    return 0
