"""Finding a number in a text, however that spells it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache

from bulkhead.guides.values.evidence import Evidence
from bulkhead.guides.values.numbers import plain_digits, read_number

_DIGITS = re.compile(r"(?:(?<![\w.,])[.,])?\d{1,40}(?:[.,]\d{1,40}){0,12}(?!\d)")
_SPACED = re.compile(r"(?<![\d.,])\d{1,3}(?:[ '’\u00a0\u202f]\d{3}){1,12}(?:[.,]\d{1,40})?(?!\d)")
"""It may as well be several numbers, which the first pattern finds."""
_SIGN = re.compile(r"(?:(?<!\w)[-−–]|\()\s?(?:[A-Z]{0,3}[^\w\s]?)\s?\Z")
_ENDING = re.compile(r"[eE][+-]?\d{1,3}|\s?[^\W\d_]{1,12}|\s?[^\w\s]?\)|-(?!\w)")
"""An exponent, a scale such as "million", or the rest of a sign."""


class NumberIndex:
    def __init__(self, text: str) -> None:
        self._text = text
        self._places: dict[str, list[range]] = defaultdict(list)
        for found in _DIGITS.finditer(text):
            if text[found.start() - 1 : found.start()].isdecimal():  # the end of a longer run
                continue
            is_list = found[0].count(",") > 1 and not _readings(found[0])
            for part in re.finditer("[^,]+" if is_list else ".+", found[0]):
                self._add(part[0], found.start() + part.start())
        for found in _SPACED.finditer(text):
            self._add(found[0], found.start())

    def find(self, number: Decimal) -> Iterator[range | None]:
        """None for each place that has its digits but another value, so that the caller can bound the work."""
        for place in self._places.get(_significant("".join(map(str, number.as_tuple().digits))), ()):
            spellings = (
                each for each in self._widened(place) if number in _readings(self._text[each.start : each.stop])
            )
            yield next(spellings, None)

    def _add(self, spelling: str, start: int) -> None:
        self._places[_significant(spelling)].append(range(start, start + len(spelling)))

    def _widened(self, digits: range) -> Iterator[range]:
        """The digits alone, and then with what stands around them."""
        sign = _SIGN.search(self._text, max(0, digits.start - 8), digits.start)
        ending = _ENDING.match(self._text, digits.stop)
        currency = digits.start - 1 if self._text[digits.start - 1 : digits.start] in ("$", "€", "£") else None
        for start in (digits.start, sign and sign.start(), currency):
            for end in (digits.stop, ending and ending.end()):
                if start is not None and end is not None:
                    yield range(start, end)


def _significant(spelling: str) -> str:
    """The same for every spelling of a number, at any scale."""
    return re.sub(r"\D", "", spelling if spelling.isascii() else plain_digits(spelling)).strip("0")


@lru_cache(4096)
def _readings(spelling: str) -> list[Decimal]:
    """Under any locale, since the model may have read it under either."""
    return read_number(spelling, Evidence(None, str))
