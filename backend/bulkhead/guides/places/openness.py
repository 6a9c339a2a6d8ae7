"""Where a model may leave its guide to spell a scalar, and how much of its answer may then still change."""

import re

from bulkhead.guides.places.cursor import Mode, Place, Value

_IN_VALUE = (Mode.VALUE, Mode.STRING, Mode.BARE)
_LONGEST_ESCAPE = len(r"\u0000")
_REACH = 128
"""How many bytes of a streamed string may be held back."""
_DOUBTFUL_ESCAPE = re.compile(rb"\\(?:[bfnrt](?![^a-z])|u[0-9A-Fa-f]{0,3}$|$)")
"""A later "\\alpha" shows that "\\theta" was no tab."""
_LAST_WORD = re.compile(rb"[\s,;:]*\S*$")
_SURELY_LAST = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.!?)")
"""After one of these, a quote does not open a quotation inside its string."""


def open_value(place: Place, text: bytearray) -> Value | None:
    """The scalar that the next token may begin or go on with."""
    value = place.value
    if not value or not value.expected.has_choice:
        return None
    if place.mode in _IN_VALUE:
        # Only JSON's own strings have anything that free text could get wrong.
        return None if value.closing not in ("", '"') and value.expected.is_text else value
    if value.stop < 0:
        return None
    if value.closing:
        return value if value.closing == '"' and value.stop == len(text) and text[-2] not in _SURELY_LAST else None
    # It may be "1 250", or, where a key would have to follow, "12,75".
    is_pause = len(text) == value.stop + 1 and (text[-1:] == b" " or place.mode is Mode.KEY)
    return value if is_pause and value.expected.numbers else None


def first_changeable(place: Place, value: Value | None, text: bytearray) -> int:
    """The offset up to which the client may be given `text`. `value` is the open one."""
    first = len(text)
    if value and _is_streamed(value, text):
        first = _unsettled_text(value, text)
    elif value:
        first = value.frame.member_start if value.frame and value.expected.is_optional else value.anchor
    if place.mode is Mode.KEY and place.frame and place.frame.expected.has_optional_members:
        first = min(first, place.frame.member_start)
    return first


def _is_streamed(value: Value, text: bytearray) -> bool:
    expected = value.expected
    return value.closing == '"' and expected.is_text and len(text) - value.start > _LONGEST_ESCAPE * expected.min_length


def _unsettled_text(value: Value, text: bytearray) -> int:
    start, first = max(value.start + 1, len(text) - _REACH), len(text) if value.stop < 0 else value.stop - 1
    if escape := _DOUBTFUL_ESCAPE.search(text, start):
        first = min(first, escape.start())
    if value.expected.max_length is not None and (word := _LAST_WORD.search(text, start)):
        first = min(first, word.start())
    return first
