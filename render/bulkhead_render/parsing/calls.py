"""The streaming parser for content and tool calls.

The guide fixes how a call is spelt, so this matches exact text and needs no repairs or guesses.
"""

from collections.abc import Sequence
from functools import partial

from bulkhead_render.parsing.answer import CallArguments, CallStart, Content, Parsed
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
        self._parsed: list[Parsed] = []
        self._translated_until = 0
        """The end of the text that the arguments so far stand for."""
        self._calls = 0
        self._in_markup = False
        self._prose = Trimmer(keep_leading=True)
        self._steps = self._answer()

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Parsed]:
        self._stream.extend(text)
        next(self._steps, None)
        return self._taken()

    def finish(self) -> list[Parsed]:
        rest = self._stream.unread
        if not (self._in_markup or self._syntax.forced or rest.startswith(self._syntax.triggers)):
            text = self._prose.feed(rest) + "".join(self._prose.held)
            self._parsed.append(Parsed(Content(text), len(text)))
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
            found = yield from self._stream.take_until(closing, self._add_content)
            self._in_markup = True
            yield from self._stream.peek()
            self._add_content(found)

    def _calls_from(self, opening: str) -> Steps[None]:
        stream, (spelling, tool) = self._stream, self._syntax.first[opening]
        self._in_markup, self._prose = True, Trimmer(keep_leading=False)
        while True:
            self._parsed.append(
                Parsed(CallStart(self._calls, spelling.new_id(), tool.name), len(opening), stream.unread_length)
            )
            self._calls, self._translated_until = self._calls + 1, stream.position
            add = partial(self._add_arguments, is_copy=spelling.arguments.syntax == "json")
            yield from read_arguments(stream, spelling.arguments, tool.schema, add)
            if tail := spelling.tail.lstrip():
                yield from stream.take_run(SPACE)
                yield from stream.take(len(tail))
            if self._free_text and not spelling.open:
                break
            if not (opening := (yield from stream.take_one_of(self._syntax.later_calls))):
                yield from stream.take(len(spelling.close))
                break
            tool = self._syntax.later[opening]
        self._in_markup = not self._free_text

    def _say(self, text: str) -> None:
        passed, held_back = self._prose.feed(text), len(text) - len(text.rstrip())
        self._parsed.append(Parsed(Content(passed), len(passed), self._stream.unread_length + held_back))

    def _add_content(self, text: str) -> None:
        self._parsed.append(Parsed(Content(text), len(text), self._stream.unread_length))

    def _add_arguments(self, text: str, is_copy: bool) -> None:
        """JSON that was made from another notation stands for all that was read since the last of it."""
        if text:
            length = len(text) if is_copy else self._stream.position - self._translated_until
            self._parsed.append(Parsed(CallArguments(self._calls - 1, text), length, self._stream.unread_length))
            self._translated_until = self._stream.position

    def _taken(self) -> list[Parsed]:
        parsed, self._parsed = self._parsed, []
        return parsed
