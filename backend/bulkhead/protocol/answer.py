"""A chat answer as typed events, in the order in which the model wrote them. Each API writes its reply from these."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, Protocol, get_args

from bulkhead.protocol.confidence import ConfidenceMeter
from bulkhead.protocol.request import FinishReason, Logprobs, Output
from bulkhead.protocol.thinking import Thinking, ThinkingCounter
from bulkhead.protocol.tokens import TokenTable
from bulkhead_render import CallArguments, CallStart, Content, Prompt, Thought

FORMAT_PARAMETER = "chat_response_format"
"""The request parameter by which the gateway asks for `chat_response` as "events"."""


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
    confidence: Literal["values", "text"] | None = None
    """Of each value of the JSON content, or of the content as a whole. Tool calls have values either way."""
    samples: int = 1
    skips_special_tokens: bool = True

    def trimmed(self, output: Output) -> Output:
        if self.logprobs is None:
            return replace(output, logprobs=[]) if output.logprobs else output
        if not self.confidence:
            return output
        return replace(output, logprobs=[each._replace(top=each.top[: self.logprobs]) for each in output.logprobs])


class AnswerReader:
    """From one sample's output to its events."""

    def __init__(self, prompt: Prompt, token_table: TokenTable, reporting: Reporting) -> None:
        self._parser = prompt.parser()
        self._markers = prompt.markers
        self._prefill = prompt.guide.prefill if prompt.guide else ""
        self._token_table = token_table
        self._reporting = reporting
        self._first: list[AnswerEvent] = [Started(len(prompt.token_ids))]
        self._called_tools = False
        self._counter = ThinkingCounter(prompt.reasoning, token_table) if prompt.reasoning else None
        self._thinking = self._counter.initial if self._counter else Thinking("after")
        self._whole = Output(0)
        self._content: list[str] = []
        self._arguments: dict[int, list[str]] = defaultdict(list)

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
        self._called_tools |= any(isinstance(event, CallStart) for event in events)
        if self._reporting.confidence:
            self._keep(output, events)
        if logprobs := self._reporting.trimmed(output).logprobs:
            ends_with_eos = output.finish_reason == "stop" and output.token_ids[-1] in self._token_table.eos_ids
            end = -1 if ends_with_eos else None
            events.append(TokenLogprobs(output.token_ids[:end], logprobs[:end]))
        if output.finish_reason:
            events.append(Finished(output.finish_reason, output.stop_reason, self._called_tools, self._confidence()))
        return events

    def _keep(self, output: Output, events: Sequence[AnswerEvent]) -> None:
        self._whole.token_ids += output.token_ids
        self._whole.logprobs += output.logprobs
        for event in events:
            if isinstance(event, Content):
                self._content.append(event.text)
            elif isinstance(event, CallArguments):
                self._arguments[event.index].append(event.text)

    def _confidence(self) -> dict[str, float] | None:
        if not self._reporting.confidence:
            return None
        table, parser, reporting = self._token_table, self._parser, self._reporting
        hidden = table.specials_except(self._markers) if reporting.skips_special_tokens else ()
        meter = ConfidenceMeter(table.pieces, self._whole.token_ids, self._whole.logprobs, hidden, reporting.samples)
        if self._called_tools:
            confidence: dict[str, float] = {}
            for call, parts in self._arguments.items():
                confidence |= meter.of_values("".join(parts), parser.arguments[call].positions, root=f"/{call}")
            return confidence
        if reporting.confidence == "values":
            return meter.of_values("".join(self._content), parser.content.positions, prefill=self._prefill)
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
    return [_EVENTS[kind](**fields) for _, kind, fields in body["events"]], body["usage"] and Usage(**body["usage"])
