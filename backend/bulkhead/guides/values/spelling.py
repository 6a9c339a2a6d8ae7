"""Reads a scalar as the model spelt it, and finds its end. Texts have one character for each byte."""

import json
import re
from enum import Enum, auto
from typing import NamedTuple

from bulkhead.guides.places.cursor import SPACE, Place, Value, tags_of
from bulkhead.guides.places.outline import as_bytes
from bulkhead.guides.values.conversion import Scalar
from bulkhead.guides.values.evidence import Evidence
from bulkhead_render.parsing.notations import GEMMA_QUOTE, dumps

_KEYWORDS = ("null", "none", "nil", "undefined", "nan", "n/a", "true", "false")
_BARE_END = r"""[\r\n}\])"<]|[ \t](?://|#|/\*)"""
_BARE_END_IN_ARRAY = re.compile(_BARE_END + "|,")
_BARE_END_ELSEWHERE = re.compile(_BARE_END + "|,(?= ?[^ 0-9]|  )")
_IN_BRACKETS = re.compile(r"\([^()\n]*\)?")
_AFTER_STRING = re.compile(r"[ \t]*[,}\])\r\n<]")
_LINE_END = re.compile(r"[ \t,}\]]*(\r?\n|\Z)")
_FAULT = re.compile(r"""\\u[0-9a-fA-F]{4}|\\.?|["\x00-\x1f]""", re.DOTALL)
_NO_ESCAPE = re.compile(r"""(?:[^\\]|\\["'\\/bfnrt]|\\u[0-9a-fA-F]{4})*+\\.""", re.DOTALL)
_WORD = re.compile(r"\\[a-z]*")


class Unread(Enum):
    NEEDS_MORE = auto()
    NO_SCALAR = auto()
    """The model has begun something else, which the mask can steer without changing a value."""
    ENDED_EARLIER = auto()
    """What looked like a quote inside a string was its end."""


class Spelling(NamedTuple):
    scalar: Scalar
    start: int
    end: int
    repaired: str = ""
    """For a string in quotes: as JSON, with only its faults changed."""
    missing: str | None = None
    """If the model has not finished it: what would close it."""


def decoded(text: str) -> str:
    return text.encode("latin-1").decode(errors="ignore")


def literal(scalar: Scalar, place: Place) -> str:
    """In the notation of `place`."""
    if not scalar.is_string or not place.notation or tags_of(place):
        return as_bytes(scalar.text)
    return as_bytes(GEMMA_QUOTE + scalar.text + GEMMA_QUOTE if place.notation.syntax == "gemma" else dumps(scalar.text))


