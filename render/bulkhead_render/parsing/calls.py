"""The streaming parser for content and tool calls.

The guide fixes how a call is spelt, so this matches exact text and needs no repairs or guesses.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from bulkhead_render.parsing.answer import CallArguments, CallStart, Content, Delta
from bulkhead_render.parsing.arguments import SPACE, read_arguments
from bulkhead_render.parsing.call_formats import CallFormat
from bulkhead_render.parsing.frames import Frame
from bulkhead_render.parsing.stream import Literals, Steps, Stream, Trimmer
from bulkhead_render.request.tools import Tool, ToolChoice


class CallSyntax:
    """What the parsers of one request's samples look for."""

    def __init__(self, spellings: Sequence[CallFormat], frame: Frame, choice: ToolChoice) -> None:
        self.frame, self.forced = frame, choice.forced
        self.triggers = tuple(spelling.trigger for spelling in spellings if spelling.trigger and choice.allowed)
        self.first: dict[str, tuple[CallFormat, Tool]] = {}
        self.later: dict[str, Tool] = {}
        for spelling in spellings:
            for tool in choice.allowed:
                for opening in spelling.openings(tool.name):
                    self.first[spelling.open + opening] = spelling, tool
                    self.later[(spelling.separator or "") + opening] = tool
        self.first_calls, self.later_calls = Literals(self.first), Literals(self.later)
        self.in_prose = Literals([*self.first, frame.text_close, frame.between])


class CallParser:
    """Tool calls among free text, or, if not `free_text`, either calls from the start or guided content."""

    def __init__(self, syntax: CallSyntax, free_text: bool) -> None:
        self._syntax = syntax
        self._free_text = free_text
        self._stream = Stream()
        self._deltas: list[Delta] = []
        self._texts: list[str] = []
        """The pieces of the last delta, which are joined once."""
        self._calls = 0
        self._in_markup = False
        self._prose = Trimmer(keep_leading=True)
        self._steps = self._answer()

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        self._stream.extend(text)
        next(self._steps, None)
        return self._taken()

    def finish(self) -> list[Delta]:
        rest = self._stream.unread
        if not (self._in_markup or self._syntax.forced or rest.startswith(self._syntax.triggers)):
            self._add(Content, self._prose.feed(rest) + "".join(self._prose.held))
        return self._taken()

    def _answer(self) -> Steps[None]:
        stream, syntax, frame = self._stream, self._syntax, self._syntax.frame
        if frame.text_opens:
            yield from stream.take_one_of(Literals([frame.lead]))
        has_header = yield from stream.take_one_of(Literals(frame.text_opens))
        while self._free_text:
            found = yield from stream.take_until(syntax.in_prose, self._say)
            if found in syntax.first:
                yield from self._calls_from(found)
            elif found == frame.between:
                yield from stream.take_one_of(Literals(frame.text_opens))
        if not has_header and (found := (yield from stream.take_one_of(syntax.first_calls))):
            yield from self._calls_from(found)
        else:
            yield from self._guided_content()

    def _guided_content(self) -> Steps[None]:
        """A closing is one only at the very end, since what the guide has allowed must reach the client whole."""
        closing = Literals([self._syntax.frame.text_close])
        while True:
            self._in_markup = False
            found = yield from self._stream.take_until(closing, partial(self._add, Content))
            self._in_markup = True
            yield from self._stream.peek()
            self._add(Content, found)

    def _calls_from(self, opening: str) -> Steps[None]:
        stream, (spelling, tool) = self._stream, self._syntax.first[opening]
        self._in_markup, self._prose = True, Trimmer(keep_leading=False)
        while True:
            self._end_delta()
            self._deltas.append(CallStart(self._calls, spelling.new_id(), tool.name))
            self._calls += 1
            yield from read_arguments(stream, spelling.arguments, tool.schema, partial(self._add, CallArguments))
            if tail := spelling.tail.lstrip():
                yield from stream.take_run(SPACE)
                yield from stream.take(len(tail))
            if self._free_text and not spelling.open:
                break
            if not (found := (yield from stream.take_one_of(self._syntax.later_calls))):
                yield from stream.take(len(spelling.close))
                break
            tool = self._syntax.later[found]
        self._in_markup = not self._free_text

    def _say(self, text: str) -> None:
        self._add(Content, self._prose.feed(text))

    def _add(self, kind: type[Content | CallArguments], text: str) -> None:
        if not text:
            return
        if not (self._deltas and isinstance(self._deltas[-1], kind)):
            self._end_delta()
            self._deltas.append(Content("") if kind is Content else CallArguments(self._calls - 1, ""))
        self._texts.append(text)

    def _end_delta(self) -> None:
        if self._texts and not isinstance(last := self._deltas[-1], CallStart):
            self._deltas[-1], self._texts = replace(last, text="".join(self._texts)), []

    def _taken(self) -> list[Delta]:
        self._end_delta()
        deltas, self._deltas = self._deltas, []
        return deltas
