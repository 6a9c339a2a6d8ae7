"""Streaming parsers for plain content and for thinking blocks."""

import string
from collections.abc import Callable, Sequence

from bulkhead_render.guide import Reasoning
from bulkhead_render.parsing.answer import Content, FormatParser, Parsed, Thought
from bulkhead_render.parsing.stream import Trimmer


def _partial_start(text: str, marker: str) -> int:
    """Where the end of `text` begins that may yet grow into `marker`; its length if nowhere."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class ContentParser:
    """All of the answer is content."""

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Parsed]:
        return [Parsed(Content(text), len(text))] if text else []

    def finish(self) -> list[Parsed]:
        return []


class ReasoningParser:
    """Takes a thinking block off the start of the answer, and hands the rest to `answer`."""

    def __init__(self, reasoning: Reasoning, answer: FormatParser, guided: bool) -> None:
        self._reasoning = reasoning
        self._answer = answer
        self._guided = guided
        self._text = ""
        self._thought = Trimmer(keep_leading=False)
        self._state: Callable[[], list[Parsed]] = self._in_thought if reasoning.opened else self._at_start

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Parsed]:
        self._text += text
        return self._state()

    def finish(self) -> list[Parsed]:
        if self._state == self._in_thought:
            return self._think(self._text)
        return self._in_answer() + self._answer.finish()

    def _think(self, text: str) -> list[Parsed]:
        passed = self._thought.feed(text)
        return [Parsed(Thought(passed))] if passed else []

    def _at_start(self) -> list[Parsed]:
        # Under a guide a block opens at once or not at all.
        start = self._text.removeprefix(self._reasoning.lead) if self._guided else self._text.lstrip()
        if start.startswith(self._reasoning.open):
            self._text, self._state = start.removeprefix(self._reasoning.open), self._in_thought
        elif self._reasoning.open.startswith(start):
            return []
        else:
            self._state = self._in_answer
        return self._state()

    def _in_thought(self) -> list[Parsed]:
        thought, closed, rest = self._text.partition(self._reasoning.close)
        if not closed:
            end = _partial_start(thought, self._reasoning.close)
            self._text = thought[end:]
            return self._think(thought[:end])
        self._text, self._state = rest, self._after_thought
        return self._think(thought) + self._state()

    def _after_thought(self) -> list[Parsed]:
        self._text = self._text.lstrip(string.whitespace)
        if self._text:
            self._state = self._in_answer
        return self._in_answer()

    def _in_answer(self) -> list[Parsed]:
        text, self._text = self._text, ""
        return self._answer.feed(text, ())


class SpaceDropper:
    """Drops one space from the start of the answer, and hands the rest to `answer`."""

    def __init__(self, answer: FormatParser) -> None:
        self._answer = answer
        self._started = False

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Parsed]:
        if text and not self._started:
            text, self._started = text.removeprefix(" "), True
        return self._answer.feed(text, token_ids)

    def finish(self) -> list[Parsed]:
        return self._answer.finish()
