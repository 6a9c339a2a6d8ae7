"""What a parser makes of a model's answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


Delta = Content | Thought | CallStart | CallArguments


class Parsed(NamedTuple):
    """A delta, and the part of the model's text that it stands for."""

    delta: Delta
    length: int = 0
    """Of that part."""
    unread: int = 0
    """How much of the text that the parser was fed comes after that part."""


class FormatParser(Protocol):
    """Finds reasoning, content and calls in one family's format. It takes what `AnswerParser` is given."""

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Parsed]: ...

    def finish(self) -> list[Parsed]: ...
