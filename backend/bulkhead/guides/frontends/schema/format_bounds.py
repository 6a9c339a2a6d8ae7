"""`formatMinimum`, `formatMaximum` and their exclusive forms, as Ajv has them for dates and times."""

import contextlib
import operator
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from jsonschema import ValidationError

from bulkhead.guides.ir.expressions import ANY_TEXT, EMPTY, Chars, Expr, Text, alt, every, repeat, seq, words

FORMAT_BOUNDS = {
    "formatMinimum": operator.ge,
    "formatMaximum": operator.le,
    "formatExclusiveMinimum": operator.gt,
    "formatExclusiveMaximum": operator.lt,
}
_ANY_DAY = "2000-01-02T"
_FIELDS = {"date": slice(0, 10), "time": slice(11, 19), "date-time": slice(0, 19)}
"""Of `datetime.isoformat`."""
_WHOLE_SECOND = seq(alt(EMPTY, seq(Text("."), repeat(Text("0"), 1))), alt(EMPTY, seq(words("Zz+-"), ANY_TEXT)))


def bound_of(text: object, kind: object) -> datetime | None:
    """A time lies on one fixed day. Without an offset, it is in UTC."""
    if isinstance(text, str) and isinstance(kind, str) and kind in _FIELDS:
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat((_ANY_DAY if kind == "time" else "") + text.upper())
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


def bound_check(keyword: str) -> Any:
    def check(validator: Any, bound: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
        moment, limit = (bound_of(text, schema.get("format")) for text in (instance, bound))
        if moment and limit and not FORMAT_BOUNDS[keyword](moment, limit):
            yield ValidationError(f"{instance!r} is beyond {bound!r}")

    return check


def bounded_texts(keyword: str, bound: str, kind: str) -> Expr:
    """Of those in the format. Texts compare like moments only at one offset: near the bound, at its own or UTC's."""
    moment, is_low = bound_of(bound, kind), keyword.endswith("Minimum")
    assert moment
    unit = timedelta(days=1) if kind == "date" else timedelta(seconds=1)
    nearest = moment.replace(microsecond=0)
    if kind == "date":
        nearest = nearest.replace(hour=0, minute=0, second=0)
    options = []
    with contextlib.suppress(OverflowError):  # at the ends of the calendar
        if not FORMAT_BOUNDS[keyword](nearest, moment):
            nearest += unit if is_low else -unit
        if kind == "date":
            return _beyond(nearest.isoformat()[_FIELDS[kind]], is_low)
        if kind == "date-time" or nearest.date() == moment.date():
            options.append(_at_offset(nearest, kind, is_low))
        if kind == "date-time":
            options.append(_at_offset(nearest.astimezone(UTC), kind, is_low))
            far = nearest.astimezone(UTC) + timedelta(days=2 if is_low else -2)
            options.append(_beyond(far.isoformat()[_FIELDS["date"]], is_low))
    return alt(*options)


def _at_offset(moment: datetime, kind: str, is_low: bool) -> Expr:
    offset = moment.isoformat()[19:]
    ends = words([offset, "Z", "z"] if offset == "+00:00" else [offset])
    return every(_beyond(moment.isoformat()[_FIELDS[kind]], is_low), seq(ANY_TEXT, ends))


def _beyond(bound: str, is_low: bool) -> Expr:
    """The texts that begin with `bound`, or with digits that are greater (if it `is_low`) or less."""
    options = [seq(Text(bound), ANY_TEXT if is_low else _WHOLE_SECOND)]
    for index, character in enumerate(bound):
        low, high = (ord(character) + 1, ord("9")) if is_low else (ord("0"), ord(character) - 1)
        if character.isdigit() and low <= high:
            options.append(seq(Text(bound[:index]), Chars(((low, high),)), ANY_TEXT))
    return alt(*options)
