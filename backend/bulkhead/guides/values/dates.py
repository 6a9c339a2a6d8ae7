"""Dates, times and durations as people write them."""

import contextlib
import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache

from dateparser.data.languages_info import language_order
from dateparser.date import DateDataParser

from bulkhead.guides.values.evidence import Evidence
from bulkhead.guides.values.locales import DURATION_UNITS, LANGUAGES, DateOrder, vocabularies, word_key
from bulkhead.guides.values.numbers import plain_digits

_MAX_LENGTH = 80
_SETTINGS = {
    "STRICT_PARSING": True,  # or today's date would fill in what is missing
    "PARSERS": ["absolute-time"],
    "PREFER_LOCALE_DATE_ORDER": False,
    "RETURN_TIME_AS_PERIOD": True,
}
_IN_DIGITS = re.compile(r"(?<![\d:.])(\d{4}|\d\d?) ?([/. -]) ?(\d\d?) ?\2 ?(\d{4}|\d\d?)(?![\d:]|\.\d)")
_AMOUNT = re.compile(r"(\d+(?:[.,]\d+)?)\s*([^\W\d_]+)\.?[\s,]*(?:[^\W\d_]{1,3}\s+)?")
"""Such as "2 hours and "."""
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d))?")
_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def read_date(written: str, evidence: Evidence) -> list[datetime]:
    """More than one if nothing decides the order of its day and its month."""
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", plain_digits(written))
    if not (found := _IN_DIGITS.search(text)):
        return list(filter(None, [_parsed(text, evidence.locale, needs_time=False)]))
    days, before, after = _days(found, evidence), text[: found.start()], text[found.end() :]
    if not re.search(r"\d", before + after) and len((before + after).split()) <= 2:  # a label or a weekday
        return [datetime.combine(day, time()) for day in days]
    moments = (_parsed(f"{before}{day}{after}", evidence.locale, needs_time=False) for day in days)
    return list(filter(None, moments))


def unswapped(written: str, evidence: Evidence) -> str | None:
    """If the model has made an ISO date of one in the input, against the locale's order: as that order has it."""
    if not evidence.conventions or not (iso := re.match(r"(\d{4})-(\d\d)-(\d\d)", written)):
        return None
    year, month, day = map(int, iso.groups())
    if not (month != day and month <= 12 and 0 < day <= 12) or evidence.conventions.date_order == "ymd":
        return None
    first, second = (day, month) if evidence.conventions.date_order == "dmy" else (month, day)
    in_digits = rf"(?<![\d/.-])0?%d([/.-])0?%d\1(?:{year}|{year % 100:02})(?!\d)"
    in_words = rf"\b0?{day}\b\D{{0,5}}[^\W\d_]{{3}}\D{{0,12}}{year}|[^\W\d_]{{3}}\.? 0?{day}\D{{1,4}}{year}"
    is_in_input = any(re.search(each, evidence.prompt) for each in (iso[0], in_digits % (first, second), in_words))
    if is_in_input or not re.search(in_digits % (second, first), evidence.prompt):
        return None
    return f"{iso[1]}-{iso[3]}-{iso[2]}{written[iso.end() :]}"


def read_time(written: str, evidence: Evidence) -> datetime | None:
    text = re.sub(r"^(\d\d?)[.h](\d\d)\b(?![./-]\d)", r"\1:\2", plain_digits(written))
    with_day = (_parsed(each, evidence.locale, needs_time=True) for each in (text, f"2000-01-02 {text}"))
    return next(filter(None, with_day), None)


def date_spellings(moment: datetime) -> list[str]:
    """RFC 3339 demands an offset, so one without is given UTC's."""
    return [*_with_offsets(moment), moment.replace(tzinfo=None).isoformat(), moment.date().isoformat()]


def time_spellings(moment: datetime) -> list[str]:
    on_the_minute = [] if moment.second else [moment.time().isoformat("minutes")]
    return [*(text.partition("T")[2] for text in _with_offsets(moment)), moment.time().isoformat(), *on_the_minute]


