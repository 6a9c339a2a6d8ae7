"""Looks past a parser's state: whether the text can still be finished, and a shortest way to finish it."""

import re
import string
from collections.abc import Callable, Collection, Iterator
from itertools import chain

from cachetools import LRUCache

from bulkhead.guides.ir.automata import derive, first_classes, partition
from bulkhead.guides.ir.expressions import (
    NOTHING,
    Expr,
    Punctuation,
)
from bulkhead.guides.ir.lengths import Lengths, text_length
from bulkhead.guides.ir.parser import Parser, State, Thread, letters
from bulkhead.guides.ir.shortest import Search, representatives, shortest

_MAX_TRIES = 5000
"""How many characters a search may try, beyond those that the shortest ending needs."""
_FILLING = re.compile("a{64,}")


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

        return self._search(state, reached, self._live_threads) is not Search.EMPTY

    def distance(self, state: State) -> float:
        """About how many characters an ending has."""
        return 0 if state.complete else min(map(self._length, state.threads))

    def ending(self, state: State) -> str | None:
        def reached(later: State) -> str | None:
            if later.complete:
                return ""
            return None if later.tail else self._endings.get(later.threads)

        text = self._search(state, reached, lambda later: sorted(self._live_threads(later), key=self._length))
        if not isinstance(text, str):
            return None
        text = self._with_cheap_filling(state, text)
        # The next token mostly leaves the same ending, once the value that it is in has been closed.
        for index, character in enumerate(text[:8]):
            self._endings[state.threads] = text[index:]
            if not (after := self._parser.step(state, character)) or (state := after).tail:
                break
        return text

    def _with_cheap_filling(self, state: State, text: str) -> str:
        """Vocabularies have far longer tokens of dashes than of one letter, which a large `minLength` needs."""
        dashed = _FILLING.sub(lambda run: "-" * len(run[0]), text)
        end: State | None = state
        for character in dashed if dashed != text else "":
            end = end and self._parser.step(end, character)
        return dashed if end and end.complete else text

    def _length(self, thread: Thread) -> float:
        assert self._lengths
        return text_length(thread.rest) + self._lengths.after(thread.stack)

    def _live_threads(self, state: State) -> list[Thread]:
        return [thread for thread in state.threads if not self._is_dead(thread)]

    def _is_dead(self, thread: Thread) -> bool:
        return thread.lexeme in self._loose and shortest(thread.rest) is Search.EMPTY

    def _is_safe(self, thread: Thread, state: State) -> bool:
        """Whether it can go on without running into a repeat."""
        if self._is_dead(thread) or (thread.items.seen and isinstance(thread.lexeme, Punctuation)):
            return False
        begun = ((letters(state.since(start)), seen) for start, seen in thread.items.open if seen)
        return not any(_may_become(text, item.letters) for text, seen in begun for item in seen if item.letters)

    def _search(
        self, start: State, reached: Callable[[State], str | None], threads: Callable[[State], list[Thread]]
    ) -> str | Search:
        """Depth first, by the characters of `threads` in their order. `reached` gives the rest of a known text."""
        if (rest := reached(start)) is not None:
            return rest
        path, tries = [("", start, _characters(threads(start), start))], 0
        limit = _MAX_TRIES + (4 * self.distance(start) if self._lengths else 0)
        while path:
            if (tries := tries + 1) > limit:
                return Search.GAVE_UP
            _, state, characters = path[-1]
            if (character := next(characters, None)) is None:
                path.pop()
            elif after := self._parser.step(state, character):
                if (rest := reached(after)) is not None:
                    return "".join(step[0] for step in path) + character + rest
                path.append((character, after, _characters(threads(after), after)))
        return Search.EMPTY


def _may_become(begun: str, item: str) -> bool:
    """Of texts without whitespace. An object may have the same properties in another order."""
    if "{" not in item:
        return item.startswith(begun)
    return len(begun) <= len(item) and all(part in item for part in re.split("[,{}]", begun))


def _unrepeated(threads: list[Thread], state: State) -> Iterator[str]:
    """The letters and digits that make an item new at once. Otherwise a set would be "a", "aa", "aaa" and so on."""
    for thread in threads:
        if thread.items.open and not isinstance(thread.lexeme, Punctuation):
            start, seen = thread.items.open[-1]
            begun = letters(state.since(start))
            taken = {item.letters[len(begun) :][:1] for item in seen if item.letters.startswith(begun)}
            fresh = (each for each in string.ascii_letters + string.digits if taken and each not in taken)
            yield from (each for each in fresh if derive(thread.rest, each) is not NOTHING)


def _characters(threads: list[Thread], state: State) -> Iterator[str]:
    """Those that a thread takes, each once: first on the threads' shortest ways, then one of each kind, then all."""
    best = (text[0] for thread in threads if isinstance(text := shortest(thread.rest), str) and text)
    open_ended = [thread.rest for thread in threads if not isinstance(thread.lexeme, Punctuation)]
    kinds = (character for rest in open_ended for character in representatives(rest))
    tried = set()
    for character in chain(best, _unrepeated(threads, state), kinds, *map(_all_characters, open_ended)):
        if character not in tried:
            tried.add(character)
            yield character


def _all_characters(expr: Expr) -> Iterator[str]:
    for ranges in partition(first_classes(expr)):
        if derive(expr, chr(ranges[0][0])) is not NOTHING:
            yield from (chr(code) for low, high in ranges for code in range(low, high + 1))
