"""Splitting a long text at its own boundaries, into parts that overlap."""

import re
from collections.abc import Iterable, Iterator

_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (r"\n\s*\n(?=#+ )", r"\n\s*\n", r"(?<=[.!?:])\n", r"\n", r"(?<=[.!?])\s+|(?<=[。！？])", r"\s+")
]
"""The strongest first: a heading, a paragraph or a page, a line, a sentence, a word."""
_OVERLAP = 0.2
_SENTENCE_END = re.compile(r"\n|[.!?。！？](?!\S)")
_SENTENCE_REACH = 300
_WORDS = re.compile(r"\w\W*\w\W*\w")


def split(text: str, whole: range, size: int) -> Iterator[range]:
    """Each has at most `size` characters. A text that fits is one part."""
    start = whole.start
    while whole.stop - start > size:
        end = _boundary(text, start + size * 2 // 3, start + size, last=True)
        yield range(start, end)
        shared = _OVERLAP * (end - start)
        start = _boundary(text, end - int(shared * 1.3), end - int(shared * 0.7), last=False)
    yield range(start, whole.stop)


def gaps(text: str, taken: Iterable[range]) -> Iterator[range]:
    """The stretches of a text that are outside the lines or sentences of these places, and that say something."""
    start = 0
    for place in [*sorted(taken, key=lambda place: place.start), range(len(text), len(text))]:
        before = [
            each.end() for each in _SENTENCE_END.finditer(text, max(0, place.start - _SENTENCE_REACH), place.start)
        ]
        end = before[-1] if before and place else place.start
        if _WORDS.search(text, start, end):
            yield range(start, end)
        after = _SENTENCE_END.search(text, place.stop, place.stop + _SENTENCE_REACH)
        start = max(start, after.end() if after else place.stop)


def _boundary(text: str, low: int, high: int, last: bool) -> int:
    """Where a new unit begins: the first or the last of the strongest kind between these offsets."""
    for pattern in _BOUNDARIES:
        if ends := [found.end() for found in pattern.finditer(text, low, high)]:
            return ends[-1 if last else 0]
    return high if last else low
