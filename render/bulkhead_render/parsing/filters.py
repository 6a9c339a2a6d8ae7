"""Parsers that change what another parser gives."""

from collections.abc import Sequence

from bulkhead_render.layout.json_text import OneLine, compact
from bulkhead_render.parsing.answer import AnswerParser, CallArguments, CallStart, Content, Delta


class OneLineParser:
    """Puts the arguments of calls on one line, and the content through its own filter."""

    def __init__(self, parser: AnswerParser, content: OneLine) -> None:
        self._parser = parser
        self._content = content
        self._arguments = OneLine()

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        return self._rewritten(self._parser.feed(text, token_ids))

    def finish(self) -> list[Delta]:
        return self._rewritten(self._parser.finish())

    def _rewritten(self, deltas: list[Delta]) -> list[Delta]:
        rewritten: list[Delta] = []
        for delta in deltas:
            if isinstance(delta, CallStart):
                self._arguments = OneLine()
            elif isinstance(delta, CallArguments):
                delta = CallArguments(delta.index, self._arguments.feed(delta.text))
            elif isinstance(delta, Content):
                delta = Content(self._content.feed(delta.text))
            if isinstance(delta, CallStart) or delta.text:
                rewritten.append(delta)
        return rewritten


class SpaceDropper:
    """Drops one space from the start of the answer."""

    def __init__(self, parser: AnswerParser) -> None:
        self._parser = parser
        self._started = False

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        if text and not self._started:
            text, self._started = text.removeprefix(" "), True
        return self._parser.feed(text, token_ids)

    def finish(self) -> list[Delta]:
        return self._parser.finish()


class RepeatDropper:
    """Drops a call that equals an earlier one, at which the guide ends the answer. A call is held until it differs."""

    def __init__(self, parser: AnswerParser) -> None:
        self._parser = parser
        self._calls: list[tuple[str, list[str]]] = []
        self._twins: list[str] = []
        """The arguments of the earlier calls that the open one may yet equal."""
        self._held: list[Delta] = []
        self._ended = False

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        return [passed for delta in self._parser.feed(text, token_ids) for passed in self._take(delta)]

    def finish(self) -> list[Delta]:
        passed = [passed for delta in self._parser.finish() for passed in self._take(delta)]
        return passed if self._ended else passed + self._held

    def _take(self, delta: Delta) -> list[Delta]:
        if isinstance(delta, CallStart):
            self._twins = [compact("".join(parts)) for name, parts in self._calls if name == delta.name]
            self._calls.append((delta.name, []))
        elif isinstance(delta, CallArguments):
            self._calls[-1][1].append(delta.text)
            if self._twins:
                written = compact("".join(self._calls[-1][1]))
                self._twins = [twin for twin in self._twins if twin.startswith(written)]
                self._ended |= written in self._twins
        self._held.append(delta)
        if self._twins or self._ended:
            return []
        passed, self._held = self._held, []
        return passed
