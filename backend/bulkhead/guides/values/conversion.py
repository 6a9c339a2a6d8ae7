"""The values that a scalar may stand for, where the schema does not take it as the model wrote it."""

import mimetypes
import re
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

from bulkhead.guides.ir.expressions import ANY_TEXT
from bulkhead.guides.places.expected import Expected
from bulkhead.guides.values import dates
from bulkhead.guides.values.evidence import Evidence
from bulkhead.guides.values.numbers import number_spellings, read_number
from bulkhead.guides.values.quotations import find_span

_MAX_LENGTH = 200
"""Of a text that may be a number."""
_NOTHING = ("null", "none", "nil", "undefined", "nan", "n/a", "")
_TRUTH = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
_ADDRESS = re.compile(r"(?:[\w-]+\.)+[^\W\d_]{2,}(?::\d+)?(?:[/?#].*)?")
_FILE_SUFFIXES = frozenset(mimetypes.MimeTypes().types_map[True])
_CODE_GAPS = re.compile(r"(?<=\w)-(?=\w)|[\s()]")
_SHORTEST_CODE = 7


class Scalar(NamedTuple):
    text: str
    """A string's own characters, or else JSON."""
    is_string: bool = False


NULL = Scalar("null")

Reading = list[Scalar]
"""One value, in each spelling that a schema might ask for."""


def load_languages() -> None:
    """It takes half a second, which no request should wait for."""
    evidence = Evidence(None, str)
    dates.read_date("1 nothing 2", evidence)
    dates.read_duration("1 nothing", evidence)
    read_number("1,234.5", evidence)


def means_nothing(written: Scalar) -> bool:
    """Of the strings, only those that are no words: "None" may be an answer."""
    return written.text.strip().casefold() in (("null", "n/a", "") if written.is_string else _NOTHING)


def conversions(written: Scalar, expected: Expected, evidence: Evidence) -> Iterator[list[Reading]]:
    """The closest first. Each has several readings if the text is ambiguous. None changes what the text means."""
    text = written.text.strip()
    if date := dates.unswapped(text, evidence):
        yield [_strings(expected, date)]
    if (label := expected.label_like(written.text)) is not None:
        yield [[Scalar(label, is_string=True)]]
    if means_nothing(written):
        return
    if any(isinstance(member, bool) for member in expected.constants) and text.casefold() in _TRUTH:
        yield [[Scalar(_TRUTH[text.casefold()])]]
    if written.is_string and not expected.numbers:
        yield [_strings(expected, written.text, text)]
    if expected.numbers or any(type(member) in (int, float) for member in expected.constants):
        readings = _numbers(text, evidence)
        if len(readings) > 1 and all(shape.whole for shape in expected.numbers):  # "1,000" is not 1.000
            readings = [reading for reading in readings if "." not in reading[0].text] or readings
        yield readings
    yield [_strings(expected, text)]
    if any(shape.from_input for shape in expected.strings):
        yield [_strings(expected, *filter(None, [find_span(text, evidence.sources)]))]
    elif any(shape.language != ANY_TEXT for shape in expected.strings):
        yield from _formatted(text, expected, evidence)


def rounded(written: Scalar, expected: Expected, evidence: Evidence) -> Reading:
    """For an integer. Under the mask, the model would drop the point of 98.2 and write 982."""
    is_possible = any(shape.whole for shape in expected.numbers) and len(written.text) <= _MAX_LENGTH
    if not is_possible or len(numbers := read_number(written.text, evidence)) != 1:
        return []
    return [Scalar(text) for text in number_spellings(numbers[0].to_integral_value(ROUND_HALF_UP))]


def cut(written: Scalar, expected: Expected) -> Reading:
    """To the whole words that fit. Only a text without gaps, such as Chinese, is cut at the limit."""
    if not (limit := expected.max_length) or len(written.text) <= limit:
        return []
    gaps = [gap.start() for gap in re.finditer(r"[\s,;:]*\s", written.text[: limit + 1]) if gap.start()]
    return [Scalar(written.text[: gaps[-1] if gaps else limit], is_string=True)]


def _strings(expected: Expected, *texts: str) -> Reading:
    fitting = (text for text in dict.fromkeys(texts) if any(shape.admits(text) for shape in expected.strings))
    return [Scalar(text, is_string=True) for text in fitting]


def _numbers(text: str, evidence: Evidence) -> list[Reading]:
    readings = []
    for number in read_number(text, evidence) if len(text) <= _MAX_LENGTH else ():
        shares = number_spellings(number / Decimal(100)) if text.endswith("%") else []  # where 45 is out of range
        readings.append([Scalar(each) for each in (*number_spellings(number), *shares)])
    return readings


def _formatted(text: str, expected: Expected, evidence: Evidence) -> Iterator[list[Reading]]:
    """For a string with a format or a pattern."""
    yield [_strings(expected, text.upper(), text.lower(), text.title())]
    if "@" in text:
        yield [_strings(expected, text.removeprefix("mailto:"), f"mailto:{text}")]
    is_file = "/" not in text and not text.startswith("www.") and PurePosixPath(text).suffix.lower() in _FILE_SUFFIXES
    if (_ADDRESS.fullmatch(text) and not is_file) or "://" in text:
        address = text if "://" in text else f"https://{text}"
        yield [_strings(expected, address, quote(address, safe="%/:?#[]@!$&'()*+,;="))]
    if len(text) > _MAX_LENGTH:
        return
    yield [_strings(expected, duration) for duration in dates.read_duration(text, evidence)]
    yield [_strings(expected, *dates.date_spellings(moment)) for moment in dates.read_date(text, evidence)]
    if time := dates.read_time(text, evidence):
        yield [_strings(expected, *dates.time_spellings(time))]
    if len(code := _CODE_GAPS.sub("", text)) >= _SHORTEST_CODE:  # such as a telephone or an account number
        yield [_strings(expected, code, code.upper())]
    yield [_strings(expected, *(each.text for each in reading)) for reading in _numbers(text, evidence)]
