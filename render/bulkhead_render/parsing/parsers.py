"""Streaming parsers for content, tool calls and thinking blocks.

The guide fixes how a call is spelt, so these match exact text and need no repairs or guesses.
"""

import re
import string
from collections.abc import Callable, Sequence

from bulkhead_render.guide import Reasoning
from bulkhead_render.parsing.answer import AnswerParser, CallArguments, CallStart, Content, Delta, Thought
from bulkhead_render.parsing.call_formats import CallFormat
from bulkhead_render.request.tools import ToolChoice

_JSON_PUNCTUATION = re.compile(r'["\\{}\[\]]')


def _partial_start(text: str, marker: str) -> int:
    """Where the end of `text` begins that may yet grow into `marker`; its length if nowhere."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class _Trimmer:
    """Passes text on, but holds whitespace until more text follows: before a marker it is only layout."""

    def __init__(self, keep_leading: bool) -> None:
        self.started = keep_leading
        self.held = ""

    def feed(self, text: str) -> str:
        if not self.started:
            text = text.lstrip()
        if not (body := text.rstrip()):
            self.held += text
            return ""
        passed, self.held, self.started = self.held + body, text[len(body) :], True
        return passed


class _JsonScanner:
    """Finds the end of a JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped_at = -1

    def end(self, text: str) -> int | None:
        for match in _JSON_PUNCTUATION.finditer(text):
            character = match.group()
            if match.start() == self._escaped_at:
                continue
            if character == "\\":
                self._escaped_at = match.end()
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if character in "{[" else -1
                if self._depth <= 0:
                    return match.end() if self._depth == 0 else match.start()
        self._escaped_at -= len(text)
        return None


class ContentParser:
    """All of the answer is content."""

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        return [Content(text)] if text else []

    def finish(self) -> list[Delta]:
        return []


class CallParser:
    """Tool calls among free text, or, if not `free_text`, either calls from the start or guided content."""

    def __init__(self, spelling: CallFormat, choice: ToolChoice, free_text: bool) -> None:
        self._spelling = spelling
        self._forced = choice.forced
        self._free_text = free_text
        self._names = [tool.name for tool in choice.allowed]
        self._expect_openings(spelling.open)
        self._text = ""
        self._calls = 0
        self._prose = _Trimmer(keep_leading=True)
        self._arguments = _JsonScanner()
        # A state takes what it can from `_text`, and says whether another should go on from there.
        self._state: Callable[[list[Delta]], bool] = self._in_prose if free_text else self._at_opening

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        self._text += text
        deltas: list[Delta] = []
        while self._text and self._state(deltas):
            pass
        return deltas

    def finish(self) -> list[Delta]:
        trigger = self._spelling.trigger
        in_call = self._state == self._in_tail or (trigger is not None and self._text.startswith(trigger))
        if in_call or self._forced or (self._calls and (self._spelling.open or not self._free_text)):
            return []  # what is left is the punctuation of a call
        rest = self._prose.feed(self._text) + self._prose.held
        return [Content(rest)] if rest else []

    def _expect_openings(self, before: str) -> None:
        self._openings = {before + self._spelling.opening(name): name for name in self._names}
        self._lead = before + self._spelling.head

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken

    def _pass_prose(self, length: int, deltas: list[Delta]) -> None:
        if passed := self._prose.feed(self._take(length)):
            deltas.append(Content(passed))

    def _in_prose(self, deltas: list[Delta]) -> bool:
        start = self._text.find(self._lead)
        self._pass_prose(start if start >= 0 else _partial_start(self._text, self._lead), deltas)
        if start >= 0:
            self._state = self._at_opening
        return start >= 0

    def _at_opening(self, deltas: list[Delta]) -> bool:
        for opening, name in self._openings.items():
            if self._text.startswith(opening):
                self._take(len(opening))
                deltas.append(CallStart(self._calls, self._spelling.new_id(), name))
                self._calls += 1
                self._prose, self._arguments = _Trimmer(keep_leading=False), _JsonScanner()
                self._state = self._in_arguments
                return True
        if any(opening.startswith(self._text) for opening in self._openings):
            return False
        if self._calls and self._spelling.open:
            self._take(len(self._spelling.close))
        elif self._free_text:
            self._pass_prose(1, deltas)
        self._state = self._in_prose if self._free_text else self._in_content
        return True

    def _in_arguments(self, deltas: list[Delta]) -> bool:
        end = self._arguments.end(self._text)
        if text := self._take(len(self._text) if end is None else end):
            deltas.append(CallArguments(self._calls - 1, text))
        if end is not None:
            self._state = self._in_tail
        return True

    def _in_tail(self, deltas: list[Delta]) -> bool:
        # A guide with free whitespace may have let some follow the arguments.
        self._text = self._text.lstrip()
        if len(self._text) < len(self._spelling.tail):
            return False
        self._take(len(self._spelling.tail))
        if self._free_text and not self._spelling.open:
            self._state = self._in_prose
        else:
            self._expect_openings(self._spelling.separator or "")
            self._state = self._at_opening
        return True

    def _in_content(self, deltas: list[Delta]) -> bool:
        deltas.append(Content(self._take(len(self._text))))
        return False


class ReasoningParser:
    """Takes a thinking block off the start of the answer, and hands the rest to `answer`."""

    def __init__(self, reasoning: Reasoning, answer: AnswerParser, guided: bool) -> None:
        self._reasoning = reasoning
        self._answer = answer
        self._guided = guided
        self._text = ""
        self._thought = _Trimmer(keep_leading=False)
        self._state: Callable[[], list[Delta]] = self._in_thought if reasoning.opened else self._at_start

    def feed(self, text: str, token_ids: Sequence[int]) -> list[Delta]:
        self._text += text
        return self._state()

    def finish(self) -> list[Delta]:
        if self._state == self._in_thought:
            return self._think(self._text)
        return self._in_answer() + self._answer.finish()

    def _think(self, text: str) -> list[Delta]:
        passed = self._thought.feed(text)
        return [Thought(passed)] if passed else []

    def _at_start(self) -> list[Delta]:
        # Under a guide a block opens with the first character or not at all.
        start = self._text if self._guided else self._text.lstrip()
        if start.startswith(self._reasoning.open):
            self._text, self._state = start.removeprefix(self._reasoning.open), self._in_thought
        elif self._reasoning.open.startswith(start):
            return []
        else:
            self._state = self._in_answer
        return self._state()

    def _in_thought(self) -> list[Delta]:
        thought, closed, rest = self._text.partition(self._reasoning.close)
        if not closed:
            end = _partial_start(thought, self._reasoning.close)
            self._text = thought[end:]
            return self._think(thought[:end])
        self._text, self._state = rest, self._after_thought
        return self._think(thought) + self._state()

    def _after_thought(self) -> list[Delta]:
        self._text = self._text.lstrip(string.whitespace)
        if self._text:
            self._state = self._in_answer
        return self._in_answer()

    def _in_answer(self) -> list[Delta]:
        text, self._text = self._text, ""
        return self._answer.feed(text, ())
