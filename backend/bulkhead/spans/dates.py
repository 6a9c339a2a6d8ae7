"""Finding a date or a time of day in a text, however that spells it."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from functools import cache

from babel import Locale

from bulkhead.guides.values.locales import LANGUAGES

_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|º)?"
_MONTH = r"(?P<month>[^\W\d_]{3,12})"
_YEAR = r"(?P<year>\d{4}|\d\d)(?![\d:])"
_GAP = r"(?:[\s.,/'’-]{0,3}|,? (?:of|de) )"
_IN_WORDS = [
    re.compile(rf"(?<!\d)(?=({_DAY}{_GAP}{_MONTH}{_GAP}{_YEAR}))", re.IGNORECASE),
    re.compile(rf"\b(?=({_MONTH}{_GAP}{_DAY}(?!\d){_GAP}{_YEAR}))", re.IGNORECASE),
    re.compile(rf"(?<!\d)(?=((?P<year>\d{{4}}){_GAP}{_MONTH}{_GAP}{_DAY}(?!\d)))", re.IGNORECASE),
]
"""Lookaheads, so that a false match does not swallow the start of a true one."""
_IN_DIGITS = re.compile(
    r"(?<!\d)(?=((\d{4}|\d\d?)(?: ?[/.年년-] ?| )(\d\d?)(?: ?[/.月월-] ?| )(\d{4}|\d\d?)(?!\d)[日일]?))"
)
_JOINED = re.compile(r"(?<!\d)\d{8}(?!\d)")
_TIME = re.compile(
    r"(?<![\d:.])(\d\d?)(?:[:.h](\d\d)(?::(\d\d))?(?!\d)(?:\s?([ap])\.?m\b)?|\s?([ap])\.?m\b)", re.IGNORECASE
)
_ISO = re.compile(r"(\d{4}-\d\d-\d\d)?(?:[T ]?(\d\d:\d\d)(:\d\d)?(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)?)?")
_MIDNIGHT = "00:00:00"
_TIME_REACH = 12
"""How many characters may lie between a date and its time."""


def is_moment(value: str) -> bool:
    """Whether it is a date, a time or both, as JSON Schema's formats write them."""
    return bool(value and _ISO.fullmatch(value))


class DateIndex:
    def __init__(self, text: str) -> None:
        self._places: dict[str, list[range]] = defaultdict(list)
        for spelling, place in dict.fromkeys([*_dates(text), *_times(text)]):
            self._places[spelling].append(place)

    def find(self, value: str) -> Iterator[range | None]:
        """A date with a time needs the two side by side. None for each that lacks it."""
        if not (parts := _ISO.fullmatch(value)):
            return
        day, time = parts[1], parts[2] and parts[2] + (parts[3] or ":00")
        if not day or time in (None, _MIDNIGHT):
            yield from self._places.get(day or time, ())
            return
        times = {edge: place for place in self._places.get(time, ()) for edge in (place.start, place.stop)}
        for place in self._places.get(day, ()):
            edges = (edge for gap in range(_TIME_REACH) for edge in (place.stop + gap, place.start - gap))
            near = next((times[edge] for edge in edges if edge in times), None)
            yield near and range(min(near.start, place.start), max(near.stop, place.stop))


def _dates(text: str) -> Iterator[tuple[str, range]]:
    """In every order of the day and the month, since the model may have read it in either."""
    for found in _IN_DIGITS.finditer(text):
        first, second, third = found.group(2, 3, 4)
        for fields in ((third, second, first), (third, first, second), (first, second, third)):
            yield from _date(*fields, found.span(1))
    for found in _JOINED.finditer(text):
        digits = found[0]
        yield from _date(digits[:4], digits[4:6], digits[6:], found.span())
        yield from _date(digits[4:], digits[2:4], digits[:2], found.span())
    for pattern in _IN_WORDS:
        for found in pattern.finditer(text):
            for month in _months().get(found["month"].casefold(), ()):
                yield from _date(found["year"], str(month), found["day"], found.span(1))


def _date(year: str, month: str, day: str, place: tuple[int, int]) -> Iterator[tuple[str, range]]:
    for century in {2: (1900, 2000), 4: (0,)}.get(len(year), ()):
        with contextlib.suppress(ValueError):
            yield date(century + int(year), int(month), int(day)).isoformat(), range(*place)


def _times(text: str) -> Iterator[tuple[str, range]]:
    for found in _TIME.finditer(text):
        hour, half = int(found[1]), (found[4] or found[5] or "").lower()
        if half and hour <= 12:
            hour = hour % 12 + (12 if half == "p" else 0)
        yield f"{hour:02}:{found[2] or '00'}:{found[3] or '00'}", range(*found.span())


@cache
def _months() -> dict[str, set[int]]:
    """By their names, and by the first three or four letters of those."""
    months = defaultdict(set)
    for language in LANGUAGES:
        for forms in Locale(language).months.values():
            for number, name in (*forms["wide"].items(), *forms["abbreviated"].items()):
                for length in (3, 4, None):
                    months[name.casefold().rstrip(".")[:length]].add(number)
    return months
