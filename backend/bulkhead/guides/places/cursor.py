"""Follows the text that a matcher has accepted, and so knows which value is being written.

The text is valid as far as it goes, so nothing is checked. A `Place` never changes, which makes going back free.
"""

import json
import re
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from bulkhead.guides.places.expected import Expected
from bulkhead.guides.places.outline import Outline, Root, as_bytes
from bulkhead_render.parsing.notations import GEMMA_QUOTE, Notation, Tags
from bulkhead_render.translation.lexer import string_content_end
from bulkhead_render.translation.translator import START

SPACE = " \t\r\n"
TAGS = "<"
"""Stands for the bracket of arguments that are written between tags."""
CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}

_KEY = re.compile(
    r"""\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|<\|"\|>(.*?)<\|"\|>|([^\s"'<})][^:=]*))\s*[:=]""",
    re.ASCII | re.DOTALL,
)
_GAP = re.compile(r'\s*(?:"(?:[^"\\]|\\.)*"\s*)?', re.ASCII | re.DOTALL)
"""Before a key, or between it and its colon."""
_BARE = re.compile(r"[\w.+-]*", re.ASCII)
_SINGLE_QUOTED = re.compile(r"(?:[^'\\]+|\\.|'[A-Za-z])*+", re.DOTALL)


class Mode(Enum):
    LEAD = auto()
    """Reasoning may begin, or the answer."""
    SKIPPING = auto()
    """Up to the text `Place.until`."""
    START = auto()
    PROSE = auto()
    KEY = auto()
    VALUE = auto()
    """Before it."""
    STRING = auto()
    BARE = auto()
    """In a scalar without quotes."""
    AFTER = auto()


class Frame(NamedTuple):
    """An open object or array, and its latest member."""

    bracket: str
    expected: Expected
    parent: "Frame | None"
    member_start: int
    """Where the comma before that member is, or where the members begin."""
    step: str | int = ""
    """Its key or its index."""
    is_first: bool = True


class Value(NamedTuple):
    frame: Frame | None
    expected: Expected
    anchor: int
    """Where the whitespace before it begins."""
    start: int = -1
    closing: str = ""
    """What ends it, if it is a string or stands between tags."""
    stop: int = -1

    @property
    def pointer(self) -> str:
        steps, frame = [], self.frame
        while frame:
            steps.append("/" + str(frame.step).replace("~", "~0").replace("/", "~1"))
            frame = frame.parent
        return "".join(reversed(steps))


class Place(NamedTuple):
    mode: Mode
    pending: str = ""
    """The end of the text, whose meaning depends on what follows."""
    notation: Notation | None = None
    frame: Frame | None = None
    value: Value | None = None
    """The scalar that is next or under way, or else the last one."""
    until: str = ""
    then: Mode = Mode.START
    """The mode after `until`."""

    @property
    def is_in_gap(self) -> bool:
        """Whether whitespace here is only the layout of an object or array."""
        if not self.frame or self.frame.bracket == TAGS or self.mode not in (Mode.KEY, Mode.VALUE, Mode.AFTER):
            return False
        return bool(_GAP.fullmatch(self.pending))


_Read = tuple[Place, int] | None
"""The next place and how many characters lead there, or None if that takes more text."""


