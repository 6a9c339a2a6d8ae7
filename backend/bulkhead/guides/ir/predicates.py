"""The languages that only our own parser follows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from bulkhead.guides.ir.automata import Predicate, contains, derive, first_classes, nullable
from bulkhead.guides.ir.expressions import NOTHING, UNICODE, Expr, Lexeme, Quoted, Ranges, ranges_of, walk

MAX_DIGITS = 40
"""Of a number, before and after the point, unless a bound has more: any 128-bit integer."""


@dataclass(eq=False)
class Multiple(Predicate):
    """The decimals that are a multiple of `modulus` units in their last place. Intersect it with numbers' texts."""

    modulus: int
    places: int
    """How many places are still to come."""
    remainder: int = 0
    after_point: bool = False

    def nullable(self) -> bool:
        return not self.remainder * 10**self.places % self.modulus

    def derive(self, character: str) -> Expr:
        if not character.isdigit():
            return replace(self, after_point=True) if character == "." else self
        if self.after_point and not self.places:
            return self if character == "0" and self.nullable() else NOTHING
        places = self.places - 1 if self.after_point else self.places
        return replace(self, places=places, remainder=(self.remainder * 10 + int(character)) % self.modulus)

    def first_classes(self) -> frozenset[Ranges]:
        return frozenset(map(ranges_of, ".0123456789"))

    def min_length(self) -> int:
        if self.after_point:
            return super().min_length()
        whole = self.modulus // math.gcd(self.modulus, 10**self.places)
        digits = next(digits for digits in count() if -self.remainder * 10**digits % whole < 10**digits)
        return min(digits, 2) if self.places else digits


@dataclass(eq=False)
class WordBoundaries(Predicate):
    """The texts of `item`, with each `Boundary` in it checked."""

    item: Expr
    word_characters: Ranges
    after_word: bool = False

    def nullable(self) -> bool:
        return nullable(self.item, self.after_word)

    def derive(self, character: str) -> Expr:
        in_word = contains(self.word_characters, character)
        rest = derive(self.item, character, in_word != self.after_word)
        return NOTHING if rest is NOTHING else WordBoundaries(rest, self.word_characters, in_word)

    def first_classes(self) -> frozenset[Ranges]:
        return first_classes(self.item) | {self.word_characters}

    def superset(self) -> Expr:
        return self.item


@dataclass(eq=False)
class Span(Predicate):
    """The texts that, written after `start`, occur in one of `sources`. None begins with a space or splits a word."""

    sources: tuple[str, ...]
    start: str = ""

    def nullable(self) -> bool:
        return not self.start or any(not splits_word(source, end) for source, end in self._ends())

    def derive(self, character: str) -> Expr:
        longer = Span(self.sources, self.start + character)
        return longer if not longer.start[0].isspace() and any(longer._ends()) else NOTHING

    def first_classes(self) -> frozenset[Ranges]:
        if not self.start:
            return frozenset(map(ranges_of, set().union(*self.sources)))
        return frozenset(map(ranges_of, {source[end : end + 1] for source, end in self._ends()}))

    def _ends(self) -> Iterator[tuple[str, int]]:
        for source in self.sources:
            at = -1
            while (at := source.find(self.start, at + 1)) >= 0:
                if not splits_word(source, at):
                    yield source, at + len(self.start)


@dataclass(eq=False)
class FromInput(Predicate):
    """Marks the part of a lexeme that must be a `Span` of its request's input. Without one, it is any text."""

    def nullable(self) -> bool:
        return True

    def derive(self, character: str) -> Expr:
        return self

    def first_classes(self) -> frozenset[Ranges]:
        return frozenset([UNICODE])


def quotes_input(lexeme: Expr) -> bool:
    if isinstance(lexeme, Quoted):
        return lexeme.from_input
    return isinstance(lexeme, Lexeme) and FromInput() in walk(lexeme.item)


def splits_word(text: str, at: int) -> bool:
    """Only scripts with two cases count, since most others put no spaces between words. camelCase is two words.

    A run of digits is a word too.
    """
    before, after = text[max(at - 1, 0) : at], text[at : at + 1]
    if before.isdecimal() and after.isdecimal():
        return True
    return (before.islower() and after.islower()) or (before.isupper() and (after.isupper() or after.islower()))
