"""How a locale writes numbers, dates and durations, from the CLDR data of Babel."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

import babel.localedata
from babel import Locale
from babel.numbers import format_compact_decimal, get_decimal_symbol
from babel.units import format_unit

LANGUAGES = ("en", "de", "fr", "es", "pt", "it", "nl", "ru", "zh", "ja")
"""Their words are understood under every locale. Each costs the start about 40 ms."""
DURATION_UNITS = ("year", "month", "week", "day", "hour", "minute", "second")

DateOrder = Literal["dmy", "mdy", "ymd"]


@dataclass(frozen=True)
class Conventions:
    language: str
    decimal_mark: str
    date_order: DateOrder
    scales: dict[str, int]
    """The power of ten for each word such as "million" or "Mio.", by its `word_key`."""
    units: dict[str, str]
    """One of `DURATION_UNITS` for each of its names, by their `word_key`."""


def word_key(word: str) -> str:
    return word.strip().rstrip(".").casefold()


@cache
def conventions_of(tag: str) -> Conventions:
    locale = Locale.parse(tag, sep="-")
    fields = "".join(dict.fromkeys(re.findall("[dmy]", locale.date_formats["short"].pattern.lower())))
    order: DateOrder = "ymd" if fields.startswith("y") else "mdy" if fields.startswith("m") else "dmy"
    conventions = Conventions(
        locale.language, get_decimal_symbol(locale), order, dict(_scales(locale)), dict(_units(locale))
    )
    babel.localedata.clear_caches()  # or clients could fill a helper's memory with locales, at a megabyte each
    return conventions


def vocabularies(tag: str | None) -> list[Conventions]:
    """Those in which a word is looked up, in order."""
    return [conventions_of(each) for each in dict.fromkeys([tag or "en", *LANGUAGES])]


def _scales(locale: Locale) -> Iterator[tuple[str, int]]:
    for power in range(3, 13):
        for count in (1, 2, 5):
            for length in ("short", "long"):
                text = format_compact_decimal(count * 10**power, format_type=length, locale=locale)
                if found := re.fullmatch(rf"{count}(\D+)", text):
                    yield word_key(found[1]), power


def _units(locale: Locale) -> Iterator[tuple[str, str]]:
    """Where two share a name, as "m" in English, the smaller comes later and so wins."""
    for unit in DURATION_UNITS:
        for count in (1, 2, 5):
            for length in ("narrow", "short", "long"):
                yield word_key(re.sub(r"\d", "", format_unit(count, f"duration-{unit}", length, locale=locale))), unit
