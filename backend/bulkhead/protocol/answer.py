"""A chat answer as typed events, in the order in which the model wrote them. Each API writes its reply from these."""

import contextlib
import json
import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import reduce
from typing import Any, Protocol, cast, get_args

from bulkhead.protocol.adjustments import CHANGES_OF_MEANING, Adjustment
from bulkhead.protocol.confidence import ConfidenceMeter, PointerRoom
from bulkhead.protocol.content_logprobs import ContentTokens
from bulkhead.protocol.grounding import Grounds
from bulkhead.protocol.request import FinishReason, Logprobs, Output
from bulkhead.protocol.spans import AnswerValue, Locate, Span
from bulkhead.protocol.thinking import Thinking, ThinkingCounter
from bulkhead.protocol.tokens import TokenTable
from bulkhead_render import CallArguments, CallStart, Content, Prompt, Thought
from bulkhead_render.translation.lexer import json_values

FORMAT_PARAMETER = "chat_response_format"
"""The request parameter by which the gateway asks for `chat_response` as "events"."""
REPORTS = ("confidence", "adjusted", "spans")
"""The fields of ours that an API adds to its reply. Each is also an output tensor."""


@dataclass(frozen=True)
class Started:
    prompt_tokens: int


@dataclass(frozen=True)
class TokenLogprobs:
    token_ids: Sequence[int]
    logprobs: Sequence[Logprobs]


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    stop_reason: str | int | None
    called_tools: bool
    confidence: dict[str, float] | None = None
    adjusted: dict[str, dict[str, str]] | None = None
    spans: dict[str, Span | None] | None = None

    @property
    def reports(self) -> dict[str, object]:
        return {name: report for name in REPORTS if (report := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0
    """Among the completion tokens."""


AnswerEvent = Started | Content | Thought | CallStart | CallArguments | TokenLogprobs | Finished
_EVENTS = {kind.__name__: kind for kind in get_args(AnswerEvent)}


@dataclass(frozen=True)
class Reporting:
    """What a request wants to be told. The engine may compute more logprobs than these, for the confidence."""

    logprobs: int | None = None
    confidence: bool = False
    spans: bool = False
    is_json: bool = False
    """Whether those two are of each value of the content, or of its whole text. Tool calls have values either way."""
    adjusted: bool = False
    """Whether the output of that name is wanted. A chat's response has the adjustments anyway."""
    samples: int = 1
    skips_special_tokens: bool = True

    @property
    def outputs(self) -> list[str]:
        return [name for name in REPORTS if getattr(self, name)]

    def trimmed(self, output: Output) -> Output:
        if self.logprobs is None:
            return replace(output, logprobs=[]) if output.logprobs else output
        if not self.confidence:
            return output
        return replace(output, logprobs=[each._replace(top=each.top[: self.logprobs]) for each in output.logprobs])


class AnswerReader:
    """From one sample's output to its events."""

    def __init__(
        self,
        prompt: Prompt,
        token_table: TokenTable,
        reporting: Reporting,
        grounds: Grounds,
        locate: Locate | None = None,
        only_content_logprobs: bool = False,
    ) -> None:
        """With `only_content_logprobs`, each `Content` is followed by its own logprobs, and other tokens have none."""
        self._locate = locate
        self._grounds = grounds
        self._parser = prompt.parser()
        self._prefill = prompt.guide.prefill if prompt.guide else ""
        self._token_table = token_table
        self._reporting = reporting
        self._first: list[AnswerEvent] = [Started(len(prompt.token_ids))]
        self._calls = 0
        self._counter = ThinkingCounter(prompt.reasoning, token_table) if prompt.reasoning else None
        self._thinking = self._counter.initial if self._counter else Thinking("after")
        self._whole = Output(0)
        self._content: list[str] = []
        self._arguments: dict[int, list[str]] = defaultdict(list)
        self._adjustments: list[Adjustment] = []
        self._pointer_room = PointerRoom(reporting.samples)
        self._characters = 0
        self._hidden = token_table.specials_except(prompt.markers) if reporting.skips_special_tokens else frozenset()
        self._content_tokens: ContentTokens | None = None
        if only_content_logprobs and reporting.logprobs is not None:
            self._content_tokens = ContentTokens(token_table.pieces, self._hidden)
            self._parser.content_sources = deque()

    @property
    def reasoning_tokens(self) -> int:
        return self._thinking.tokens

    def read(self, output: Output) -> list[AnswerEvent]:
        events, self._first = self._first, []
        if self._counter:
            self._thinking = reduce(self._counter.after, output.token_ids, self._thinking)
        events += self._parser.feed(output.text, output.token_ids)
        if output.finish_reason:
            events += self._parser.finish()
        for each in output.adjustments:
            self._pointer_room.spend(each.pointer)
            self._adjustments.append(each._replace(position=self._characters + each.position))
        self._characters += len(output.text)
        self._calls += sum(isinstance(event, CallStart) for event in events)
        if self._reporting.confidence or self._locate:
            self._keep(output, events)
        logprobs = self._reporting.trimmed(output).logprobs
        if self._content_tokens:
            self._content_tokens.add(output.token_ids, logprobs)
            events = list(self._with_content_logprobs(events, self._content_tokens))
        elif logprobs:
            ends_with_eos = output.finish_reason == "stop" and output.token_ids[-1] in self._token_table.eos_ids
            end = -1 if ends_with_eos else None
            events.append(TokenLogprobs(output.token_ids[:end], logprobs[:end]))
        if output.finish_reason:
            events.append(self._finished(output.finish_reason, output.stop_reason))
        return events

    def _with_content_logprobs(self, events: Sequence[AnswerEvent], tokens: ContentTokens) -> Iterator[AnswerEvent]:
        sources, openings = self._parser.content_sources, self._parser.openings
        assert sources is not None
        next_calls = deque(openings[event.index].start for event in events if isinstance(event, CallStart))
        for event in events:
            yield event
            if isinstance(event, CallStart):
                next_calls.popleft()
            elif isinstance(event, Content):
                yield TokenLogprobs(*tokens.take(sources, before=next_calls[0] if next_calls else math.inf))

    def _finished(self, reason: FinishReason, stop_reason: str | int | None) -> Finished:
        adjustments = self._adjustments_by_pointer()
        adjusted = {pointer: {"written": each.written, "action": each.action} for pointer, each in adjustments.items()}
        confidence = self._confidence(adjustments) if self._reporting.confidence else None
        for pointer, each in adjustments.items():
            if confidence and each.action in CHANGES_OF_MEANING:
                confidence |= dict.fromkeys(confidence.keys() & {pointer, ""}, 0.0)
        spans = self._locate(list(self._values(adjustments))) if self._locate else None
        return Finished(reason, stop_reason, self._calls > 0, confidence, adjusted or None, spans)

    def _values(self, adjustments: dict[str, Adjustment]) -> Iterator[AnswerValue]:
        if not self._calls and not self._reporting.is_json:
            yield AnswerValue("", "".join(self._content))
            return
        room = PointerRoom(self._reporting.samples)
        calls = {f"/{call}": "".join(parts) for call, parts in self._arguments.items()}
        for root, text in (calls or {"": self._prefill + "".join(self._content)}).items():
            for value in json_values(text):
                room.spend(pointer := root + value.pointer)
                adjustment = adjustments.get(pointer)
                written = adjustment.written if adjustment and adjustment.action not in CHANGES_OF_MEANING else None
                with contextlib.suppress(ValueError):  # it was cut at `max_tokens`
                    yield AnswerValue(pointer, json.loads(text[value.start : value.end], parse_float=Decimal), written)

    def _adjustments_by_pointer(self) -> dict[str, Adjustment]:
        call_starts, adjustments = [opening.start for opening in self._parser.openings], {}
        for each in self._adjustments:
            calls = bisect_left(call_starts, each.position)
            if calls <= self._calls:  # or it is in a repeated call, which the client has not got
                adjustments[f"/{calls - 1}{each.pointer}" if calls else each.pointer] = each
        return adjustments

    def _keep(self, output: Output, events: Sequence[AnswerEvent]) -> None:
        self._whole.token_ids += output.token_ids
        self._whole.logprobs += output.logprobs
        for event in events:
            if isinstance(event, Content):
                self._content.append(event.text)
            elif isinstance(event, CallArguments):
                self._arguments[event.index].append(event.text)

    def _confidence(self, adjustments: dict[str, Adjustment]) -> dict[str, float]:
        def is_grounded(pointer: str, text: str) -> bool:
            if pointer in adjustments:
                return self._grounds.has(adjustments[pointer].written)
            return self._grounds.has(json.loads(text) if text.startswith('"') and "\\" in text else text)

        table, parser, reporting = self._token_table, self._parser, self._reporting
        whole = self._whole
        meter = ConfidenceMeter(table.pieces, whole.token_ids, whole.logprobs, self._hidden, reporting.samples)
        if self._calls:
            confidence: dict[str, float] = {}
            for call, parts in self._arguments.items():
                values = meter.of_values("".join(parts), parser.arguments[call].positions, is_grounded, f"/{call}")
                confidence |= values | {f"/{call}": meter.of_range(parser.openings[call])}
            return confidence
        if reporting.is_json:
            return meter.of_values("".join(self._content), parser.content.positions, is_grounded, prefill=self._prefill)
        return meter.of_text("".join(self._content), parser.content.positions)


class AnswerWriter(Protocol):
    size: int
    """About how many bytes of logprobs it holds."""

    def add(self, sample: int, events: Sequence[AnswerEvent]) -> None: ...

    def take(self, usage: Usage | None) -> bytes:
        """The JSON for what was added since the last time. The last call has the usage."""


class EventWriter:
    """The events themselves, for `read_events`."""

    size = 0

    def __init__(self) -> None:
        self._events: list[tuple[int, str, object]] = []

    def add(self, sample: int, events: Sequence[AnswerEvent]) -> None:
        self._events += [(sample, type(event).__name__, vars(event)) for event in events]

    def take(self, usage: Usage | None) -> bytes:
        events, self._events = self._events, []
        return json.dumps({"events": events, "usage": usage and vars(usage)}, ensure_ascii=False).encode()


def read_events(text: bytes) -> tuple[list[AnswerEvent], Usage | None]:
    """Of a request with one sample."""
    body = json.loads(text)
    return [_event(kind, fields) for _, kind, fields in body["events"]], body["usage"] and Usage(**body["usage"])


def _event(kind: str, fields: dict[str, Any]) -> AnswerEvent:
    if "logprobs" in fields:
        fields["logprobs"] = [Logprobs(*each) for each in fields["logprobs"]]
    return cast(AnswerEvent, _EVENTS[kind](**fields))
