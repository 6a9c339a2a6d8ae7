"""Looks past a parser's state: whether the text can still be finished, and a shortest way to finish it."""

import math
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate, chain

from cachetools import LRUCache

from bulkhead.guides.ir.automata import derive, first_classes, partition
from bulkhead.guides.ir.expressions import (
    NOTHING,
    Alt,
    Expr,
    Grammar,
    Lexeme,
    Punctuation,
    Quoted,
    Repeat,
    Rule,
    Seq,
    Shuffle,
    Wrapper,
    walk,
)
from bulkhead.guides.ir.parser import Call, Frame, Parser, Stack, State, Thread, letters, missing_members, next_members
from bulkhead.guides.ir.quoting import Spelt, content
from bulkhead.guides.ir.shortest import NoText, representatives, shortest

_MAX_TRIES = 5000
"""How many characters a search may try, beyond those that the shortest ending needs."""
_UNKNOWN_LENGTH = 1000


class Lengths:
    """The characters of a shortest text, for any part of a grammar. `Distinct` and quotations may need more."""

    def __init__(self, grammar: Grammar) -> None:
        self._rules: dict[str, float] = dict.fromkeys(grammar.rules, math.inf)
        self._suffixes: dict[Expr, list[float]] = {}
        users: dict[str, set[str]] = {name: set() for name in grammar.rules}
        for name, body in grammar.rules.items():
            for part in walk(body):
                if isinstance(part, Rule):
                    users[part.name].add(name)
        doubtful = dict.fromkeys(grammar.rules)
        while doubtful:
            name, _ = doubtful.popitem()
            if (length := self.of(grammar.rules[name])) < self._rules[name]:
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
            case Quoted():
                return 2 + text_length(Spelt(content(expr)))
        return text_length(expr.item if isinstance(expr, Lexeme) else expr)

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


def text_length(expr: Expr) -> float:
    text = shortest(expr)
    return len(text) if isinstance(text, str) else math.inf if text is NoText.EXISTS else _UNKNOWN_LENGTH


class Lookahead:
    def __init__(self, parser: Parser, loose: Collection[Expr], lengths: Lengths | None) -> None:
        """`loose` are the lexemes that the grammar engine may lead into a dead end. Only endings need `lengths`."""
        self._parser = parser
        self._loose = loose
        self._lengths = lengths
        self._endings: LRUCache[tuple[Thread, ...], str] = LRUCache(256)

    def can_go_on(self, state: State) -> bool:
        """False only if it is certain that no text finishes it."""

        def reached(later: State) -> str | None:
            return "" if later.complete or any(self._is_safe(each, later) for each in later.threads) else None

        return self._search(state, reached, self._live_threads) is not NoText.EXISTS

    def distance(self, state: State) -> float:
        """About how many characters an ending has."""
        return 0 if state.complete else min(map(self._length, state.threads))

    def ending(self, state: State) -> str | None:
        def reached(later: State) -> str | None:
            return "" if later.complete else None if later.tail else self._endings.get(later.threads)

        text = self._search(state, reached, lambda later: sorted(self._live_threads(later), key=self._length))
        if not isinstance(text, str):
            return None
        # The next token mostly leaves the same ending, once the value that it is in has been closed.
        for index, character in enumerate(text[:8]):
            self._endings[state.threads] = text[index:]
            if not (after := self._parser.step(state, character)) or (state := after).tail:
                break
        return text

    def _length(self, thread: Thread) -> float:
        assert self._lengths
        return text_length(thread.rest) + self._lengths.after(thread.stack)

    def _live_threads(self, state: State) -> list[Thread]:
        return [thread for thread in state.threads if not self._is_dead(thread)]

    def _is_dead(self, thread: Thread) -> bool:
        return thread.lexeme in self._loose and shortest(thread.rest) is NoText.EXISTS

    def _is_safe(self, thread: Thread, state: State) -> bool:
        """Whether it can go on without running into a repeat."""
        if self._is_dead(thread) or (thread.items.seen and isinstance(thread.lexeme, Punctuation)):
            return False
        begun = ((letters(state.since(start)), seen) for start, seen in thread.items.open if seen)
        return not any(item.letters.startswith(text) for text, seen in begun for item in seen if item.letters)

    def _search(
        self, start: State, reached: Callable[[State], str | None], threads: Callable[[State], list[Thread]]
    ) -> str | NoText:
        """Depth first, by the characters of `threads` in their order. `reached` gives the rest of a known text."""
        if (rest := reached(start)) is not None:
            return rest
        path, tries = [("", start, _characters(threads(start)))], 0
        limit = _MAX_TRIES + (4 * self.distance(start) if self._lengths else 0)
        while path:
            if (tries := tries + 1) > limit:
                return NoText.FOUND
            _, state, characters = path[-1]
            if (character := next(characters, None)) is None:
                path.pop()
            elif after := self._parser.step(state, character):
                if (rest := reached(after)) is not None:
                    return "".join(step[0] for step in path) + character + rest
                path.append((character, after, _characters(threads(after))))
        return NoText.EXISTS


def _characters(threads: list[Thread]) -> Iterator[str]:
    """Those that a thread takes, each once: first on the threads' shortest ways, then one of each kind, then all."""
    best = (text[0] for thread in threads if isinstance(text := shortest(thread.rest), str) and text)
    open_ended = [thread.rest for thread in threads if not isinstance(thread.lexeme, Punctuation)]
    kinds = (character for rest in open_ended for character in representatives(rest))
    tried = set()
    for character in chain(best, kinds, *map(_all_characters, open_ended)):
        if character not in tried:
            tried.add(character)
            yield character


def _all_characters(expr: Expr) -> Iterator[str]:
    for ranges in partition(first_classes(expr)):
        if derive(expr, chr(ranges[0][0])) is not NOTHING:
            yield from (chr(code) for low, high in ranges for code in range(low, high + 1))
