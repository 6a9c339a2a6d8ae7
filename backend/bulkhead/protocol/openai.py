"""OpenAI's format for answers."""

import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from bulkhead.protocol.answer import AnswerEvent, Finished, Started, TokenLogprobs, Usage
from bulkhead.protocol.arguments import custom_input
from bulkhead.protocol.json_text import JsonArray, encoded, with_field
from bulkhead.protocol.tokens import TokenTable
from bulkhead_render import CallArguments, CallStart, ChatRequest, Content, Thought

Json = dict[str, Any]


def completion_head(id_prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def ignored_tools(types: Collection[str]) -> Json:
    """The field by which each API's reply names the hosted tools that the model was not shown."""
    return {"ignored_tools": list(dict.fromkeys(types))} if types else {}


@dataclass(frozen=True)
class _CustomInput:
    index: int
    text: str


class _CustomCalls:
    """Of one sample. The model writes each as a function's arguments, so its input is known at its end."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._open: int | None = None
        self._arguments: list[str] = []

    def translated(self, events: Sequence[AnswerEvent]) -> Iterator[AnswerEvent | _CustomInput]:
        for event in events:
            if self._open is not None and isinstance(event, CallArguments):
                self._arguments.append(event.text)
                continue
            if self._open is not None and isinstance(event, CallStart | Finished):
                yield _CustomInput(self._open, custom_input("".join(self._arguments)))
                self._open, self._arguments = None, []
            if isinstance(event, CallStart) and event.name in self._names:
                self._open = event.index
            yield event


class ChatCompletionWriter:
    """An `AnswerWriter` of a chat completion, or of its chunks."""

    def __init__(
        self, request: ChatRequest, stream: bool, model: str, system_fingerprint: str, token_table: TokenTable
    ) -> None:
        self.size = 0
        self._stream = stream
        self._token_table = token_table
        self._head = completion_head("chatcmpl", "chat.completion.chunk" if stream else "chat.completion", model)
        self._head["system_fingerprint"] = system_fingerprint
        self._first_fields = ignored_tools(request.tool_choice.ignored)
        self._custom_names = names = {tool.name for tool in request.tools if tool.is_custom}
        self._custom_calls: dict[int, _CustomCalls] = defaultdict(lambda: _CustomCalls(names))
        self._events: dict[int, list[AnswerEvent | _CustomInput]] = defaultdict(list)
        self._logprobs: dict[int, JsonArray] = defaultdict(JsonArray)

    def add(self, sample: int, events: Sequence[AnswerEvent]) -> None:
        translated = self._custom_calls[sample].translated(events) if self._custom_names else events
        self._events[sample] += [event for event in translated if not isinstance(event, TokenLogprobs)]
        for event in events:
            if isinstance(event, TokenLogprobs):
                self.size += self._logprobs[sample].extend(self._entries(event))

    def take(self, usage: Usage | None) -> bytes:
        choices = JsonArray()
        for sample in sorted(self._events):
            choices.append(self._choice(sample, self._events.pop(sample), self._logprobs.pop(sample, None)))
        self.size = 0
        head, self._first_fields = self._head | self._first_fields, {}
        if usage:
            head["usage"] = usage_json(usage)
        return b"".join(with_field(head, "choices", choices.pieces()))

    def _choice(
        self, sample: int, events: Sequence[AnswerEvent | _CustomInput], logprobs: JsonArray | None
    ) -> list[bytes]:
        message = _message(events, self._stream, self._custom_names)
        if events and isinstance(events[0], Started):
            message = {"role": "assistant", "content": None if "tool_calls" in message else ""} | message
        choice: Json = {"index": sample, "delta" if self._stream else "message": message}
        choice |= {"finish_reason": None, "stop_reason": None}
        if events and isinstance(end := events[-1], Finished):
            reason = "tool_calls" if end.reason == "stop" and end.called_tools else end.reason
            choice |= {"finish_reason": reason, "stop_reason": end.stop_reason} | end.reports
        return with_field(choice, "logprobs", with_field({}, "content", logprobs.pieces()) if logprobs else [b"null"])

    def _entries(self, event: TokenLogprobs) -> list[bytes]:
        table, entries = self._token_table, []
        for token, own in zip(event.token_ids, event.logprobs, strict=True):
            top = b",".join([b"%b%r}" % (_entry_start(table, other), logprob) for other, logprob in own.top])
            entries.append(b'%b%r,"top_logprobs":[%b]}' % (_entry_start(table, token), own.logprob, top))
        return entries


@cache
def _entry_start(token_table: TokenTable, token: int) -> bytes:
    piece = token_table.pieces[token]
    return encoded({"token": piece.decode(errors="replace"), "bytes": list(piece)})[:-1] + b',"logprob":'


def _message(events: Sequence[AnswerEvent | _CustomInput], stream: bool, custom_names: Collection[str]) -> Json:
    message: Json = {}
    if content := "".join(event.text for event in events if isinstance(event, Content)):
        message["content"] = content
    if thought := "".join(event.text for event in events if isinstance(event, Thought)):
        message["reasoning"] = message["reasoning_content"] = thought  # clients know it by either name
    calls: dict[int, Json] = {}
    for event in events:
        if isinstance(event, CallStart) and event.name in custom_names:
            calls[event.index] = {"id": event.id, "type": "custom", "custom": {"name": event.name, "input": ""}}
        elif isinstance(event, _CustomInput):
            calls.setdefault(event.index, {"custom": {}})["custom"]["input"] = event.text
        elif isinstance(event, CallStart):
            calls[event.index] = {"id": event.id, "type": "function", "function": {"name": event.name, "arguments": ""}}
        elif isinstance(event, CallArguments):
            calls.setdefault(event.index, {"function": {"arguments": ""}})["function"]["arguments"] += event.text
    if calls:
        message["tool_calls"] = [{"index": index, **call} if stream else call for index, call in calls.items()]
    return message
