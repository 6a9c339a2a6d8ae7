"""Finds the form of a conversation, nearest to the request's, of which a template writes everything.

The template is tried on a stand-in: one exchange of each shape, with a numbered probe in place of each text.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from bulkhead_render.errors import TemplateError
from bulkhead_render.parsing.call_formats import CallFormat
from bulkhead_render.request.messages import Message, ToolCall
from bulkhead_render.templates import reshaping
from bulkhead_render.templates.reshaping import Messages
from bulkhead_render.templates.template import TemplateTimeoutError

_Step = Callable[[Messages], Messages]

# Each aspect's forms, from the request's own to the one that asks least of a template.
_SYSTEM: list[list[_Step]] = [
    [],
    [reshaping.with_one_leading_system],
    [reshaping.with_late_system_as_user],
    [reshaping.with_system_first],
    [reshaping.with_system_as_user],
]
_TURNS: list[list[_Step]] = [[], [reshaping.with_turns_merged], [reshaping.with_user_first]]
_PARTS: list[list[_Step]] = [
    [],
    [reshaping.with_system_parts_joined],
    [reshaping.with_content_as_parts],
    [reshaping.with_parts_joined],
    [reshaping.with_parts_joined, reshaping.with_content_as_parts],
]


class _Calls(NamedTuple):
    steps: tuple[_Step, ...] = ()
    as_text: bool = False
    results_as_text: bool = False


_CALLS = [
    _Calls(),
    _Calls((reshaping.with_arguments_as_text,)),
    _Calls((reshaping.with_one_call_a_turn,)),
    _Calls((reshaping.with_text_before_calls,)),
    _Calls((reshaping.with_one_call_a_turn, reshaping.with_text_before_calls)),
    _Calls(results_as_text=True),
    _Calls(as_text=True),
    _Calls(as_text=True, results_as_text=True),
]

_COMPLETED, _DESCRIBED = 1, 2
"""The other forms of the tools."""

_PROBE = re.compile(r"(?=(7391\d{8}))")
"""Digits, which no filter changes. Other digits may stand right before them."""


class _Form(NamedTuple):
    """For each aspect, an index into its forms. What comes first has the first claim to stay as it is."""

    tools: int = 0
    calls: int = 0
    system: int = 0
    turns: int = 0
    parts: int = 0


_PLAINEST = _Form(_DESCRIBED, len(_CALLS) - 1, len(_SYSTEM) - 1, len(_TURNS) - 1, len(_PARTS) - 1)


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    functions: list[dict[str, Any]]


def fitted(conversation: Conversation, spelling: CallFormat, write: Callable[[Conversation], str]) -> Conversation:
    """`write` runs the template. Where that fails on every form, the request's own is returned, to get the error."""
    trial = _Trial(conversation, spelling, write)
    if trial.passes(_Form()):
        return conversation
    lasts = _PLAINEST._asdict().items()
    single_changes = (_changed(_Form(), aspect, index + 1) for aspect, last in lasts for index in range(last))
    form = next(filter(trial.passes, (_PLAINEST, *single_changes)), None)
    if form is None:
        trial.check_losses()
        return conversation
    # A system message that switches the tools off is obeyed, and they are described in it.
    for aspect in ("system", *_Form._fields) if trial.loses_tools() else _Form._fields:
        form = next(filter(trial.passes, (_changed(form, aspect, index) for index in range(getattr(form, aspect) + 1))))
    return _reshaped(conversation, form, spelling)


def _changed(form: _Form, aspect: str, index: int) -> _Form:
    return form._replace(**{aspect: index})


def _reshaped(conversation: Conversation, form: _Form, spelling: CallFormat) -> Conversation:
    messages, functions, calls = conversation.messages, conversation.functions, _CALLS[form.calls]
    if form.tools == _COMPLETED:
        functions = list(map(reshaping.completed_function, functions))
    elif form.tools == _DESCRIBED and functions:
        messages, functions = reshaping.with_tools_described(messages, functions, spelling), []
    steps = list(_SYSTEM[form.system])
    if calls.as_text:
        steps.append(partial(reshaping.with_calls_as_text, spelling=spelling))
    if calls.results_as_text:
        steps.append(reshaping.with_results_as_text)
    for step in (*steps, *_TURNS[form.turns], *calls.steps, *_PARTS[form.parts]):
        messages = step(messages)
    return Conversation(messages, functions)


