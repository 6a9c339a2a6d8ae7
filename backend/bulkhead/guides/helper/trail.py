"""An answer as its client gets it: the tokens that its matcher has accepted, and the place after each."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from bulkhead.guides.matcher import Matcher, has
from bulkhead.guides.places.cursor import Cursor, Mode, Place
from bulkhead.guides.places.outline import as_bytes
from bulkhead.guides.tokens import TokenMasks

_KEY_GUESSES = 4


class Trail:
    """It moves like its matcher. Texts have one character for each byte."""

    def __init__(self, table: TokenMasks, matcher: Matcher, cursor: Cursor, special_ids: Sequence[int]) -> None:
        """`special_ids` are those that the guide spells."""
        self.tokens: list[int] = []
        self.text = bytearray()
        self.sent = 0
        """How many of its tokens can no longer change."""
        self.edited = 0
        """How many lie before the end of its last edit. The later ones are the last of the model's context too."""
        self.matcher = matcher
        self._table = table
        self._cursor = cursor
        self._places = [cursor.first()]
        self._offsets = [0]
        self._markers = {as_bytes(table.specials[token]): token for token in special_ids}

    @property
    def place(self) -> Place:
        return self._places[-1]

    def accept(self, token: int) -> bool:
        if not self.matcher.accept(token):
            return False
        piece = self._table.pieces[token]
        self._places.append(self._cursor.after(self._places[-1], piece.decode("latin-1"), len(self.text)))
        self.tokens.append(token)
        self.text += piece
        self._offsets.append(len(self.text))
        return True

    def accept_all(self, tokens: Sequence[int]) -> int:
        """Up to one that is refused. Returns how many it took."""
        return next((index for index, token in enumerate(tokens) if not self.accept(token)), len(tokens))

    def rollback(self, count: int) -> None:
        if count:
            self.matcher.rollback(count)
            del self.tokens[-count:], self._places[-count:], self._offsets[-count:]
            del self.text[self._offsets[-1] :]

    @contextmanager
    def trial(self) -> Iterator[None]:
        """What it accepts meanwhile is rolled back."""
        length = len(self.tokens)
        yield
        self.rollback(len(self.tokens) - length)

    def takes(self, text: str) -> bool:
        """Accept all of it, or stay."""
        tokens = self.encode(text)
        if (count := self.accept_all(tokens)) < len(tokens):
            self.rollback(count)
        return count == len(tokens)

    def allows(self, text: str) -> bool:
        with self.trial():
            return self.takes(text)

    def can_end(self) -> bool:
        self.matcher.fill_mask(mask := np.empty_like(self._table.ordinary_mask))
        return has(mask, self._table.eos_ids[0])

    def place_before(self, index: int) -> Place:
        return self._places[index]

    def offset_of(self, index: int) -> int:
        """Where that token begins."""
        return self._offsets[index]

    def index_at(self, offset: int) -> int:
        """Of the token that has this byte."""
        return bisect_right(self._offsets, offset) - 1

    def encode(self, text: str) -> list[int]:
        """In its usual tokens. The name of one of the guide's markers stands for that token."""
        names = "|".join(map(re.escape, sorted(self._markers, key=len, reverse=True))) or "(?!)"
        tokens: list[int] = []
        for index, part in enumerate(re.split(f"({names})", text)):
            tokens += [self._markers[part]] if index % 2 else self._table.encode_bytes(part.encode("latin-1"))
        return tokens

    def likely_key(self) -> str:
        """The rest of the key that has been begun, if the model keeps to the schema's order, as it mostly does."""
        mode, pending, _, frame, *_ = self.place
        if mode is not Mode.KEY or not frame or not (begun := pending.lstrip()).startswith('"'):
            return ""
        keys = frame.expected.keys
        following = frame.expected.key_positions.get(str(frame.step), -1) + 1
        for key in (keys[following : following + _KEY_GUESSES] + keys[:_KEY_GUESSES])[:_KEY_GUESSES]:
            rest = f'"{key}"'.removeprefix(begun)
            if len(rest) < len(key) + 2 and rest and self.allows(as_bytes(rest)):
                return rest
        return ""
