"""Guesses how a word that is being copied goes on, however the input split it into tokens."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bulkhead.protocol.tokens import TokenTable

KINDS = {"text-inside": 0.8, "text-next": 0.6, "text-after": 0.3}
"""With their first rates: the rest of a word, a next word that looks like the last, and whatever else follows one."""
_WINDOW = 1 << 16
_TAIL, _TAIL_TOKENS = 48, 24
_MOST_TRIES = 16
_WORD_BYTES = rb"\w\x80-\xff"
_WORD_START = re.compile(rb"(?<![%b])[%b]" % (_WORD_BYTES, _WORD_BYTES))
_IN_WORD = re.compile(rb"[%b]" % _WORD_BYTES)
_GOES_ON = re.compile(rb"[-.,:/@']?[%b]" % _WORD_BYTES)


class TextGuess(NamedTuple):
    token: int
    kind: str


class TextLookup:
    """It searches only the prompt. What the answer repeats of itself has the same tokens, and n-grams find that."""

    def __init__(self, table: TokenTable, prompt: Sequence[int]) -> None:
        self._table = table
        self._source = table.join(prompt[-_WINDOW // 4 :])
        self._tail = b""

    def extend(self, tokens: Sequence[int]) -> None:
        kept = self._tail if len(tokens) <= _TAIL_TOKENS else b""
        self._tail = (kept + self._table.join(tokens[-_TAIL_TOKENS:]))[-_TAIL:]

    def guess(self, draft: Iterable[int]) -> TextGuess | None:
        """By the longest run of the last words that the prompt has."""
        tail = (self._tail + self._table.join(draft))[-_TAIL:]
        phrase = tail[max(tail.rfind(b'"'), tail.rfind(b"\n")) + 1 :]
        starts = [word.start() for word in _WORD_START.finditer(phrase)][-3:]
        if not starts or phrase[starts[-1] :] not in self._source:
            return None
        for start in starts:
            if (end := self._find(phrase[start:])) is None:
                continue
            following = self._source[end : end + 16]
            if (token := self._table.first_token(following)) is None:
                return None
            if _GOES_ON.match(following):
                return TextGuess(token, "text-inside")
            alike = following[:1] == b" " and _case(following[1:2]) == _case(phrase[starts[-1] :][:1])
            return TextGuess(token, "text-next" if alike else "text-after")
        return None

    def _find(self, text: bytes) -> int | None:
        """The end of its last occurrence at the start of a word."""
        limit = len(self._source)
        for _ in range(_MOST_TRIES):
            if (start := self._source.rfind(text, 0, limit)) < 0:
                break
            if not start or not _IN_WORD.match(self._source, start - 1):
                return start + len(text)
            limit = start + len(text) - 1
        return None


def _case(character: bytes) -> tuple[bool, bool]:
    return character.isupper(), character.isdigit()