def _sampled(messages: Messages) -> Iterator[int]:
    """The first exchange of each shape, and the last ones, which templates treat apart. Some take quadratic time."""
    starts = [0, *(index for index, message in enumerate(messages) if index and message.role == "assistant")]
    last_question = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    seen: set[Hashable] = set()
    for number, (start, end) in enumerate(pairwise([*starts, len(messages)])):
        shape = start > last_question, _shape(messages[start:end])
        if shape not in seen or number >= len(starts) - 2 or start <= last_question < end:
            seen.add(shape)
            yield from range(start, end)


def _shape(exchange: Messages) -> Hashable:
    ids = {call.id: place for place, call in enumerate(exchange[0].tool_calls)}

    def of(message: Message) -> Hashable:
        content = message.content
        texts = bool(content.strip()) if isinstance(content, str) else tuple(bool(part.strip()) for part in content)
        calls = tuple((bool(call.id), type(call.arguments), bool(call.arguments)) for call in message.tool_calls)
        switches = message.text if message.role == "system" else ""
        return message.role, texts, switches, bool(message.reasoning), calls, ids.get(message.tool_call_id)

    return tuple(map(of, exchange))


class _Trial:
    def __init__(self, conversation: Conversation, spelling: CallFormat, write: Callable[[Conversation], str]) -> None:
        self._conversation, self._spelling, self._write = conversation, spelling, write
        self._probes: dict[str, tuple[str, str]] = {}
        """For each: where in the request it stands, and for which text."""
        self._losses: dict[str, list[str] | None] = {}
        functions = [each | {"name": self._probe("tools", each["name"])} for each in conversation.functions]
        messages = [self._message(index, conversation.messages[index]) for index in _sampled(conversation.messages)]
        self._stand_in = Conversation(messages, functions)

    def passes(self, form: _Form) -> bool:
        return self._lost(form) == []

    def loses_tools(self) -> bool:
        return any(self._probes[probe][0] == "tools" for probe in self._lost(_Form()) or ())

    def check_losses(self) -> None:
        """A template may treat a probe unlike the text, so only the real prompt shows that something is lost."""
        if lost := self._lost(_Form()):
            prompt = self._write(self._conversation)
            for place, text in map(self._probes.__getitem__, lost):
                if text.strip() not in prompt:
                    raise TemplateError(f"the template has no place for {place}, and would leave it out of the prompt")

    def _lost(self, form: _Form) -> list[str] | None:
        """None if the template fails. Most forms leave a conversation as it is, and need no second run."""
        stand_in = _reshaped(self._stand_in, form, self._spelling)
        if (key := repr(stand_in)) not in self._losses:
            try:
                written = set(_PROBE.findall(self._write(stand_in)))
                self._losses[key] = [probe for probe in self._probes if probe not in written]
            except TemplateTimeoutError:
                raise
            except TemplateError:
                self._losses[key] = None
        return self._losses[key]

    def _probe(self, place: str, text: str) -> str:
        if not text.strip():
            return text[:1]
        self._probes[probe := f"7391{len(self._probes):08}"] = place, text
        return probe

    def _message(self, index: int, message: Message) -> Message:
        said, called = partial(self._probe, f"messages[{index}].content"), f"messages[{index}].tool_calls"

        def call(given: ToolCall) -> ToolCall:
            text = given.arguments if isinstance(given.arguments, str) else next(iter(given.arguments), "")
            probe = self._probe(called, text)
            as_object = {"key": probe} if probe else {}
            arguments = probe if isinstance(given.arguments, str) else as_object
            return ToolCall(given.id, self._probe(called, given.name), arguments)

        def stand_in(text: str) -> str:
            """A system message keeps its words, since some of them switch parts of a template off."""
            return (text if message.role == "system" else "") + said(text)

        texts = message.content
        content = stand_in(texts) if isinstance(texts, str) else tuple(map(stand_in, texts))
        calls = tuple(map(call, message.tool_calls))
        return replace(message, content=content, reasoning=message.reasoning and "text", tool_calls=calls)
