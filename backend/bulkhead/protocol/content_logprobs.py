"""The logprobs of only those tokens that spell an answer's content, for an API that gives them with that text."""

import codecs
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bulkhead.protocol.request import Logprobs


class _Token(NamedTuple):
    id: int
    logprobs: Logprobs
    characters: range
    """Of the model's text. A part of a character has all of that character."""


class ContentTokens:
    """Holds each token until the parser has said what its text is."""

    def __init__(self, pieces: Sequence[bytes], hidden: Collection[int]) -> None:
        """`pieces` are the bytes of each token id. The `hidden` tokens are left out of the model's text."""
        self._pieces = pieces
        self._hidden = hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0
        self._waiting: deque[_Token] = deque()

    def add(self, token_ids: Sequence[int], logprobs: Sequence[Logprobs]) -> None:
        for token, own in zip(token_ids, logprobs, strict=True):
            if token in self._hidden:
                continue
            start = self._length
            self._length += len(self._decoder.decode(self._pieces[token]))
            ends_inside_character = self._decoder.getstate()[0]
            end = self._length + 1 if ends_inside_character else self._length
            self._waiting.append(_Token(token, own, range(start, end)))

    def take(self, content: deque[range], before: float) -> tuple[list[int], list[Logprobs]]:
        """The tokens in those parts of the model's text that start `before` a position. It uses those parts up."""
        taken = []
        while content and content[0].start < before:
            part = content.popleft()
            while self._waiting and self._waiting[0].characters.start < part.stop:
                token = self._waiting.popleft()
                if token.characters.stop > part.start:
                    taken.append(token)
        return [token.id for token in taken], [token.logprobs for token in taken]
