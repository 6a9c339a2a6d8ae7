"""A grammar engine's matcher, held to the exact grammar by our own parser."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

from bulkhead.guides.ir.automata import first_classes, partition
from bulkhead.guides.ir.lookahead import Lookahead
from bulkhead.guides.ir.parser import Parser, State
from bulkhead.guides.matcher import Mask, Matcher
from bulkhead.guides.tokens import TokenMasks


class _Place(NamedTuple):
    state: State
    pending: bytes = b""
    """The start of a character."""
    next_character: str = ""
    """One that begins with `pending`, and that the grammar takes."""


class ExactMatcher:
    """A `ParsedMatcher`. Its masks are the grammar engine's, less the end of an answer that is not complete."""

    def __init__(self, native: Matcher, parser: Parser, lookahead: Lookahead, tokens: TokenMasks) -> None:
        self._native = native
        self._parser = parser
        self._lookahead = lookahead
        self._tokens = tokens
        self._places = [_Place(parser.start)]

    def accept(self, token: int) -> bool:
        place = self._after(self._tokens.text_of(token)) if 0 <= token < self._tokens.size else None
        if not place or not self._native.accept(token):
            return False
        self._places.append(place)
        return True

    def rollback(self, count: int) -> None:
        self._native.rollback(count)
        del self._places[len(self._places) - count :]

    def fill_mask(self, mask: Mask) -> None:
        self._native.fill_mask(mask)
        if self._places[-1].pending or not self._places[-1].state.complete:
            mask &= ~self._tokens.eos_mask

    def forced_text(self) -> str:
        return self._native.forced_text()

    def repeated(self) -> bool:
        return self._places[-1].state.repeated

    def distance(self) -> float:
        return self._lookahead.distance(self._places[-1].state) + len(self._places[-1].next_character)

    def ending(self) -> list[int] | None:
        state, pending, character = self._places[-1]
        after = self._parser.step(state, character) if pending else state
        if after is None or (text := self._lookahead.ending(after)) is None:
            return None
        return self._tokens.split(character.encode()[len(pending) :]) + self._tokens.encode_marked(text)

    def _after(self, piece: bytes) -> _Place | None:
        data, state = self._places[-1].pending + piece, self._places[-1].state
        try:
            text, used = codecs.utf_8_decode(data)
        except UnicodeDecodeError:
            return None
        for character in text:
            if not (after := self._parser.step(state, character)):
                return None
            state = after
        if not (pending := data[used:]):
            return _Place(state) if self._lookahead.can_go_on(state) else None
        for character in _characters_from(pending, state):
            if (after := self._parser.step(state, character)) and self._lookahead.can_go_on(after):
                return _Place(state, pending, character)
        return None


def _characters_from(start: bytes, state: State) -> Iterator[str]:
    """Of the characters whose UTF-8 begins with `start`, one for each run that a thread tells apart."""
    width = f"{start[0]:08b}".index("0")  # UTF-8 gives the length as the first byte's leading ones
    code = start[0] & 0x7F >> width
    for byte in start[1:]:
        code = code << 6 | byte & 0x3F
    unknown_bits = 6 * (width - len(start))
    first, last = max(code << unknown_bits, (0x80, 0x800, 0x10000)[width - 2]), (code + 1 << unknown_bits) - 1
    for thread in state.threads:
        runs = (run for ranges in partition(first_classes(thread.rest)) for run in ranges)
        yield from (chr(max(low, first)) for low, high in runs if low <= last and high >= first)
