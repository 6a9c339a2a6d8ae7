"""OpenAI's format for answers."""

import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from bulkhead.protocol.answer import AnswerEvent, Finished, Started, TokenLogprobs, Usage
from bulkhead.protocol.json_text import JsonArray, encoded, with_field
from bulkhead.protocol.tokens import TokenTable
from bulkhead_render import CallArguments, CallStart, Content, Thought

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


class ChatCompletionWriter:
    """An `AnswerWriter` of a chat completion, or of its chunks."""

    def __init__(self, stream: bool, model: str, token_table: TokenTable) -> None:
        self.size = 0
        self._stream = stream
        self._token_table = token_table
        self._head = completion_head("chatcmpl", "chat.completion.chunk" if stream else "chat.completion", model)
        self._events: dict[int, list[AnswerEvent]] = defaultdict(list)
        self._logprobs: dict[int, JsonArray] = defaultdict(JsonArray)

    def add(self, sample: int, events: Sequence[AnswerEvent]) -> None:
        self._events[sample] += [event for event in events if not isinstance(event, TokenLogprobs)]
        for event in events:
            if isinstance(event, TokenLogprobs):
                self.size += self._logprobs[sample].extend(self._entries(event))

    def take(self, usage: Usage | None) -> bytes:
        choices = JsonArray()
        for sample in sorted(self._events):
            choices.append(self._choice(sample, self._events.pop(sample), self._logprobs.pop(sample, None)))
        self.size = 0
        head = self._head | {"usage": usage_json(usage)} if usage else self._head
        return b"".join(with_field(head, "choices", choices.pieces()))

    def _choice(self, sample: int, events: Sequence[AnswerEvent], logprobs: JsonArray | None) -> list[bytes]:
        message = _message(events, self._stream)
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


def _message(events: Sequence[AnswerEvent], stream: bool) -> Json:
    message: Json = {}
    if content := "".join(event.text for event in events if isinstance(event, Content)):
        message["content"] = content
    if thought := "".join(event.text for event in events if isinstance(event, Thought)):
        message["reasoning"] = message["reasoning_content"] = thought  # clients know it by either name
    calls: dict[int, Json] = {}
    for event in events:
        if isinstance(event, CallStart):
            calls[event.index] = {"id": event.id, "type": "function", "function": {"name": event.name, "arguments": ""}}
        elif isinstance(event, CallArguments):
            calls.setdefault(event.index, {"function": {"arguments": ""}})["function"]["arguments"] += event.text
    if calls:
        message["tool_calls"] = [{"index": index, **call} if stream else call for index, call in calls.items()]
    return message
