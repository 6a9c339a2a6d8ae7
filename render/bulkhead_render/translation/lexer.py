"""The one JSON lexer. It reads text that arrives in pieces, knows the path of each piece, and judges nothing."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

OPENING_MARKS = ("{", "[")
CLOSING_MARKS = ("}", "]")

_STRING_CONTENT = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_OUTSIDE_STRINGS = re.compile(r'(?P<space>[ \t\r\n]+)|(?P<mark>[{}\[\],:])|[^ \t\r\n{}\[\],:"]+')


class Piece(NamedTuple):
    kind: Literal["space", "mark", "key", "value"]
    """A mark is a bracket, a brace, a comma or a colon. A key or value that is cut comes in several pieces."""
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class JsonValue(NamedTuple):
    """A scalar or an empty container, and where it lies in its text."""

    pointer: str
    gap_start: int
    """Where the whitespace before it begins."""
    start: int
    end: int
    comma: int | None
    """Where the last comma since the value before it is."""


@dataclass
class JsonLexer:
    """Its fields describe the place after the last piece that it gave."""

    containers: str = ""
    """The brackets and braces that are open."""
    path: list[int | str] = field(default_factory=list)
    """For each open container: the index of the item, or the key as it was written, quotes included."""
    before_colon: bool = False
    in_string: bool = False
    after_backslash: bool = False

    @property
    def pointer(self) -> str:
        """The path as a JSON pointer."""
        names = (json.loads(step) if isinstance(step, str) else str(step) for step in self.path)
        return "".join("/" + name.replace("~", "~0").replace("/", "~1") for name in names)

    def copy(self) -> "JsonLexer":
        return replace(self, path=self.path.copy())

    def reset(self) -> None:
        vars(self).update(vars(JsonLexer()))

    def pieces(self, text: str, start: int = 0) -> Iterator[Piece]:
        while start < len(text):
            piece = self._next_piece(text, start)
            if piece.kind == "mark":
                self._follow_mark(piece.text)
            elif piece.kind == "key":
                self.path[-1] = f"{self.path[-1]}{piece.text}"
            yield piece
            start += len(piece.text)

    def _next_piece(self, text: str, start: int) -> Piece:
        if self.in_string or not (match := _OUTSIDE_STRINGS.match(text, start)):
            end = self._read_string(text, start)
        elif match.lastgroup:
            return Piece("space" if match["space"] else "mark", match[0], start)
        else:
            end = match.end()
        return Piece("key" if self.before_colon else "value", text[start:end], start)

    def _read_string(self, text: str, start: int) -> int:
        """Returns where the string ends, or else the text."""
        if self.after_backslash or not self.in_string:  # an escaped character or the opening quote
            start += 1
        end = string_content_end(text, start)
        following = text[end : end + 1]
        self.in_string, self.after_backslash = following != '"', following == "\\"
        return end + len(following)

    def _follow_mark(self, mark: str) -> None:
        if mark in OPENING_MARKS:
            self.containers += mark
            self.path.append("" if mark == "{" else 0)
        elif mark in CLOSING_MARKS and self.containers:
            self.containers = self.containers[:-1]
            self.path.pop()
        elif mark == "," and self.containers:
            self.path[-1] = self.path[-1] + 1 if isinstance(self.path[-1], int) else ""
        self.before_colon = mark in "{," and self.containers.endswith("{")


def string_content_end(text: str, start: int) -> int:
    """From inside a string: the place of its closing quote, of a last lone backslash, or of the text's end."""
    content = _STRING_CONTENT.match(text, start)
    return content.end() if content else start


def compact(text: str, lexer: JsonLexer | None = None) -> str:
    """Without the whitespace that is outside strings. `lexer` has read what came before `text`."""
    return "".join(piece.text for piece in (lexer or JsonLexer()).pieces(text) if piece.kind != "space")


def json_values(text: str) -> Iterator[JsonValue]:
    """The finished values of the JSON with which `text` begins."""
    lexer, previous, gap_before_previous, comma = JsonLexer(), Piece("mark", "", 0), 0, None
    for piece in lexer.pieces(text):
        if piece.kind == "space":
            continue
        if piece.kind == "value" and not lexer.in_string:
            yield JsonValue(lexer.pointer, previous.end, piece.start, piece.end, comma)
            comma = None
        elif previous.text in OPENING_MARKS and piece.text in CLOSING_MARKS:
            yield JsonValue(lexer.pointer, gap_before_previous, previous.start, piece.end, comma)
            comma = None
        elif piece.text == ",":
            comma = piece.start
        if not lexer.containers:
            return
        previous, gap_before_previous = piece, previous.end
