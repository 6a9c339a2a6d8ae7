"""Drafts across the whitespace of JSON. A guide forces none of it, but a model keeps to one layout."""

import copy

from cachetools import LRUCache

from bulkhead.guides.helper.keys import KeyHabits
from bulkhead.guides.helper.trail import Trail
from bulkhead.guides.matcher import Matcher
from bulkhead.guides.tokens import TokenMasks
from bulkhead_render.translation.lexer import JsonLexer

_VALUE = "v"
_CLOSERS = {"{": "}", "[": "]"}
_DIGITS = "1059-"
"""Enough of them to tell whether a number may begin."""


class LayoutHabits:
    """The whitespace after the first bracket of the last answer, to each guide and to any, and how its keys went."""

    def __init__(self) -> None:
        self.by_guide: LRUCache[bytes, str] = LRUCache(4096)
        self.last = ""
        self.keys: KeyHabits = LRUCache(1 << 14)


class LayoutGuess:
    """Follows an answer, and expects each gap to be like the last one in a place of its kind."""

    def __init__(self, habits: LayoutHabits, guide_key: bytes, prefill: str) -> None:
        self._habits: LayoutHabits | None = habits
        self._guide_key = guide_key
        self._gaps: dict[tuple[str, str, str], str] = {}
        self._first_gap = habits.by_guide.get(guide_key, habits.last)
        self._lexer = JsonLexer()
        self._last = self._gap = ""
        self.feed(prefill.encode())

    def fork(self) -> "LayoutGuess":
        """To follow a draft, from which nothing is learnt."""
        fork = copy.copy(self)
        fork._lexer, fork._habits = self._lexer.copy(), None
        return fork

    def feed(self, data: bytes) -> None:
        containers = self._lexer.containers
        for kind, text, _ in self._lexer.pieces(data.decode("latin-1")):
            if kind == "space":
                self._gap += text
                continue
            if containers and (kind == "mark" or self._last != _VALUE):
                self._learn(containers, text[0])
            if "\n" in text:  # a string has none, so this was prose
                self._lexer.reset()
            self._last, self._gap, containers = text if kind == "mark" else _VALUE, "", self._lexer.containers

    def candidates(self) -> str:
        """The characters that JSON could go on with, after a gap."""
        if self._lexer.in_string:
            return ""
        inside = self._lexer.containers[-1:]
        if inside and self._last in (_VALUE, "}", "]"):
            if self._lexer.before_colon:
                return ":"
            return "," + _CLOSERS[inside] + ("" if self._gap else "0.")  # a number may go on
        return '"}' if inside == "{" and self._last != ":" else '"{[]tfn' + _DIGITS

    def endings(self) -> str:
        """The characters that could end the value that is being written."""
        if self._lexer.in_string:
            return '"'
        return "," + _CLOSERS[self._lexer.containers[-1]] if self._lexer.containers and self._last == _VALUE else ""

    def gap_before(self, character: str) -> str:
        """What is not yet written of it."""
        containers = self._lexer.containers
        gap = self._gaps.get(self._place(containers, character))
        gap = self._usual_gap(len(containers), character) if gap is None else gap
        return gap.removeprefix(self._gap) if gap.startswith(self._gap) else ""

    def _usual_gap(self, depth: int, character: str) -> str:
        """The gap that `json.dumps` would write here, with the indent of the first gap."""
        closing = character in "}]"
        if not depth or character in ",:" or (closing and self._last in "{["):
            return ""
        if self._last == ":":
            return " "
        _, newline, indent = self._first_gap.rpartition("\n")
        if not newline:
            return " " if self._last == "," else self._first_gap
        return "\n" + indent * (depth - 1 if closing else depth)

    def _place(self, containers: str, character: str) -> tuple[str, str, str]:
        last = _VALUE if self._last in "}]" else self._last
        following = character if character in "}],:" else _VALUE
        return "" if ":" in (last, following) else containers, last, following

    def _learn(self, containers: str, character: str) -> None:
        is_first = self._last == containers and character not in "}]"
        if is_first:
            self._first_gap = self._gap
        if self._habits:
            self._gaps[self._place(containers, character)] = self._gap
            if is_first:
                self._habits.last = self._habits.by_guide[self._guide_key] = self._gap


def expected_text(trail: Trail, tokens: TokenMasks, layout: LayoutGuess, limit: int) -> str:
    """What the guide forces from here on, with the expected whitespace and keys. The trail is left where it was."""
    text, goes_on = "", True
    with trail.trial():
        while goes_on and len(text) < limit:
            if not (piece := trail.matcher.forced_text()[:limit] or trail.likely_key()):
                piece, goes_on = _across_gap(trail.matcher, tokens, layout)
            text += piece
            if goes_on:
                parts = tokens.split(piece.encode())
                goes_on = trail.accept_all(parts) == len(parts)
            layout.feed(piece.encode())
    return text


def expected_ending(trail: Trail, tokens: TokenMasks, layout: LayoutGuess) -> str:
    """The text if the value ended here, as far as its first token could reach. The trail is left where it was."""
    for character in layout.endings():
        with trail.trial():
            if trail.accept(tokens.by_piece.get(character.encode(), -1)):
                text = character if character == '"' else layout.gap_before(character) + character
                layout.feed(text.encode())
                return text + expected_text(trail, tokens, layout, 4)
    return ""


def _across_gap(matcher: Matcher, tokens: TokenMasks, layout: LayoutGuess) -> tuple[str, bool]:
    """The gap and the character after it, and whether that character is certain."""
    possible = ""
    for character in layout.candidates():
        if matcher.accept(tokens.by_piece.get(character.encode(), -1)):
            matcher.rollback(1)
            if possible:
                return "", False
            if character in _DIGITS:  # unlike a word or a quote, a digit does not share its token with the gap
                return layout.gap_before(character), False
            possible = character
    return (layout.gap_before(possible) + possible, True) if possible else ("", False)
