"""Free reasoning in front of a guided answer, whichever engine guides that answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, cast

import numpy as np

from bulkhead.guides.matcher import Mask, Matcher, ParsedMatcher, has
from bulkhead.guides.tokens import TokenMasks, marked, pack, unpack
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import Guide, Reasoning

MAX_GAP = 8
"""Bytes of whitespace between the reasoning and the answer."""


@dataclass(frozen=True)
class _Position:
    phase: Literal["opening", "thinking", "gap", "answer"]
    seen: bytes = b""
    """The part of `open` or `close` that the text ends with, or the gap so far."""
    inner: Matcher | None = None
    """The matcher that took the token which led here, and so must be rolled back with it."""


@lru_cache(maxsize=256)
def _completing(tokens: TokenMasks, delimiter: bytes, seen: bytes) -> set[int]:
    """The tokens that hold `delimiter`, or end it after `seen`."""
    rests = (delimiter[size:] for size in range(1, len(seen) + 1) if seen.endswith(delimiter[:size]))
    return tokens.containing(delimiter).union(*map(tokens.starting_with, rests))


@lru_cache(maxsize=256)
def _continuing(tokens: TokenMasks, rest: bytes) -> set[int]:
    """The tokens that begin `rest`, or begin with it."""
    starts = tokens.starting_with(rest[:1])
    return {id for id in starts if rest.startswith(tokens.pieces[id]) or tokens.pieces[id].startswith(rest)}


class ReasoningBlock:
    """What the matchers of one guide share. Delimiters are found in the text, as the output parser finds them."""

    def __init__(
        self, guide: Guide, reasoning: Reasoning, tokens: TokenMasks, new_inner: Callable[[], Matcher]
    ) -> None:
        if not reasoning.close or not (reasoning.open or reasoning.opened):
            raise GuideError("the delimiters of the reasoning block must not be empty")
        self.tokens = tokens
        self.open, self.close, self.opened = reasoning.open.encode(), reasoning.close.encode(), reasoning.opened
        self.opens = tuple(dict.fromkeys([self.open, reasoning.lead.encode() + self.open]))
        specials = (tokens.special_ids[name] for name in guide.markers if name in tokens.special_ids)
        self.markers = {id for id in specials if id not in tokens.eos_ids}
        # The output parser drops all whitespace after `close`, so an answer that began with some would lose it.
        first = np.empty_like(tokens.ordinary_mask)
        new_inner().fill_mask(first)
        self.has_gap = bool((unpack(first)[: tokens.size] & (tokens.indents.widths == 0)).any())
        if not self.has_gap and guide.kind != "structural_tag":
            raise GuideError(
                f"every answer to this {guide.kind} begins with whitespace, which is dropped after reasoning"
            )

    def rests(self, seen: bytes) -> list[bytes]:
        """What would complete the opening."""
        return [text[len(seen) :] for text in self.opens if text.startswith(seen)]

    def spell(self, delimiter: bytes) -> list[int]:
        text = delimiter.decode(errors="ignore")
        for marker in self.markers:
            text = text.replace(self.tokens.specials[marker], marked(marker))
        return self.tokens.encode_marked(text)

    def answer(self, tokens: Sequence[int], new_inner: Callable[[], Matcher]) -> list[int]:
        """The tokens that the answer's own matcher took."""
        matcher = ReasoningMatcher(self, new_inner)
        if not all(matcher.accept(token) for token in tokens) or matcher.places[-1].phase == "thinking":
            raise GuideError("the answer ended inside its reasoning, or broke its guide")
        inner = matcher.places[-1].inner
        steps = zip(matcher.places[1:], matcher.fed, strict=True)
        return [token for place, token in steps if inner and place.inner is inner]


