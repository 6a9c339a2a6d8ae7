"""A chat answer in OpenAI's format, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from bulkhead.protocol.request import Output
from bulkhead.protocol.tokens import TokenTable
from bulkhead_render import CallArguments, CallStart, Content, Delta, Prompt, Thought

Json = dict[str, Any]


class Completion:
    def __init__(self, prompt: Prompt, samples: int, stream: bool, model: str, token_table: TokenTable) -> None:
        self._token_table = token_table
        self._stream = stream
        self._parsers = [prompt.parser() for _ in range(samples)]
        self._begun: set[int] = set()
        self._calling: set[int] = set()
        self._prompt_tokens = len(prompt.token_ids)
        self._completion_tokens = 0
        self._head: Json = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if stream else "chat.completion",
            "created": int(time.time()),
            "model": model,
        }

    def body(self, outputs: Sequence[Output], final: bool, cached_tokens: int) -> Json:
        """The next chunk, of which the last has the usage; or, given everything at once, the completion."""
        self._completion_tokens += sum(len(output.token_ids) for output in outputs)
        body = self._head | {"choices": [self._choice(output) for output in outputs]}
        if final:
            body["usage"] = {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": self._prompt_tokens + self._completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            }
        return body

    def _choice(self, output: Output) -> Json:
        parser = self._parsers[output.index]
        deltas = [*parser.feed(output.text, output.token_ids), *(parser.finish() if output.finish_reason else ())]
        message = _message(deltas, self._stream)
        if "tool_calls" in message:
            self._calling.add(output.index)
        if output.index not in self._begun:
            self._begun.add(output.index)
            message = {"role": "assistant", "content": None if "tool_calls" in message else ""} | message
        called = output.finish_reason == "stop" and output.index in self._calling
        return {
            "index": output.index,
            "delta" if self._stream else "message": message,
            "logprobs": self._logprobs(output) if output.logprobs else None,
            "finish_reason": "tool_calls" if called else output.finish_reason,
            "stop_reason": output.stop_reason,
        }

    def _logprobs(self, output: Output) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = self._token_table.pieces[token]
            return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

        pairs = list(zip(output.token_ids, output.logprobs, strict=True))
        if output.finish_reason == "stop" and pairs[-1][0] in self._token_table.eos_ids:
            pairs.pop()
        return {
            "content": [
                entry(token, own.logprob) | {"top_logprobs": [entry(*pair) for pair in own.top]} for token, own in pairs
            ]
        }


def _message(deltas: Sequence[Delta], stream: bool) -> Json:
    message: Json = {}
    if content := "".join(delta.text for delta in deltas if isinstance(delta, Content)):
        message["content"] = content
    if thought := "".join(delta.text for delta in deltas if isinstance(delta, Thought)):
        message["reasoning"] = message["reasoning_content"] = thought  # clients know it by either name
    calls: dict[int, Json] = {}
    for delta in deltas:
        if isinstance(delta, CallStart):
            calls[delta.index] = {"id": delta.id, "type": "function", "function": {"name": delta.name, "arguments": ""}}
        elif isinstance(delta, CallArguments):
            calls.setdefault(delta.index, {"function": {"arguments": ""}})["function"]["arguments"] += delta.text
    if calls:
        message["tool_calls"] = [{"index": index, **call} if stream else call for index, call in calls.items()]
    return message
