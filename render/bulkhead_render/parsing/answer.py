"""What a parser makes of a model's answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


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


class AnswerParser(Protocol):
    """Reads one sample. Joined, its deltas are the same wherever the stream was cut into pieces."""

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        """Take newly decoded text, with `Prompt.markers` kept in it, and the new tokens, which may run ahead of it."""

    def finish(self) -> list[Delta]:
        """Give up what was held back. The answer may have been cut anywhere."""
