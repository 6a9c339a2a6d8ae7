"""Guesses the next token from what followed the same few tokens earlier in the prompt or the output."""

from collections.abc import Iterable, Sequence

LENGTHS = (6, 4, 3, 2, 1)
_WINDOW = 32768


class Ngrams:
    """Holds one character for each token, so that `str.rfind` does the search and there is no index to build."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._history = "".join(map(chr, tokens[-_WINDOW:]))

    def extend(self, tokens: Iterable[int]) -> None:
        self._history = (self._history + "".join(map(chr, tokens)))[-_WINDOW:]

    def guess(self, draft: Iterable[int]) -> tuple[int, int] | None:
        """The token to follow the history and `draft`, and the length of the match behind it."""
        text = self._history + "".join(map(chr, draft))
        for length in LENGTHS:
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                return ord(text[start + length]), length
        return None