def read_duration(written: str, evidence: Evidence) -> list[str]:
    """In ISO 8601's form. "3:45" has two readings."""
    text = re.sub(r"^(\d+ ?h) ?([0-5]\d)$", r"\1 \2 min", plain_digits(written))
    texts = [text]
    if clock := _CLOCK.fullmatch(text):
        forms = ["{} h {} min {} s"] if clock[3] else ["{} h {} min", "{} min {} s"]
        texts = [form.format(*clock.groups()) for form in forms]
    return list(filter(None, (_duration(each, evidence) for each in texts)))


def _duration(text: str, evidence: Evidence) -> str | None:
    amounts = dict.fromkeys(DURATION_UNITS, Decimal(0))
    if not text or _AMOUNT.sub("", text):
        return None
    for amount, word in _AMOUNT.findall(text):
        units = (conventions.units.get(word_key(word)) for conventions in vocabularies(evidence.locale))
        if not (unit := next(filter(None, units), None)):
            return None
        amounts[unit] += Decimal(amount.replace(",", "."))
    all_months = 12 * amounts["year"] + amounts["month"]
    all_seconds = sum(amounts[unit] * seconds for unit, seconds in _SECONDS.items())
    if max(all_months, all_seconds) > 10**12 or all_months % 1 or all_seconds % 1:
        return None
    # Only whole days that were written as such are days, since a day need not have 24 hours.
    days = int(7 * amounts["week"] + amounts["day"])
    hours, seconds = divmod(int(all_seconds) - days * _SECONDS["day"], 3600)
    calendar, clock = _fields("YMD", *divmod(int(all_months), 12), days), _fields("HMS", hours, *divmod(seconds, 60))
    return f"P{calendar}T{clock or '0S'}" if clock or not calendar else f"P{calendar}"


def _fields(letters: str, *amounts: int) -> str:
    return "".join(f"{amount}{letter}" for amount, letter in zip(amounts, letters, strict=True) if amount)


def _with_offsets(moment: datetime) -> list[str]:
    """With its own, and in UTC, which a `formatMinimum` or `formatMaximum` may need."""
    moments = [moment if moment.tzinfo else moment.replace(tzinfo=UTC)]
    with contextlib.suppress(OverflowError):
        moments.append(moments[0].astimezone(UTC))
    return [each.isoformat() if each.utcoffset() != timedelta() else each.isoformat()[:-6] + "Z" for each in moments]


def _days(found: re.Match[str], evidence: Evidence) -> list[date]:
    readings = _by_order(found[0])
    if evidence.conventions and evidence.conventions.date_order in readings:
        return [readings[evidence.conventions.date_order]]
    if len(readings) > 1:
        readings.pop("ymd", None)  # outside its own locales, a year comes first only with four digits
    if len(set(readings.values())) > 1:
        # No locale puts points between a month and then a day.
        order = "dmy" if found[2] == "." else evidence.nearest(found[0], _IN_DIGITS, _day_or_month_first)
        readings = {order: readings[order]} if order else readings
    return list(dict.fromkeys(readings.values()))


def _by_order(text: str) -> dict[DateOrder, date]:
    numbers, readings = re.findall(r"\d+", text), dict[DateOrder, date]()
    orders: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
    for order in orders:
        fields = " ".join(f"%{letter}" for letter in order)
        fields = fields.replace("y", "Y") if len(numbers[order.index("y")]) == 4 else fields
        with contextlib.suppress(ValueError):
            readings[order] = datetime.strptime(" ".join(numbers), fields).date()
    return readings


def _day_or_month_first(text: str) -> list[DateOrder]:
    return [] if " " in text else [order for order in _by_order(text) if order != "ymd"]


def _parsed(text: str, locale: str | None, needs_time: bool) -> datetime | None:
    if len(text) > _MAX_LENGTH:
        return None
    with contextlib.suppress(ValueError, OverflowError):
        found = _parser((locale or "en").partition("-")[0]).get_date_data(text)
        return found.date_obj if found.period == "time" or not needs_time else None
    return None


@lru_cache(32)
def _parser(language: str) -> DateDataParser:
    languages = [each for each in dict.fromkeys([language, *LANGUAGES]) if each in language_order]
    return DateDataParser(languages, try_previous_locales=False, use_given_order=True, settings=_SETTINGS)