class ReasoningMatcher:
    """A token that spans a boundary is allowed if its part in the answer is itself a token."""

    def __init__(self, block: ReasoningBlock, new_inner: Callable[[], Matcher]) -> None:
        self._block = block
        self._tokens = block.tokens
        self._after = new_inner()
        # The start of `open` may also be the start of an answer, so an answer without reasoning has its own matcher.
        self.places = [_Position("thinking") if block.opened else _Position("opening", inner=new_inner())]
        self.fed: list[int] = []

    def accept(self, token: int) -> bool:
        if not 0 <= token < self._tokens.size:
            return False
        step = self._step(self.places[-1], token)
        if step is None:
            return False
        self.places.append(step[0])
        self.fed.append(step[1])
        return True

    def rollback(self, count: int) -> None:
        for _ in range(count):
            self.fed.pop()
            if inner := self.places.pop().inner:
                inner.rollback(1)

    def fill_mask(self, mask: Mask) -> None:
        place, block, tokens = self.places[-1], self._block, self._tokens
        doubtful: list[int] = []
        if place.phase == "thinking":
            mask[:] = tokens.ordinary_mask
            doubtful = [*_completing(tokens, block.close, place.seen), *block.markers]
        elif place.phase == "gap":
            self._after.fill_mask(mask)
            widths, rest_ids, blank = tokens.indents
            mask[:] = pack((unpack(mask)[rest_ids] & (rest_ids >= 0) | blank) & (widths <= MAX_GAP - len(place.seen)))
        else:
            mask[:] = 0
            if inner := self._guide_at(place):
                inner.fill_mask(mask)
            if place.phase == "opening":
                doubtful = [token for rest in block.rests(place.seen) for token in _continuing(tokens, rest)]
        for token in doubtful:
            if allowed := self.accept(token):
                self.rollback(1)
            if allowed != has(mask, token):
                mask.view(np.uint32)[token >> 5] ^= np.uint32(1 << (token & 31))

    def forced_text(self) -> str:
        place = self.places[-1]
        return (place.inner or self._after).forced_text() if place.phase == "answer" else ""

    def repeated(self) -> bool:
        return self._to_answer()[1].repeated()

    def distance(self) -> float:
        before, inner = self._to_answer()
        return len(before) + inner.distance()

    def ending(self) -> list[int] | None:
        before, inner = self._to_answer()
        return None if (rest := inner.ending()) is None else before + rest

    def _to_answer(self) -> tuple[list[int], ParsedMatcher]:
        """The tokens that lead out of the reasoning, and the matcher that goes on from there."""
        place, block, before = self.places[-1], self._block, []
        if place.phase == "opening" and not place.inner:
            before = block.spell(block.rests(place.seen)[0])
        if place.phase == "thinking" or before:
            before += block.spell(block.close)
        return before, cast(ParsedMatcher, place.inner or self._after)

    def _guide_at(self, place: _Position) -> Matcher | None:
        return place.inner or (self._after if place.phase == "answer" else None)

    def _step(self, place: _Position, token: int) -> tuple[_Position, int] | None:
        """The place after `token` and the token that an inner matcher took for it, or None if it is not allowed."""
        block, piece = self._block, self._tokens.pieces[token]
        ordinary = bool(self._tokens.ordinary[token])
        text = place.seen + piece
        if place.phase == "thinking":
            return self._think(text, token, len(piece)) if ordinary or token in block.markers else None
        if place.phase == "gap" and piece[:1].isspace():
            return self._enter(place.seen, piece) if ordinary else None
        inner = self._after if place.phase == "gap" else self._guide_at(place)
        if place.phase == "opening" and (ordinary or token in block.markers):
            if text.startswith(block.opens):
                return self._think(text.partition(block.open)[2], token, 0)
            if block.rests(text):
                return _Position("opening", text, inner if inner and inner.accept(token) else None), token
        return (_Position("answer", inner=inner), token) if inner and inner.accept(token) else None

    def _think(self, text: bytes, token: int, width: int) -> tuple[_Position, int] | None:
        close = self._block.close
        _, closed, rest = text.partition(close)
        if closed:
            return self._enter(b"", rest)
        matched = next(size for size in range(min(len(text), len(close)), -1, -1) if text.endswith(close[:size]))
        if matched < width and not self._tokens.ordinary[token]:
            return None
        return _Position("thinking", close[:matched]), token

    def _enter(self, gap: bytes, piece: bytes) -> tuple[_Position, int] | None:
        """Go on with `piece`, after `close` and `gap`."""
        rest = piece.lstrip() if self._block.has_gap else piece
        gap += piece[: len(piece) - len(rest)]
        if len(gap) > MAX_GAP:
            return None
        if not rest:
            return _Position("gap", gap) if self._block.has_gap else _Position("answer"), -1
        token = self._tokens.by_piece.get(rest, -1)
        return (_Position("answer", inner=self._after), token) if self._after.accept(token) else None
