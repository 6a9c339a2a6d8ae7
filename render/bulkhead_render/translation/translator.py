"""Rewrites one text for the client: an answer's content, or a call's arguments.

The model writes JSON in its own layout, and the client gets one line. Streaming, the final check and the confidence all
read what this gives, so they cannot disagree about the answer.
"""

from collections.abc import Iterator, Sequence

from bulkhead_render.translation.lexer import OPENING_MARKS, JsonLexer, Piece
from bulkhead_render.translation.positions import PositionMap

START = ""
"""The label of JSON that begins the text."""


class Translator:
    """Rewrites each object or array that follows one of `labels`, and copies all other text. It holds nothing back."""

    def __init__(
        self, labels: Sequence[str] = (), only_json: bool = False, prefill: str = "", leading_space: bool = False
    ) -> None:
        """With `only_json`, whitespace at the start is layout too. With `leading_space`, one space there is dropped."""
        self.positions = PositionMap()
        self._labels = tuple(label for label in labels if label != START)
        self._longest_label = max(map(len, self._labels), default=0)
        self._after_label = START in labels
        self._recent = ""
        """The end of the text outside JSON, in which a label may have begun."""
        self._skips_whitespace = only_json
        self._skips_one_space = leading_space
        self._lexer = JsonLexer()
        self._previous: Piece | None = None
        """The last piece that was written, unless whitespace has been written after it."""
        self._after_gap = False
        self._read = 0
        for _ in self._runs(prefill):
            pass
        if prefill[-1:].isspace():
            self._previous = None

    def feed(self, text: str, source: range | None = None) -> str:
        """`source` is the range of the model's text that `text` stands for. By default, it is the next of that text."""
        if source is None:
            source = range(self._read, self._read + len(text))
        self._read, is_copy, written = source.stop, len(source) == len(text), []
        for run, start, end in self._runs(text):
            written.append(run)
            self.positions.append(len(run), source[start:end] if is_copy else source)
        return "".join(written)

    def _runs(self, text: str) -> Iterator[tuple[str, int, int]]:
        """The client's text in runs, each with the start and the end of the part of `text` that it stands for."""
        position = 0
        if text and self._skips_one_space:
            position, self._skips_one_space = 1 if text[0] == " " else 0, False
        while position < len(text):
            if self._lexer.containers or (self._after_label and text[position] in OPENING_MARKS):
                self._after_label, self._skips_whitespace, self._recent = False, False, ""
                for piece in self._lexer.pieces(text, position):
                    yield from self._json_runs(piece)
                    position = piece.end
                    if not self._lexer.containers:
                        break
            elif self._after_label or self._labels:
                if self._follow_prose(text[position]):
                    yield text[position], position, position + 1
                position += 1
            else:
                yield text[position:], position, len(text)
                return

    def _json_runs(self, piece: Piece) -> Iterator[tuple[str, int, int]]:
        if piece.kind == "space":
            self._after_gap = True
            return
        if self._needs_space_before(piece):
            yield " ", piece.start, piece.start
        self._previous, self._after_gap = piece, False
        yield piece.text, piece.start, piece.end

    def _needs_space_before(self, piece: Piece) -> bool:
        if not self._previous:
            return False
        if self._previous.kind == "mark":
            return self._previous.text in ",:"
        return self._after_gap and piece.kind != "mark"  # or the faulty "[1 2]" would become the valid "[12]"

    def _follow_prose(self, character: str) -> bool:
        """Looks for labels. Returns whether the client gets the character."""
        if self._labels:
            self._recent = (self._recent + character)[-self._longest_label :]
        self._after_label = (self._after_label and character.isspace()) or self._recent.endswith(self._labels)
        self._skips_whitespace &= character.isspace()
        return not self._skips_whitespace


def json_translator() -> Translator:
    """For a text that is one JSON value."""
    return Translator([START], only_json=True)
