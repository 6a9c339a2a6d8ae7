"""An answer's events as an Anthropic message, or as the events of its stream."""

import json
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bulkhead.gateway.http.failures import Json
from bulkhead.protocol.answer import AnswerEvent, Finished, Started, Usage
from bulkhead.protocol.openai import ignored_tools
from bulkhead_render import CallArguments, CallStart, Content, Thought

_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class MessageWriter:
    def __init__(
        self,
        model: str,
        reports_cache: bool,
        only_warms_cache: bool = False,
        hosted_tools: Sequence[str] = (),
        prompt_room: float = math.inf,
    ) -> None:
        """Anthropic takes cached tokens out of `input_tokens`, but only for a request that has `cache_control`.

        With `only_warms_cache`, the one token that the engine had to generate is left out. After a prompt of more than
        `prompt_room` tokens, the context ends before `max_tokens` does.
        """
        self._ignored_tools = ignored_tools(hosted_tools)
        self._prompt_room = prompt_room
        self._only_warms_cache = only_warms_cache
        self._model = model
        self._reports_cache = reports_cache
        self._index = -1
        self._open: str | None = None

    def whole(self, events: Sequence[AnswerEvent], usage: Usage | None) -> Json:
        """What a client would make of the stream."""
        message: Json = {}
        blocks: list[tuple[Json, list[str]]] = []
        for event in self.events(events, usage):
            if event["type"] == "message_start":
                message = event["message"]
            elif event["type"] == "content_block_start":
                blocks.append((event["content_block"], []))
            elif event["type"] == "content_block_delta":
                blocks[-1][1].append(event["delta"][_DELTA_FIELDS[event["delta"]["type"]]])
            elif event["type"] == "message_delta":
                message |= event["delta"] | {"usage": event["usage"]}
        return message | {"content": [_filled(block, "".join(parts)) for block, parts in blocks]}

    def events(self, events: Sequence[AnswerEvent], usage: Usage | None) -> Iterator[Json]:
        if self._only_warms_cache:
            started = [event for event in events if isinstance(event, Started)]
            events = [*started, Finished("length", stop_reason=None, called_tools=False)]
            usage = usage and replace(usage, completion_tokens=0)
        for event in events:
            match event:
                case Started(prompt_tokens):
                    yield {"type": "message_start", "message": self._message(Usage(prompt_tokens, 0, 0))}
                case Thought(text) if text:
                    if self._open != "thinking":
                        yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
                    yield self._delta("thinking_delta", text)
                case Content(text) if text:
                    if self._open != "text":
                        yield from self._begin({"type": "text", "text": ""})
                    yield self._delta("text_delta", text)
                case CallStart(_, call_id, name):
                    yield from self._begin({"type": "tool_use", "id": call_id, "name": name, "input": {}})
                case CallArguments(_, text):
                    yield self._delta("input_json_delta", text)
                case Finished() if usage:
                    yield from self._close()
                    ending = _ending(event, usage.prompt_tokens > self._prompt_room) | event.reports
                    yield {"type": "message_delta", "delta": ending, "usage": self._usage(usage)}
                    yield {"type": "message_stop"}

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._open:
            self._open = None
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, kind: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, _DELTA_FIELDS[kind]: text}}

    def _message(self, usage: Usage) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(usage),
            **self._ignored_tools,
        }

    def _usage(self, usage: Usage) -> Json:
        cached = usage.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": usage.completion_tokens,
        }


def _filled(block: Json, text: str) -> Json:
    if block["type"] != "tool_use":
        return block | {block["type"]: text}
    try:
        return block | {"input": json.loads(text)}
    except ValueError:
        return block  # max_tokens cut the call, and the stop reason says so


def _ending(end: Finished, context_ends_first: bool) -> Json:
    if end.reason == "length":
        reason = "model_context_window_exceeded" if context_ends_first else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}
    if not end.called_tools and isinstance(end.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_reason}
    return {"stop_reason": "tool_use" if end.called_tools else "end_turn", "stop_sequence": None}
