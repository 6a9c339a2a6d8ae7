"""How likely a place is to be the one that a value came from, where its spelling stands in several."""

import re
from functools import lru_cache

_REACH = 60
"""How many characters before a value may hold its label."""
_NAME_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}|[^\W\d_A-Za-z]{2,}")
_JOINED_BEFORE = re.compile(r"(?:\d[/:.-]|[^\W\d_]-?)\Z")
_JOINED_AFTER = re.compile(r"[/:.-]\d|%")


def label_score(text: str, start: int, pointer: str) -> float:
    """From 0 to 1: how well the words before a place name the field, as "Total:" does `/total`."""
    if not (words := _name_words(pointer)):
        return 0
    before = text[max(0, start - _REACH) : start].casefold()
    score = 0.0
    for word in words:
        if (at := before.rfind(word)) >= 0:
            between = before[at + len(word) :]
            is_whole = not before[at - 1 : at].isalpha()
            weight = (1 if is_whole else 0.5) * 0.5 ** (between.count("\n") + len(re.findall(r"\d+", between)))
            score += weight * (1 - len(between) / (2 * _REACH))
    return score / len(words)


def is_embedded(text: str, place: range) -> bool:
    """Whether it is part of something longer, as 22 is of a date or a code."""
    before = _JOINED_BEFORE.search(text, max(0, place.start - 2), place.start)
    return bool(before or _JOINED_AFTER.match(text, place.stop))


@lru_cache(1024)
def _name_words(pointer: str) -> list[str]:
    name = next((step for step in reversed(pointer.split("/")) if not step.isdecimal()), "")
    return [word.casefold() for word in _NAME_WORD.findall(name[:_REACH])]
