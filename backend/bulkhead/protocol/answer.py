"""A chat answer as typed events, in the order in which the model wrote them. Each API writes its reply from these."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, get_args

from bulkhead.protocol.request import FinishReason, Logprobs, Output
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


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


AnswerEvent = Started | Content | Thought | CallStart | CallArguments | TokenLogprobs | Finished
_EVENTS = {kind.__name__: kind for kind in get_args(AnswerEvent)}


class AnswerReader:
    """From one sample's output to its events."""

    def __init__(self, prompt: Prompt, eos_ids: Sequence[int]) -> None:
        self._parser = prompt.parser()
        self._eos_ids = eos_ids
        self._first: list[AnswerEvent] = [Started(len(prompt.token_ids))]
        self._called_tools = False

    def read(self, output: Output) -> list[AnswerEvent]:
        events, self._first = self._first, []
        events += self._parser.feed(output.text, output.token_ids)
        if output.finish_reason:
            events += self._parser.finish()
        self._called_tools |= any(isinstance(event, CallStart) for event in events)
        if output.logprobs:
            ends_with_eos = output.finish_reason == "stop" and output.token_ids[-1] in self._eos_ids
            end = -1 if ends_with_eos else None
            events.append(TokenLogprobs(output.token_ids[:end], output.logprobs[:end]))
        if output.finish_reason:
            events.append(Finished(output.finish_reason, output.stop_reason, self._called_tools))
        return events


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
    """Of a request with one sample. Raises KeyError for any other JSON."""
    body = json.loads(text)
    return [_EVENTS[kind](**fields) for _, kind, fields in body["events"]], body["usage"] and Usage(**body["usage"])
