"""The items of a response's output, each with the stream events that build it."""

from collections.abc import Callable, Iterator, Sequence

from bulkhead.gateway.apis.responses.tools import TOOL_SEARCH, Callee
from bulkhead.gateway.http.failures import Json
from bulkhead.protocol.arguments import custom_input, written_arguments
from bulkhead.protocol.json_text import JsonArray

Events = Iterator[tuple[str, Json]]
"""Each type, less its `response.`, and the fields other than those that place it in the stream."""


class Item:
    id_prefix: str
    fields: Json
    """The item as the client sees it. It has no text until `end`."""

    def begin(self) -> Events:
        yield from ()

    def add(self, text: str) -> Events:
        yield from ()

    def end(self, text: str) -> Events:
        yield from ()


class Message(Item):
    id_prefix = "msg"

    def __init__(self) -> None:
        self.fields = {"type": "message", "role": "assistant", "content": []}
        self._logprobs = JsonArray()

    def begin(self) -> Events:
        yield "content_part.added", {"content_index": 0, "part": _output_text("", JsonArray())}

    def add(self, text: str, logprobs: Sequence[bytes] = ()) -> Events:
        new = JsonArray()
        new.extend(logprobs)
        self._logprobs.extend(logprobs)
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": new}

    def end(self, text: str) -> Events:
        self.fields["content"] = [part := _output_text(text, self._logprobs)]
        yield "output_text.done", {"content_index": 0, "text": text, "logprobs": self._logprobs}
        yield "content_part.done", {"content_index": 0, "part": part}


class Reasoning(Item):
    id_prefix = "rs"

    def __init__(self, as_summary: bool) -> None:
        """A request that asks for a summary gets the reasoning itself there, and not a second time as content."""
        self.fields = {"type": "reasoning", "summary": []} | ({} if as_summary else {"content": []})
        self._field, self._type = ("summary", "summary_text") if as_summary else ("content", "reasoning_text")
        self._part_event = "reasoning_summary_part" if as_summary else "content_part"
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"
        self._index = {f"{self._field}_index": 0}

    def begin(self) -> Events:
        yield f"{self._part_event}.added", {**self._index, "part": {"type": self._type, "text": ""}}

    def add(self, text: str) -> Events:
        yield f"{self._text_event}.delta", {**self._index, "delta": text}

    def end(self, text: str) -> Events:
        part = {"type": self._type, "text": text}
        self.fields[self._field] = [part]
        yield f"{self._text_event}.done", {**self._index, "text": text}
        yield f"{self._part_event}.done", {**self._index, "part": part}


class FunctionCall(Item):
    id_prefix = "fc"

    def __init__(self, call_id: str, callee: Callee) -> None:
        self.fields = {"type": "function_call", **_call_fields(call_id, callee), "arguments": ""}

    def add(self, text: str) -> Events:
        yield "function_call_arguments.delta", {"delta": text}

    def end(self, text: str) -> Events:
        self.fields["arguments"] = text
        yield "function_call_arguments.done", {"name": self.fields["name"], "arguments": text}


class CustomCall(Item):
    """The model writes it as a function's arguments, so its input is known, and sent, at its end."""

    id_prefix = "ctc"

    def __init__(self, call_id: str, callee: Callee) -> None:
        self.fields = {"type": "custom_tool_call", **_call_fields(call_id, callee), "input": ""}

    def end(self, text: str) -> Events:
        self.fields["input"] = given = custom_input(text)
        yield "custom_tool_call_input.delta", {"delta": given}
        yield "custom_tool_call_input.done", {"input": given}


class ToolSearchCall(Item):
    id_prefix = "tsc"

    def __init__(self, call_id: str, callee: Callee) -> None:
        self.fields = {"type": "tool_search_call", "call_id": call_id, "execution": "client", "arguments": {}}

    def end(self, text: str) -> Events:
        self.fields["arguments"] = written_arguments(text)
        yield from ()


CALLS: dict[str, Callable[[str, Callee], Item]] = {
    "function": FunctionCall,
    "custom": CustomCall,
    TOOL_SEARCH: ToolSearchCall,
}
"""By the type of their tool."""


def _output_text(text: str, logprobs: JsonArray) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _call_fields(call_id: str, callee: Callee) -> Json:
    return {"call_id": call_id, "name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
