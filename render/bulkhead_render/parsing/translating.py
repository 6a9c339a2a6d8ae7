"""From one sample's text to the deltas that its client gets."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from bulkhead_render.parsing.answer import CallArguments, CallStart, Content, Delta, FormatParser, Parsed
from bulkhead_render.parsing.repeats import RepeatDropper
from bulkhead_render.translation.translator import Translator


class AnswerParser:
    """Splits the answer by its family's format, and translates each part.

    Joined, its deltas are the same wherever the stream was cut into pieces.
    """

    def __init__(
        self, parser: FormatParser, content: Translator, new_arguments: Callable[[], Translator], drops_repeats: bool
    ) -> None:
        self.content = content
        self.arguments: list[Translator] = []
        """For each call."""
        self.openings: list[range] = []
        """For each call: the part of the model's text that names it."""
        self.content_sources: deque[range] | None = None
        """A reader that sets this gets each part of the model's text that is content."""
        self._parser = parser
        self._new_arguments = new_arguments
        self._repeats = RepeatDropper() if drops_repeats else None
        self._length = 0

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        """Take newly decoded text, with `Prompt.markers` kept in it, and the new tokens, which may run ahead of it."""
        self._length += len(text)
        return self._deltas(self._parser.feed(text, token_ids))

    def finish(self) -> list[Delta]:
        """Give up what was held back. The answer may have been cut anywhere."""
        deltas = self._deltas(self._parser.finish())
        return deltas + self._repeats.finish() if self._repeats else deltas

    def _deltas(self, parsed: list[Parsed]) -> list[Delta]:
        deltas = list(_joined([self._translated(*each) for each in parsed]))
        return [passed for delta in deltas for passed in self._repeats.take(delta)] if self._repeats else deltas

    def _translated(self, delta: Delta, length: int, unread: int) -> Delta:
        source = range(self._length - unread - length, self._length - unread)
        if isinstance(delta, Content):
            if self.content_sources is not None and source:
                self.content_sources.append(source)
            return Content(self.content.feed(delta.text, source))
        if isinstance(delta, CallArguments):
            return CallArguments(delta.index, self.arguments[delta.index].feed(delta.text, source))
        if isinstance(delta, CallStart):
            self.arguments.append(self._new_arguments())
            self.openings.append(source)
        return delta


def _joined(deltas: list[Delta]) -> Iterator[Delta]:
    """Neighbouring texts of one kind become one delta, and empty ones none."""
    for _, group in groupby(deltas, type):
        first, *others = group
        if isinstance(first, CallStart):
            yield from (first, *others)
        elif text := first.text + "".join(other.text for other in others if not isinstance(other, CallStart)):
            yield replace(first, text=text) if others else first