class SpellingReader:
    """For one scalar. `place` is where its value was open, and the text before `fixed` has been sent."""

    def __init__(self, place: Place, value: Value, fixed: int, evidence: Evidence, is_misread: bool) -> None:
        self._is_misread = is_misread
        self._place, self._value, self._fixed, self._evidence = place, value, fixed, evidence

    def read(self, text: str, is_over: bool, is_spent: bool) -> Spelling | Unread:
        """`text` is the whole answer. The model has ended it if it `is_over`, and may not go on if it `is_spent`."""
        value, tags = self._value, tags_of(self._place)
        start = value.start if value.start >= 0 else len(text) - len(text[value.anchor :].lstrip(SPACE))
        if not self._place.notation:
            spelling = self._label(text, start, is_over or is_spent)
        elif not value.closing and not self._begins_scalar(text[start : start + 16]):
            return Unread.NO_SCALAR
        elif tags:
            spelling = _between(text, start, "", as_bytes(tags.value_close))
        elif text.startswith(GEMMA_QUOTE, start):
            spelling = _between(text, start, GEMMA_QUOTE, GEMMA_QUOTE)
        elif text[start] in "\"'":
            spelling = self._quoted(text, start, is_over or is_spent)
        else:
            spelling = self._bare(text, start, is_over)
        if spelling.missing is None:
            return spelling
        is_spent = is_spent or is_over or (not self._place.notation and not self._may_become_label(spelling))
        if value.closing == '"' and value.stop >= 0 and '"' not in text[value.stop :].partition("\n")[0]:
            return Unread.ENDED_EARLIER if is_spent or "\n" in text[value.stop :] else Unread.NEEDS_MORE
        return spelling if is_spent else Unread.NEEDS_MORE

    def _begins_scalar(self, start: str) -> bool:
        expected, word = self._value.expected, start.lstrip("\"'").lower()
        if self._value.start >= 0:
            return True
        if not start or start[0] in "{[]}),:`" or (not self._value.frame and (expected.objects or expected.arrays)):
            return False
        is_keyword = start[0].isalpha() and any(each[: len(word)] == word[: len(each)] for each in _KEYWORDS)
        if not expected.has_scalars:
            return is_keyword
        # Words that lack only their quotes come as well inside them, and may be too many for the budget.
        return not expected.is_text or (bool(self._value.frame) and (is_keyword or not start[0].isalpha()))

    def _label(self, text: str, start: int, is_over: bool) -> Spelling:
        """A model goes on after a choice, as in "Yes, they do". So it is the longest that ends with a word."""
        written = decoded(text[start:])
        if not is_over and self._value.expected.may_become_label(written):
            return Spelling(Scalar(written.strip(), is_string=True), start, len(text), missing="")
        for end in reversed([found.end() for found in re.finditer(r"\w(?!\w)|[^\w\s]", written)]):
            if self._value.expected.label_like(written[:end]) is not None:
                return Spelling(Scalar(written[:end].strip(), True), start, start + len(written[:end].encode()))
        return Spelling(Scalar(written.strip(), is_string=True), start, len(text), missing="")

    def _may_become_label(self, spelling: Spelling) -> bool:
        return self._value.expected.may_become_label(spelling.scalar.text)

    def _bare(self, text: str, start: int, is_over: bool) -> Spelling:
        frame = self._value.frame
        ends = _BARE_END_IN_ARRAY if frame and frame.bracket == "[" else _BARE_END_ELSEWHERE
        unbracketed = _IN_BRACKETS.sub(lambda found: "_" * len(found[0]), text[start:])
        found = ends.search(unbracketed, 1)
        written = text[start : start + found.start() if found else None].rstrip(SPACE + ("," if is_over else ""))
        return Spelling(Scalar(decoded(written)), start, start + len(written), missing=None if found or is_over else "")

    def _quoted(self, text: str, start: int, is_over: bool) -> Spelling:
        quote, is_inside = text[start], False
        for found in re.compile(rf"\\.|{quote}", re.DOTALL).finditer(text, start + 1):
            at, after = found.span()
            if found[0] == quote and not is_inside:
                if _AFTER_STRING.match(text, after) or (is_over and not text[after:].strip(SPACE)):
                    return self._string(text, start, at, after)
                is_inside = quote == '"' and not text[at - 1].isdigit()  # as in 5" nails
            elif found[0] == quote or (found[0] == "\\" + quote and _NO_ESCAPE.match(text, start + 1, at)):
                # One quote may end both a quotation and the string, and a path may end with a backslash.
                if (line_end := _LINE_END.match(text, after)) and (line_end[1] or is_over):
                    return self._string(text, start, after if found[0] == quote else at + 1, after)
                is_inside &= found[0] != quote
        return self._string(text, start, len(text), len(text))._replace(missing=quote)

    def _string(self, text: str, start: int, content_end: int, end: int) -> Spelling:
        has_plain_backslashes = self._is_misread or bool(_NO_ESCAPE.match(text[:content_end] + " ", start + 1))

        def mended(found: re.Match[str]) -> str:
            fault, at = found[0], start + 1 + found.start()
            if fault[0] != "\\":
                return dumps(fault)[1:-1]
            if fault == "\\'":
                return "'"
            if len(fault) > 2 or fault[1:] in ('"', "\\", "/") or at + len(fault) <= self._fixed:
                return fault
            is_escape = fault[1:] in tuple("bfnrt") and not (has_plain_backslashes and self._is_command(text, at))
            return fault if is_escape else dumps(fault)[1:-1]

        repaired = '"' + _FAULT.sub(mended, text[start + 1 : content_end]) + '"'
        characters = json.loads(decoded(repaired)).encode(errors="ignore").decode()  # without half a surrogate pair
        return Spelling(Scalar(characters, is_string=True), start, end, repaired)

    def _is_command(self, text: str, at: int) -> bool:
        """In a string that has other plain backslashes: whether this one is too, though it could be an escape."""
        word = found[0] if (found := _WORD.match(text, at)) else ""
        if word[1] in "bf":
            return True
        return len(word) > 2 and (word[1] != "n" or word in self._evidence.prompt)


def _between(text: str, start: int, opening: str, closing: str) -> Spelling:
    """Without an `opening`, the closing is not a part of it."""
    if (end := text.find(closing, start + len(opening))) < 0:
        written = text[start + len(opening) :]
        return Spelling(
            Scalar(decoded(written), is_string=bool(opening)), start, len(text), missing=closing if opening else ""
        )
    if opening:  # only what follows tells whether the model wants to go on
        scalar, end = Scalar(decoded(text[start + len(opening) : end]), is_string=True), end + len(closing)
        return Spelling(scalar, start, end, missing=None if text[end:].strip(SPACE) else "")
    written = text[start:end].rstrip(SPACE)
    return Spelling(Scalar(decoded(written).strip("\"'")), start, start + len(written))