class Cursor:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._readers: dict[Mode, Callable[[Place, str, int], _Read]] = {
            Mode.LEAD: self._in_lead,
            Mode.SKIPPING: self._skipping,
            Mode.START: self._at_start,
            Mode.PROSE: self._in_prose,
            Mode.KEY: _at_key,
            Mode.VALUE: _at_value,
            Mode.STRING: _in_string,
            Mode.BARE: _in_bare,
            Mode.AFTER: _after_value,
        }

    def first(self) -> Place:
        if not (reasoning := self._outline.guide.reasoning):
            return self._beginning(0)
        return Place(Mode.SKIPPING if reasoning.opened else Mode.LEAD, until=as_bytes(reasoning.close))

    def after(self, place: Place, piece: str, offset: int) -> Place:
        """`offset` is the length of the text before `piece`."""
        if place.mode is Mode.STRING and place.value and place.value.closing == '"':
            if not (place.pending or '"' in piece or "\\" in piece):
                return place
        elif not self._outline.roots:
            return place
        text, offset = place.pending + piece, offset - len(place.pending)
        while text and (read := self._readers[place.mode](place, text, offset)):
            place, count = read
            text, offset = text[count:], offset + count
        return place if text == place.pending else place._replace(pending=text)

    def _beginning(self, offset: int) -> Place:
        if self._outline.guide.kind == "structural_tag" or START not in self._outline.roots:
            return Place(Mode.START)
        return _entered(self._outline.roots[START], offset)

    def _in_lead(self, place: Place, text: str, offset: int) -> _Read:
        reasoning, start = self._outline.guide.reasoning, text.lstrip(SPACE)
        if reasoning and start.startswith(opening := as_bytes(reasoning.open)):
            return place._replace(mode=Mode.SKIPPING), len(text) - len(start) + len(opening)
        return None if opening.startswith(start) else (self._beginning(offset), 0)

    def _skipping(self, place: Place, text: str, offset: int) -> _Read:
        if (found := text.find(place.until)) < 0:
            return (place, len(text) - len(place.until)) if len(text) > len(place.until) else None
        end = found + len(place.until)
        if place.then is Mode.START:
            return self._beginning(offset + end), end
        if place.then is Mode.KEY:
            return _next_member(place, offset + end), end
        return place._replace(mode=place.then, value=place.value and place.value._replace(anchor=offset + end)), end

    def _at_start(self, place: Place, text: str, offset: int) -> _Read:
        """Of a structural tag, whose answer may be either calls or JSON."""
        labels, root, start = self._outline.labels, self._outline.roots.get(START), text.lstrip(SPACE)
        if not start or labels.undecided(start, 0):
            return None
        if root and not labels.longest(start, 0):
            kinds = {"{": root.expected.objects, "[": root.expected.arrays, '"': root.expected.has_scalars}
            if kinds.get(start[0]) or (root.notation and root.notation.syntax != "json"):
                return _entered(root, offset), 0
        return Place(Mode.PROSE), 0

    def _in_prose(self, place: Place, text: str, offset: int) -> _Read:
        labels = self._outline.labels
        if labels.undecided(text, 0):
            return None
        if label := labels.longest(text, 0):
            return _entered(self._outline.roots[label], offset + len(label)), len(label)
        found = labels.first_character.search(text, 1)
        return place, found.start() if found else len(text)


def _entered(root: Root, offset: int) -> Place:
    notation, expected = root.notation, root.expected
    if notation is None:
        return Place(Mode.BARE, value=Value(None, expected, offset, start=offset))
    if isinstance(notation.syntax, Tags) or notation.syntax == "python":
        bracket = "(" if notation.syntax == "python" else TAGS
        return Place(Mode.KEY, notation=notation, frame=Frame(bracket, expected, None, offset))
    place = Place(Mode.VALUE, notation=notation, value=Value(None, expected, offset))
    if notation.after_index:
        return place._replace(mode=Mode.SKIPPING, until=as_bytes(notation.after_index), then=Mode.VALUE)
    return place


def tags_of(place: Place) -> Tags | None:
    """If its value is an argument that stands between them."""
    frame, syntax = place.frame, place.notation and place.notation.syntax
    return syntax if frame and frame.bracket == TAGS and isinstance(syntax, Tags) else None


def _at_key(place: Place, text: str, offset: int) -> _Read:
    assert place.frame
    if tags := tags_of(place):
        found, opening = _tagged_key(tags).match(text), as_bytes(tags.key_open).lstrip(SPACE)
        if not found and not opening.startswith(text.lstrip(SPACE)[: len(opening)]):
            return Place(Mode.PROSE), 0
    elif (start := text.lstrip(SPACE))[:1] in ("}", ")"):
        return _closed(place), len(text) - len(start) + 1
    else:
        found = _KEY.match(text)
    if not found:
        return None
    key = found[found.lastindex or 0].encode("latin-1").decode(errors="replace")
    if "\\" in key and not tags and found[1]:
        key = _unescaped(key)
    return _before_value(place, place.frame._replace(step=key), offset + found.end()), found.end()


def _unescaped(key: str) -> str:
    try:
        return json.loads(f'"{key}"')
    except ValueError:  # in Python's notation
        return key


