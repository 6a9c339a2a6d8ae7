"""Sets of tokens as masks."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bulkhead.guides.matcher import Mask
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.protocol.tokens import TokenTable

# To a grammar, special token 7 is the text "\x1e7\x1f". A structural tag can spell that, a JSON string cannot hold it,
# and ordinary tokens cannot imitate it, because those with the first byte are masked under a structural tag.
MARK = "\x1e"
_MARKED = re.compile(MARK + "([0-9]+)\x1f")
_LONGEST_SPLIT = 12

Marking = Callable[[str], str]
"""Rewrites literal text so that each of a guide's markers in it stands for its token."""


def marked(token: int) -> str:
    return f"{MARK}{token}\x1f"


def pack(allowed: NDArray[np.bool_]) -> Mask:
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def unpack(mask: Mask) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_)


class Indents(NamedTuple):
    """For each token."""

    widths: NDArray[np.int64]
    """Its bytes of leading whitespace."""
    rest_ids: NDArray[np.int64]
    """The token for the rest, or -1."""
    blank: NDArray[np.bool_]


class TokenMasks(TokenTable):
    """The token table, with the sets of tokens that guides need.

    Every walk over the vocabulary is made here, once, so that no forked helper pays for one.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(Tokenizer.from_str(vocabulary.tokenizer_json), vocabulary.size, vocabulary.eos_ids)
        self.special_ids = {text: id for id, text in self.specials.items()}
        self.ordinary = np.array([bool(piece) for piece in self.pieces])
        self.ordinary[[*self.special_ids.values(), *self.eos_ids]] = False
        self.by_piece = {piece: id for id, piece in enumerate(self.pieces) if self.ordinary[id]}
        self.ordinary_mask = pack(self.ordinary)
        self.eos_mask = self.mask_of(self.eos_ids)
        self._joined = b"".join(self.pieces)
        self.lengths = np.array([len(piece) for piece in self.pieces])
        self._ends = np.cumsum(self.lengths)
        self._starts = np.concatenate([[0], self._ends[:-1]])
        self.marking_mask = self.mask_of(self.containing(MARK.encode()))
        self.indents = self._indents()
        self.blank_mask = pack(self.indents.blank)
        self.has_indents = b" " * 4 in self.by_piece
        """Whether an indent takes few tokens. GPT-2 has one for each space."""
        in_order = sorted(np.flatnonzero(self.ordinary).tolist(), key=self.pieces.__getitem__)
        self._sorted_pieces, self._sorted_ids = [self.pieces[id] for id in in_order], np.array(in_order)
        self._after_all = b"\xff" * int(self.lengths.max())
        self.usable = lru_cache(64)(self._usable)
        self.encode = lru_cache(4096)(self._encode)

    def text_of(self, token: int) -> bytes:
        """The bytes that a grammar matches: a special token is spelt by its mark."""
        return marked(token).encode() if token in self.specials else self.pieces[token]

    def _usable(self, special_ids: tuple[int, ...]) -> Mask:
        """The tokens that a grammar which spells these special ones may allow."""
        if not special_ids:
            return self.ordinary_mask
        return self.ordinary_mask & ~self.marking_mask | self.mask_of(special_ids) & ~self.eos_mask

    def by_next_byte(self, prefix: bytes) -> Iterator[tuple[bytes, NDArray[np.int64]]]:
        """The ordinary tokens that are longer than `prefix` and begin with it, grouped by their next byte."""
        pieces, width = self._sorted_pieces, len(prefix) + 1
        start = bisect_right(pieces, prefix)
        while start < len(pieces) and pieces[start].startswith(prefix):
            end = bisect_left(pieces, pieces[start][:width] + self._after_all, start)
            yield pieces[start][len(prefix) : width], self._sorted_ids[start:end]
            start = end

    def begins_a_longer_token(self, text: bytes) -> bool:
        after = bisect_right(self._sorted_pieces, text)
        return after < len(self._sorted_pieces) and self._sorted_pieces[after].startswith(text)

    def split(self, text: bytes) -> list[int]:
        """Into the longest ordinary tokens. Masks judge bytes, so any split will do. -1 stands for an unknown byte."""
        tokens, start = [], 0
        while start < len(text):
            piece = text[start : start + _LONGEST_SPLIT]
            while len(piece) > 1 and piece not in self.by_piece:
                piece = piece[:-1]
            tokens.append(self.by_piece.get(piece, -1))
            start += len(piece)
        return tokens

    def encode_marked(self, text: str) -> list[int]:
        parts = enumerate(_MARKED.split(text))
        return [token for index, part in parts for token in ([int(part)] if index % 2 else self.encode(part))]

    def encode_bytes(self, text: bytes) -> Sequence[int]:
        """It may begin or end inside a character."""
        try:
            return self.encode(text.decode()) if text else ()
        except UnicodeDecodeError:
            return self.split(text)

    def _encode(self, text: str) -> tuple[int, ...]:
        """Tokenise it as in mid-text. A NUL in front takes the space that some tokenizers put before a text."""
        tokens, wanted = self.tokenizer.encode("\0" + text, add_special_tokens=False).ids, text.encode()
        for skipped in range(min(4, len(tokens) + 1)):
            rest = tokens[skipped:]
            if all(token < self.size and self.ordinary[token] for token in rest) and self.join(rest) == wanted:
                return tuple(rest)
        return tuple(self.split(wanted))

    def containing(self, text: bytes) -> set[int]:
        return set(self._find(text)[0].tolist())

    def starting_with(self, text: bytes) -> set[int]:
        ids, offsets = self._find(text)
        return set(ids[offsets == 0].tolist())

    def _find(self, text: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each token that holds `text`, and where in the token."""
        found, at = [], -1
        while (at := self._joined.find(text, at + 1)) >= 0:
            found.append(at)
        places = np.array(found, np.int64)
        ids = self._ends.searchsorted(places, side="right")
        inside = places + len(text) <= self._ends[ids]
        return ids[inside], (places - self._starts[ids])[inside]

    def _indents(self) -> Indents:
        rests = [piece.lstrip() for piece in self.pieces]
        widths = self.lengths - np.array([len(rest) for rest in rests])
        rest_ids = np.array([self.by_piece.get(rest, -1) for rest in rests])
        rest_ids = np.where(widths == 0, np.arange(self.size), np.where(self.ordinary, rest_ids, -1))
        return Indents(widths, rest_ids, self.ordinary & np.array([not rest for rest in rests]))

    def mask_of(self, ids: Iterable[int]) -> Mask:
        allowed = np.zeros(self.size, np.bool_)
        allowed[list(ids)] = True
        return pack(allowed)

    def unmarked(self, text: str) -> str:
        """`text` with each special token by its name."""
        return _MARKED.sub(lambda match: self.pieces[int(match[1])].decode(), text)
