"""Reads Harmony's channels from a stream.

The library's own parser raises on a malformed header and sees only ids, so it would also show text that a stop string
has cut. Here the text is what is read, and the ids only say which of its markers are tokens and not look-alikes.
"""

import codecs
import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bulkhead_render.parsing.answer import CallArguments, CallStart, Content, Delta, Parsed, Thought
from bulkhead_render.parsing.call_formats import new_call_id

if TYPE_CHECKING:
    from openai_harmony import HarmonyEncoding

MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")

_RECIPIENT = re.compile(r"to=functions\.(.+?)(?:\s|<\||$)")


class HarmonyParser:
    def __init__(self, encoding: "HarmonyEncoding", tool_names: frozenset[str], in_final: bool) -> None:
        self._encoding = encoding
        self._tool_names = tool_names
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoded = 0
        """How many characters the ids so far stand for."""
        self._markers: deque[tuple[int, str]] = deque()
        self._read = 0
        self._text = ""
        self._header = ""
        self._header_start = 0
        self._body: Callable[[str], Delta] | None = Content if in_final else None
        """What the open message's text becomes. None in a header."""
        self._used: set[Callable[[str], Delta]] = set()
        self._may_call = not in_final

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Parsed]:
        self._locate_markers(token_ids)
        self._text += text
        parsed: list[Parsed] = []
        while self._markers and self._markers[0][0] <= self._read + len(self._text):
            start, marker = self._markers[0]
            self._pass(self._take(start - self._read), parsed)
            if len(self._text) < len(marker):
                return parsed
            self._take(len(marker))
            self._markers.popleft()
            self._on_marker(marker, parsed)
        self._pass(self._take(len(self._text)), parsed)
        return parsed

    def finish(self) -> list[Parsed]:
        # Text with no trace of a header is the answer of a model that ignored the format.
        bare = len(self._header) == self._read and not " to=".startswith(self._header[:4])
        return [Parsed(Content(self._header), self._read)] if bare else []

    def _locate_markers(self, token_ids: Sequence[int]) -> None:
        for token in token_ids:
            piece = self._encoding.decode([token], errors="surrogateescape")
            special = self._encoding.is_special_token(token)
            if special and piece not in MARKERS:
                continue
            self._decoded += len(self._utf8.decode(piece.encode(errors="surrogateescape")))
            if special:
                self._markers.append((self._decoded - len(piece), piece))

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        self._read += length
        return taken

    def _pass(self, text: str, parsed: list[Parsed]) -> None:
        if self._body is None:
            self._header += text
        elif text:
            parsed.append(Parsed(self._body(text), len(text), len(self._text)))

    def _on_marker(self, marker: str, parsed: list[Parsed]) -> None:
        if marker == "<|end|>":
            self._header, self._header_start, self._body = "", self._read, None
        elif self._body is None and marker == "<|message|>":
            self._open_message(parsed)
        elif self._body is None:
            self._header += " " + marker

    def _open_message(self, parsed: list[Parsed]) -> None:
        recipient = _RECIPIENT.search(self._header)
        # A call or a final answer is the last message that the guide covers.
        if recipient and recipient[1] in self._tool_names and self._may_call:
            parsed.append(
                Parsed(CallStart(0, new_call_id(), recipient[1]), self._read - self._header_start, len(self._text))
            )
            self._body, self._may_call = partial(CallArguments, 0), False
            return
        self._may_call &= "<|channel|>final" not in self._header
        self._body = Thought if "<|channel|>analysis" in self._header else Content
        if self._body in self._used:
            parsed.append(Parsed(self._body("\n"), 0, len(self._text)))
        self._used.add(self._body)