@cache
def _tagged_key(tags: Tags) -> re.Pattern[str]:
    key_open, key_close, after_key, *openings = (
        re.escape(as_bytes(text))
        for text in (
            tags.key_open.lstrip(SPACE),
            tags.key_close,
            tags.after_key,
            tags.value_open,
            tags.string_open or "",
        )
    )
    value_open = "|".join(openings if tags.string_open else openings[:1])
    return re.compile(rf"\s*{key_open}(.*?){key_close}(?:{after_key})?(?:{value_open})", re.ASCII | re.DOTALL)


def _before_value(place: Place, frame: Frame, offset: int) -> Place:
    value = Value(frame, frame.expected.child(frame.step), offset)
    return Place(Mode.VALUE, notation=place.notation, frame=frame, value=value)


def _at_value(place: Place, text: str, offset: int) -> _Read:
    value, tags = place.value, tags_of(place)
    assert value
    if tags and offset == value.anchor and tags.after_key and text.startswith(tags.after_key):
        return place, len(tags.after_key)
    if tags and (
        text[0] not in "{[" or value.expected.strings or not (value.expected.objects or value.expected.arrays)
    ):
        value = value._replace(start=offset, closing=as_bytes(tags.value_close))
        return place._replace(mode=Mode.STRING, value=value), 0
    if text[0] in SPACE:
        return place, len(text) - len(text.lstrip(SPACE))
    if text[0] == "]":
        return _closed(place), 1
    if text[0] in "{[":
        frame = Frame(text[0], value.expected, place.frame, offset + 1, step=0 if text[0] == "[" else "")
        inside = Place(Mode.KEY, notation=place.notation, frame=frame)
        return _before_value(inside, frame, offset + 1) if text[0] == "[" else inside, 1
    if len(text) < len(GEMMA_QUOTE) and GEMMA_QUOTE.startswith(text):
        return None
    quote = next(filter(text.startswith, ('"', "'", GEMMA_QUOTE)), "")
    value = Value(value.frame, value.expected, value.anchor, offset, quote)
    return Place(Mode.STRING if quote else Mode.BARE, "", place.notation, place.frame, value), len(quote)


def _in_string(place: Place, text: str, offset: int) -> _Read:
    assert place.value
    closing = place.value.closing
    if closing == '"':
        end = string_content_end(text, 0)
    elif closing == "'":
        end = found.end() if (found := _SINGLE_QUOTED.match(text)) else 0
        if end == len(text) - 1:  # a letter may yet make it an apostrophe
            return (place, end) if end else None
    elif (end := text.find(closing)) < 0:
        end = max(0, len(text) - len(closing) + 1)
    if not text.startswith(closing, end):
        return (place, end) if end else None
    end += len(closing)
    return _ended(place, offset + end), end


def _in_bare(place: Place, text: str, offset: int) -> _Read:
    if not place.notation:
        return place, len(text)
    end = found.end() if (found := _BARE.match(text)) else 0
    return (place if end == len(text) else _ended(place, offset + end)), end


def _ended(place: Place, offset: int) -> Place:
    assert place.value
    after = Place(Mode.AFTER, "", place.notation, place.frame, place.value._replace(stop=offset))
    return _next_member(after, offset) if tags_of(place) else after


def _after_value(place: Place, text: str, offset: int) -> _Read:
    if not place.frame:
        return Place(Mode.PROSE), 0
    if text[0] in SPACE:
        return place, len(text) - len(text.lstrip(SPACE))
    return (_next_member(place, offset) if text[0] == "," else _closed(place)), 1


def _next_member(place: Place, offset: int) -> Place:
    assert place.frame
    bracket, expected, parent, _, step, _ = place.frame
    if isinstance(step, int):
        return _before_value(place, Frame(bracket, expected, parent, offset, step + 1, False), offset + 1)
    return Place(Mode.KEY, "", place.notation, Frame(bracket, expected, parent, offset, step, False), place.value)


def _closed(place: Place) -> Place:
    after = Place(Mode.AFTER, notation=place.notation, frame=place.frame and place.frame.parent)
    if tags := tags_of(after):
        return after._replace(mode=Mode.SKIPPING, until=as_bytes(tags.value_close), then=Mode.KEY)
    return after
