"""Text that arrives in pieces, for parsers that are generators: they yield whenever they need more of it."""

import re
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from bulkhead_render.translation.lexer import CLOSING_MARKS, JsonLexer

T = TypeVar("T")
Steps = Generator[None, None, T]
Emit = Callable[[str], object]


def _drop(text: str) -> None:
    pass


class Literals:
    """A set of texts to look for."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = set(texts) - {""}
        self._sorted = sorted(self._texts)
        self._lengths = sorted(set(map(len, self._texts)), reverse=True)
        self.first_character = re.compile("|".join({re.escape(text[0]) for text in self._texts}) or "(?!)")

    def undecided(self, text: str, at: int) -> bool:
        """Whether the rest of `text` may yet grow into one of them."""
        if not self._lengths or len(text) - at >= self._lengths[0]:
            return False
        after = bisect_right(self._sorted, rest := text[at:])
        return after < len(self._sorted) and self._sorted[after].startswith(rest)

    def longest(self, text: str, at: int) -> str:
        candidates = (text[at : at + length] for length in self._lengths)
        return next((candidate for candidate in candidates if candidate in self._texts), "")


class Stream:
    """Text that has been read is dropped, so each character costs the same however long the answer grows."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._dropped = 0

    @property
    def position(self) -> int:
        """How much has been read in all."""
        return self._dropped + self._at

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @property
    def unread_length(self) -> int:
        return len(self._text) - self._at

    def extend(self, text: str) -> None:
        self._dropped, self._text, self._at = self.position, self.unread + text, 0

    def peek(self, length: int = 1) -> Steps[str]:
        while len(self._text) - self._at < length:
            yield
        return self._text[self._at : self._at + length]

    def take(self, length: int = 1) -> Steps[str]:
        text = yield from self.peek(length)
        self._at += length
        return text

    def take_run(self, run: re.Pattern[str], emit: Emit = _drop) -> Steps[None]:
        """`run` is a class of characters with a star."""
        while True:
            match = run.match(self._text, self._at)
            assert match
            self._at = match.end()
            emit(match[0])
            if self._at < len(self._text):
                return
            yield

    def take_one_of(self, literals: Literals) -> Steps[str]:
        """The longest that comes next. Empty if none does."""
        while literals.undecided(self._text, self._at):
            yield
        found = literals.longest(self._text, self._at)
        self._at += len(found)
        return found

    def take_until(self, literals: Literals, emit: Emit = _drop) -> Steps[str]:
        """Give `emit` the text before the first of `literals`, and return that one."""
        while True:
            match = literals.first_character.search(self._text, self._at)
            start, self._at = self._at, match.start() if match else len(self._text)
            emit(self._text[start : self._at])
            if not match:
                yield
            elif found := (yield from self.take_one_of(literals)):
                return found
            else:
                emit((yield from self.take()))

    def take_json(self, emit: Emit) -> Steps[None]:
        """An object or an array. Any other value ends before the mark that closes what holds it."""
        lexer, is_open = JsonLexer(), False
        while True:
            for piece in lexer.pieces(self._text, self._at):
                has_ended = piece.kind == "mark" and piece.text in CLOSING_MARKS and not lexer.containers
                if is_open or not has_ended:
                    self._at = piece.end
                    emit(piece.text)
                if has_ended:
                    return
                is_open = bool(lexer.containers)
            yield

    def read_until(self, literals: Literals) -> Steps[str]:
        pieces: list[str] = []
        yield from self.take_until(literals, pieces.append)
        return "".join(pieces)


class Trimmer:
    """Passes text on, but holds whitespace until more text follows: before a marker it is only layout."""

    def __init__(self, keep_leading: bool) -> None:
        self._started = keep_leading
        self.held: list[str] = []

    def feed(self, text: str) -> str:
        if not self._started:
            text = text.lstrip()
        if not (body := text.rstrip()):
            self.held.append(text)
            return ""
        passed, self.held, self._started = "".join(self.held) + body, [text[len(body) :]], True
        return passed
