"""The length of a shortest text for each part of a grammar. It is infinite for a part that has no text."""

import math
from collections.abc import Callable, Mapping
from itertools import accumulate

from bulkhead.guides.ir.expressions import (
    Alt,
    Expr,
    Lexeme,
    Quoted,
    Repeat,
    Rule,
    Seq,
    Shuffle,
    Wrapper,
    walk,
)
from bulkhead.guides.ir.parser import Call, Frame, Stack, missing_members, next_members
from bulkhead.guides.ir.quoting import Spelt, content
from bulkhead.guides.ir.shortest import Search, shortest

_UNKNOWN_LENGTH = 1000


def text_length(expr: Expr) -> float:
    if isinstance(text := shortest(expr), str):
        return len(text)
    return math.inf if text is Search.EMPTY else _UNKNOWN_LENGTH


def _lexeme_length(expr: Expr) -> float:
    if isinstance(expr, Quoted):
        return len('""') + text_length(Spelt(content(expr)))
    return text_length(expr.item if isinstance(expr, Lexeme) else expr)


class Lengths:
    """In characters. `Distinct` and quotations may need more."""

    def __init__(self, rules: Mapping[str, Expr], of_lexeme: Callable[[Expr], float] = _lexeme_length) -> None:
        self._of_lexeme = of_lexeme
        self._rules: dict[str, float] = dict.fromkeys(rules, math.inf)
        self._suffixes: dict[Expr, list[float]] = {}
        users: dict[str, set[str]] = {name: set() for name in rules}
        for name, body in rules.items():
            for part in walk(body):
                if isinstance(part, Rule):
                    users[part.name].add(name)
        doubtful = dict.fromkeys(rules)
        while doubtful:
            name, _ = doubtful.popitem()
            if (length := self.of(rules[name])) < self._rules[name]:
                self._rules[name] = length
                doubtful |= dict.fromkeys(sorted(users[name]))

    def of(self, expr: Expr) -> float:
        match expr:
            case Rule(name):
                return self._rules[name]
            case Seq(items):
                return sum(map(self.of, items))
            case Alt(items):
                return min(map(self.of, items), default=math.inf)
            case Repeat(item, low, _):
                return low * self.of(item) if low else 0
            case Wrapper(item):
                return self.of(item)
            case Shuffle():
                return self._members(expr, 0, after_separator=True)
        return self._of_lexeme(expr)

    def after(self, stack: Stack) -> float:
        total = 0.0
        while isinstance(stack, Frame):
            total += self._rest(stack)
            stack = stack.below
        if isinstance(stack, Call):
            if stack.length is None:
                stack.length = min(map(self.after, stack.returns))
            total += stack.length
        return total

    def _rest(self, frame: Frame) -> float:
        match expr := frame.expr:
            case Seq(items):
                if expr not in self._suffixes:
                    self._suffixes[expr] = list(accumulate(map(self.of, reversed(items))))[::-1]
                return self._suffixes[expr][frame.progress]
            case Repeat(item, low, _) if frame.progress < low:
                return (low - frame.progress) * self.of(item)
            case Shuffle():
                return self._members(expr, *frame.progress)
        return 0

    def _members(self, shuffle: Shuffle, used: int, after_separator: bool) -> float:
        missing = missing_members(shuffle, used)
        if after_separator and not missing:
            return min((self.of(member) for member, _ in next_members(shuffle, used)), default=math.inf)
        separators = len(missing) - 1 if after_separator else len(missing)
        return sum(map(self.of, missing)) + separators * self.of(shuffle.separator)
