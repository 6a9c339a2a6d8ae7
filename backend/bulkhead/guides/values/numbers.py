"""Numbers as people write them: with separators, a currency, a unit or a scale, or in words."""

import contextlib
import re
import unicodedata
from decimal import Decimal

from babel import Locale
from babel.numbers import NumberFormatError, parse_decimal
from text_to_num import text2num

from bulkhead.guides.ir.predicates import MAX_DIGITS
from bulkhead.guides.values.evidence import Evidence
from bulkhead.guides.values.locales import vocabularies, word_key

_GROUPINGS = [(".", Locale("en")), (".", Locale("en", "IN")), (",", Locale("de"))]
"""A decimal mark, and a locale that has it. Between them, they have every way of grouping by a point or a comma."""
_WORD_LANGUAGES = ("en", "de", "fr", "es", "pt", "it", "nl")
_OTHER_SCALES = {
    **{"hundred": 2, "grand": 3, "千": 3, "lakh": 5, "lakhs": 5, "lac": 5, "lacs": 5, "mn": 6, "mio": 6, "mln": 6},
    **{"crore": 7, "crores": 7, "bn": 9, "bln": 9, "dozen": None, "dozens": None},
}
"""Those that CLDR lacks."""
_NUMBER = re.compile(
    r"(?P<before>\D*?)(?P<digits>[.,]?\d(?:[\d.,]*\d)?)(?:(?:[eE]|\s?[x×*]\s?10\^)(?P<power>[+-]?\d{1,3}))?(?P<after>\D*)"
)
_BEFORE = re.compile(r"[\s(+~#-]*(?:[A-Z]{2,3}|[A-Z]{0,2}[^\w\s<>≤≥]|[A-Z][a-z]{0,2}\.?|kr\.?)?[\s+-]*")
"""Signs, and a currency. Words such as "under" would make it another number."""
_GROUP_GAP = re.compile(r"(?<=\d)[ '’_](?=\d{3}(?!\d))")
_WITH_MARKS = re.compile(r"(?<![\w.,:/-])\d+(?:[.,]\d+)+(?![\w:/-]|[.,]\d)")


def plain_digits(text: str) -> str:
    """With ASCII's digits, spaces and minus sign in place of other scripts'."""
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("−–٫٬", "--.,"))
    return re.sub(r"\d", lambda digit: str(int(digit[0])), text).strip()


def read_number(written: str, evidence: Evidence) -> list[Decimal]:
    """More than one if nothing decides what its point or its comma means."""
    text = re.sub(r"(?<=\d)[.,]-+(?!\d)", "", _GROUP_GAP.sub("", plain_digits(written)))  # "12,-" has no cents
    if not (parts := _NUMBER.fullmatch(text)):
        return [] if (number := _from_words(text, evidence)) is None else [Decimal(number)]
    before, digits, after = parts["before"], parts["digits"], parts["after"]
    if digits[0] in ".," and before[-1:].isalpha() and before[-1:].islower():  # the point of "Rs.500"
        before, digits = before + digits[0], digits[1:]
    if not _BEFORE.fullmatch(before) or len(after.split()) > 2:
        return []

    readings = _by_decimal_mark(digits)
    has_currency = any(unicodedata.category(character) == "Sc" for character in before + after)
    if len(set(readings.values())) > 1:
        if parts["power"]:  # no one groups the thousands before an exponent
            readings = {mark: number for mark, number in readings.items() if mark in digits}
        elif mark := _decimal_mark(digits, evidence):
            readings = {mark: readings[mark]}
        elif has_currency:  # few prices have three decimals
            readings = {mark: number for mark, number in readings.items() if mark not in digits}
    is_negative = "-" in before or after.strip() == "-" or ("(" in before and after.endswith(")"))
    if (power := _scale(after, has_currency, evidence)) is None:
        return []
    power += int(parts["power"] or 0)
    return [_shifted(number, power, is_negative) for number in dict.fromkeys(readings.values())]


def number_spellings(number: Decimal) -> list[str]:
    """As JSON, the most faithful first. The last is what a client's double would make of it anyway."""
    spellings = []
    if abs(number.adjusted()) < MAX_DIGITS:
        spellings.append(f"{number:f}")
        spellings += [str(int(number))] if number == int(number) else []
    return [*spellings, f"{number:e}", *([repr(float(number))] if number != int(number) and float(number) else [])]


def _by_decimal_mark(digits: str) -> dict[str, Decimal]:
    readings = {}
    for mark, locale in _GROUPINGS:
        with contextlib.suppress(NumberFormatError, ArithmeticError):
            readings[mark] = parse_decimal(digits, locale, strict=True)
    return readings


def _decimal_mark(digits: str, evidence: Evidence) -> str | None:
    if evidence.conventions:
        return "," if evidence.conventions.decimal_mark == "," else "."
    return evidence.nearest(digits, _WITH_MARKS, _by_decimal_mark)


def _scale(after: str, has_currency: bool, evidence: Evidence) -> int | None:
    """The power of ten that the words after a number stand for. "5M" and "$5m" are millions, but "5 m" is metres.

    None for a multiple that is no such power.
    """
    if not (found := re.match(r"\s*([^\W\d_]+)", after)):
        return 0
    word, languages = found[1], vocabularies(evidence.locale)
    if word_key(word) in _OTHER_SCALES:
        return _OTHER_SCALES[word_key(word)]
    if word.isascii() and len(word) <= 3 and not has_currency:
        if len(word) == 1 and (after[0].isspace() or word not in "kKMB"):
            return 0
        # Other languages' abbreviations are units in English, such as "mil" and "md".
        languages = languages if after.startswith(".", found.end()) else languages[:2]
    # Chinese and Japanese join it to the unit, as in 3万円.
    words = [word, word[:2], word[0]] if unicodedata.east_asian_width(word[0]) == "W" else [word]
    powers = (conventions.scales.get(word_key(each)) for each in words for conventions in languages)
    return next(filter(None, powers), 6 if word == "MM" and has_currency else 0)


def _shifted(number: Decimal, power: int, is_negative: bool) -> Decimal:
    """Arithmetic would round it to 28 digits."""
    _, digits, exponent = number.as_tuple()
    return Decimal((is_negative, digits, int(exponent) + power))


def _from_words(text: str, evidence: Evidence) -> int | None:
    own = evidence.conventions.language if evidence.conventions else "en"
    for language in dict.fromkeys([own, "en"]):
        if language in _WORD_LANGUAGES:
            with contextlib.suppress(ValueError):
                return text2num(text, language)
    return None
