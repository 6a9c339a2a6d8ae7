"""The whitespace of JSON that arrives in pieces. The model writes its own layout, and the client gets one line."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from bulkhead_render.errors import RequestError
from bulkhead_render.inputs import MAX_JSON_DEPTH

Piece = Literal["space", "mark", "value"]

_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+(?P<end>"|\\)?', re.DOTALL)
_OUTSIDE = re.compile(r'(?P<space>[ \t\r\n]+)|(?P<mark>[{}\[\],:])|"|[^ \t\r\n{}\[\],:"]+')
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]+|\\.)*+(?:"|\\?$))|[ \t\r\n]+', re.DOTALL)
_OPENING = re.compile(r"[{\[]")
_SCALAR = re.compile(r'"|(?:-?[0-9][0-9.eE+-]*|-|t(?:r(?:ue?)?)?|f(?:a(?:l(?:se?)?)?)?|n(?:u(?:ll?)?)?)$')


def compact(text: str) -> str:
    """Without the whitespace that is outside strings."""
    return _STRING_OR_SPACE.sub(r"\1", text)


@dataclass
class JsonLexer:
    containers: str = ""
    """The brackets and braces that are open."""
    in_string: bool = False
    escaped: bool = False

    def pieces(self, text: str, at: int = 0) -> Iterator[tuple[Piece, str]]:
        """A value may come in several pieces. The state is that after the piece that was last given."""
        while at < len(text):
            if self.in_string:
                match = _IN_STRING.match(text, at + self.escaped)
                assert match
                self.in_string, self.escaped = match["end"] != '"', match["end"] == "\\"
                yield "value", text[at : match.end()]
            else:
                match = _OUTSIDE.match(text, at)
                assert match
                self.in_string = match[0] == '"'
                if match[0] in "{[":
                    self.containers += match[0]
                elif match[0] in "}]":
                    self.containers = self.containers[:-1]
                yield "space" if match["space"] else "mark" if match["mark"] else "value", match[0]
            at = match.end()


def json_prefill(prefill: str) -> str:
    """The end of a prefill that begins a JSON value, as in 'Here it is: {"a": '. Empty if it is only prose."""
    whole, at = prefill.lstrip().startswith(("{", "[")), 0
    end = len(prefill.rstrip())
    while match := _OPENING.search(prefill, at):
        lexer, at = JsonLexer(), match.start()
        for kind, piece in lexer.pieces(prefill, at):
            at += len(piece)
            if len(lexer.containers) > MAX_JSON_DEPTH:
                raise RequestError(f"the prefill nests deeper than {MAX_JSON_DEPTH} levels")
            is_prose = kind == "value" and not lexer.in_string and piece[-1] != '"' and not _SCALAR.match(piece)
            if not lexer.containers or (is_prose and not whole):
                break
        if at >= end and (lexer.containers or whole):
            return prefill[match.start() :]
        whole = False
    return ""


class OneLine:
    """Rewrites each object or array that follows one of `labels`, and passes all other text on. It holds nothing back.

    The label "" is the start of the text. With `only_json`, whitespace at the start is layout too.
    """

    def __init__(
        self, labels: Sequence[str] = ("",), only_json: bool = True, prefill: str = "", lead: str = ""
    ) -> None:
        """`lead` is dropped from the start of the text."""
        self._lead = lead
        self._labels = tuple(label for label in labels if label)
        self._reach = max(map(len, self._labels), default=0)
        self._recent = ""
        self._lexer = JsonLexer()
        self._after_label = "" in labels
        self._skips_space = only_json
        self._owes_space = False
        self.feed(prefill)
        self._owes_space &= not prefill[-1:].isspace()

    def feed(self, text: str) -> str:
        if text and self._lead:
            text, self._lead = text.removeprefix(self._lead), ""
        written, at = list[str](), 0
        while at < len(text):
            if self._lexer.containers or (self._after_label and text[at] in "{["):
                at = self._rewrite(text, at, written)
            elif not self._after_label and not self._labels:
                return "".join(written) + text[at:]
            else:
                self._pass(text[at], written)
                at += 1
        return "".join(written)

    def _pass(self, character: str, written: list[str]) -> None:
        if not (self._skips_space and character.isspace()):
            written.append(character)
            self._skips_space = False
        self._recent = (self._recent + character)[-self._reach :] if self._reach else ""
        self._after_label = (self._after_label and character.isspace()) or self._recent.endswith(self._labels)

    def _rewrite(self, text: str, at: int, written: list[str]) -> int:
        """Returns where the JSON ends."""
        self._after_label, self._skips_space, self._recent = False, False, ""
        for kind, piece in self._lexer.pieces(text, at):
            at += len(piece)
            if kind != "space":
                written.append(" " + piece if self._owes_space else piece)
                self._owes_space = kind == "mark" and piece in ",:"
            if not self._lexer.containers:
                break
        return at
