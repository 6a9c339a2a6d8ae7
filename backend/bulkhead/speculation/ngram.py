"""Guesses the next token from what followed the same few tokens earlier in the prompt or the output."""

from array import array
from collections.abc import Sequence

LENGTHS = (1, 2, 3, 4, 6)
_WINDOW = 32768


class Ngrams:
    """Holds one character for each token, so that `str.rfind` does the search and there is no index to build."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._history = as_text(tokens[-_WINDOW:])

    def extend(self, tokens: Sequence[int]) -> None:
        self._history = (self._history + as_text(tokens))[-_WINDOW:]

    def tail(self, draft: Sequence[int], length: int) -> str:
        """The last tokens of the history and `draft`."""
        return (self._history[-length:] + as_text(draft))[-length:]

    def guess(self, draft: Sequence[int]) -> tuple[int, int] | None:
        """The token to follow the history and `draft`, and the length of the match behind it."""
        text = self._history + as_text(draft)
        guess, end = None, len(text) - 1
        for length in LENGTHS:  # a longer match holds each shorter one, so it cannot end later
            if length > end or (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = start + length
            guess = ord(text[end]), length
        return guess


def as_text(tokens: Sequence[int]) -> str:
    return str(tokens if isinstance(tokens, memoryview) else array("i", tokens), "utf-32-le", "surrogatepass")
