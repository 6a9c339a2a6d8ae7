"""A worker's OpenAI completion or chunks, said again as an Anthropic message or its events."""

import json
from collections.abc import Iterator

from bulkhead.gateway.http.failures import Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageWriter:
    def __init__(self, model: str, reports_cache: bool) -> None:
        """Anthropic takes cached tokens out of `input_tokens`, but only for a request that has `cache_control`."""
        self._model = model
        self._reports_cache = reports_cache
        self._started = False
        self._index = -1
        self._open: str | None = None

    def whole(self, completion: Json) -> Json:
        choice = completion["choices"][0]
        message, blocks = choice["message"], []
        if thought := message.get("reasoning"):
            blocks.append(_thinking(thought))
        if text := message.get("content"):
            blocks.append({"type": "text", "text": text})
        blocks += [_tool_use(call, _input(call["function"]["arguments"])) for call in message.get("tool_calls", ())]
        return self._message(completion, blocks, self._usage(completion["usage"])) | _ending(choice)

    def events(self, chunk: Json, prompt_tokens: int) -> Iterator[Json]:
        if not self._started:
            self._started = True
            usage = self._usage({"prompt_tokens": prompt_tokens, "completion_tokens": 0})
            yield {"type": "message_start", "message": self._message(chunk, [], usage)}
        for choice in chunk["choices"]:
            yield from self._deltas(choice["delta"])
            if choice["finish_reason"]:
                yield from self._close()
                yield {"type": "message_delta", "delta": _ending(choice), "usage": self._usage(chunk["usage"])}
                yield {"type": "message_stop"}

    def _deltas(self, delta: Json) -> Iterator[Json]:
        calls = delta.get("tool_calls", ())
        # One chunk may end a call and go on with text. The call's block has to be finished first.
        for call in calls:
            if "id" not in call:
                yield self._delta("input_json_delta", partial_json=call["function"]["arguments"])
        if thought := delta.get("reasoning"):
            if self._open != "thinking":
                yield from self._begin(_thinking(""))
            yield self._delta("thinking_delta", thinking=thought)
        if text := delta.get("content"):
            if self._open != "text":
                yield from self._begin({"type": "text", "text": ""})
            yield self._delta("text_delta", text=text)
        for call in calls:
            if "id" in call:
                yield from self._begin(_tool_use(call, {}))
                yield self._delta("input_json_delta", partial_json=call["function"]["arguments"])

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._open:
            self._open = None
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, kind: str, **content: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **content}}

    def _message(self, completion: Json, blocks: list[Json], usage: Json) -> Json:
        return {
            "id": completion["id"].replace("chatcmpl-", "msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _usage(self, usage: Json) -> Json:
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0) if self._reports_cache else 0
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": usage["completion_tokens"],
        }


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(call: Json, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


def _input(arguments: str) -> Json:
    try:
        return json.loads(arguments)
    except ValueError:
        return {}  # max_tokens cut the call, and the stop reason says so


def _ending(choice: Json) -> Json:
    if choice["finish_reason"] == "stop" and isinstance(choice["stop_reason"], str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice["stop_reason"]}
    return {"stop_reason": _STOP_REASONS[choice["finish_reason"]], "stop_sequence": None}
