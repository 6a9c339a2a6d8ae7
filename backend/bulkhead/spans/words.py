"""Finding a string in a text, apart from case, spacing and punctuation. Its letters, digits and symbols must match."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator

import regex

from bulkhead.guides.ir.predicates import splits_word

_RUN = regex.compile(r"\d+|[\p{L}\p{M}\p{Nl}\p{No}]+|[\p{S}%&#@]|(?<!\w)-(?=\d)")
"""The last is a minus sign."""
_SPACING = regex.compile(r"[\s,]")


def word_key(text: str) -> str:
    """Two texts say the same if their keys are equal. A text with no word is its own key."""
    return "".join(key for key, _, _ in _runs(text)) or text.strip()


class WordIndex:
    def __init__(self, text: str) -> None:
        self._text = text
        self._key_starts, self._starts, self._ends = array("l"), array("l"), array("l")
        keys, length = [], 0
        for key, start, end in _runs(text):
            keys.append(key)
            self._key_starts.append(length)
            self._starts.append(start)
            self._ends.append(end)
            length += len(key)
        self._key_starts.append(length)
        self._keys = "".join(keys)

    def find(self, value: str) -> Iterator[range | None]:
        """None for each match that is only part of a word, so that the caller can bound the work."""
        if not (runs := list(_runs(value))):
            at = self._text.find(marks := value.strip())
            yield range(at, at + len(marks)) if marks and at >= 0 else None
            return
        wanted = "".join(key for key, _, _ in runs)
        before, after = value[: runs[0][1]].lstrip(), value[runs[-1][2] :].rstrip()
        at = self._keys.find(wanted)
        while at >= 0:
            start, end = self._offset(at, is_end=False), self._offset(at + len(wanted), is_end=True)
            if start is None or end is None or splits_word(self._text, start) or splits_word(self._text, end):
                yield None
            else:  # with the value's own outer punctuation, where the text has that too
                start -= len(before) if self._text.endswith(before, 0, start) else 0
                yield range(start, end + len(after) if self._text.startswith(after, end) else end)
            at = self._keys.find(wanted, at + 1)

    def _offset(self, key_offset: int, is_end: bool) -> int | None:
        """None inside a word whose case folding changes its length, such as "Straße"."""
        run = bisect_right(self._key_starts, key_offset - 1 if is_end else key_offset) - 1
        if key_offset == self._key_starts[run]:
            return self._starts[run]
        if key_offset == self._key_starts[run + 1]:
            return self._ends[run]
        is_even = self._key_starts[run + 1] - self._key_starts[run] == self._ends[run] - self._starts[run]
        return self._starts[run] + key_offset - self._key_starts[run] if is_even else None


def _runs(text: str) -> Iterator[tuple[str, int, int]]:
    """The key and the place of each. A gap between digits is a run too, since 1.5 is neither 15 nor 1-5."""
    digits_end = 0
    for run in _RUN.finditer(text):
        word, (start, end) = run[0], run.span()
        if digits_end and word.isdecimal():
            yield _SPACING.sub("", text[digits_end:start]) or " ", digits_end, start
        yield word.casefold(), start, end
        digits_end = end if word.isdecimal() else 0
