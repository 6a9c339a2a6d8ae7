"""An answer's events as a response, and as the typed events of its stream."""

import time
import uuid
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from bulkhead.gateway.apis.responses.logprobs import LogprobsWriter, with_logprobs
from bulkhead.gateway.apis.responses.output import CALLS, Events, Item, Message, Reasoning
from bulkhead.gateway.apis.responses.store import item_id
from bulkhead.gateway.apis.responses.tools import Callee
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead.gateway.http.replies import event
from bulkhead.protocol.answer import AnswerEvent, Finished, TokenLogprobs, Usage
from bulkhead.protocol.json_text import encoded, with_field
from bulkhead_render import CallArguments, CallStart, Content, Thought


class ResponseWriter:
    def __init__(self, model: str, settings: Json, callees: Mapping[str, Callee], pieces: Sequence[bytes] = ()) -> None:
        """`pieces` are the bytes of each token id, if logprobs are wanted."""
        self._logprobs = LogprobsWriter(pieces)
        self.response = b""
        """Once the answer has finished."""
        self.stores: bool = settings["store"]
        self.id = f"resp_{uuid.uuid4().hex}"
        head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}
        # Written once, since the tools may be large and a stream repeats them three times.
        self._head = encoded(head | {name: value for name, value in settings.items() if name != "store"})[:-1]
        self._as_summary = settings["reasoning"]["summary"] is not None
        self._callees = callees
        self._ending: tuple[str, Json] = ("", {})
        self.output: list[Json] = []
        self._item: Item | None = None
        self._texts: list[str] = []
        self._sequence_number = 0
        self._events: list[bytes] = []

    def add(self, events: Sequence[AnswerEvent], usage: Usage | None) -> bytes:
        """Returns the stream's events for them, all but the last one, which `end` gives."""
        self._start()
        for each, following in zip_longest(events, events[1:]):
            match each:
                case Thought(text) if text:
                    self._write(text, None if isinstance(self._item, Reasoning) else Reasoning(self._as_summary))
                case Content(text) if text:
                    self._say(text, self._logprobs.entries(following) if isinstance(following, TokenLogprobs) else ())
                case CallStart(_, call_id, name):
                    callee = self._callees.get(name, Callee(name))
                    self._begin(CALLS[callee.type](call_id, callee))
                case CallArguments(_, text):
                    self._write(text, None)
                case Finished() if usage:
                    self._finish(each, usage)
        return self._take()

    def end(self, is_stored: bool) -> bytes:
        """The last event. It waits for the store, since the client may continue at once on another gateway."""
        status, state = self._ending
        if self.stores and not is_stored:
            self.response = self._response(status, state | {"store": False})
        self._emit_response(status, self.response)
        return self._take()

    def fail(self, error: HttpError) -> bytes:
        """OpenAI's SDK raises for the nested `error`; its types, and other clients, have the flat fields."""
        self._start()
        nested = error.for_openai()
        self._emit("error", {"code": error.code, "message": str(error), "param": None, **nested})
        details = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": str(error)}
        self._emit_response("failed", self._response("failed", {"error": details, "store": False}))
        return self._take()

    def _start(self) -> None:
        if not self._sequence_number:
            for kind in ("created", "in_progress"):
                self._emit_response(kind, self._response("in_progress", {}))

    def _say(self, text: str, logprobs: Sequence[bytes]) -> None:
        if not isinstance(message := self._item, Message):
            self._begin(message := Message())
        self._texts.append(text)
        self._emit_for_item(message.add(text, logprobs))

    def _write(self, text: str, new_item: Item | None) -> None:
        if new_item:
            self._begin(new_item)
        assert self._item
        self._texts.append(text)
        self._emit_for_item(self._item.add(text))

    def _begin(self, item: Item) -> None:
        self._end("completed")
        self._item, self._texts = item, []
        item.fields |= {"id": item_id(item.id_prefix, self.id, len(self.output)), "status": "in_progress"}
        self._emit("response.output_item.added", {"output_index": len(self.output), "item": item.fields})
        self._emit_for_item(item.begin())

    def _end(self, status: str) -> None:
        if item := self._item:
            self._emit_for_item(item.end("".join(self._texts)))
            item.fields["status"] = status
            self._emit("response.output_item.done", {"output_index": len(self.output), "item": item.fields})
            self.output.append(item.fields)
            self._item = None

    def _finish(self, end: Finished, usage: Usage) -> None:
        status = "completed" if end.reason == "stop" else "incomplete"
        if not self._item:
            self._begin(Message())
        self._end(status)
        state: Json = {"usage": _usage(usage)} | end.reports
        if status == "completed":
            state["completed_at"] = int(time.time())
        else:
            state["incomplete_details"] = {"reason": "max_output_tokens"}
        self.response = self._response(status, state)
        self._ending = status, state

    def _response(self, status: str, state: Json) -> bytes:
        nothing = {"error": None, "incomplete_details": None, "usage": None, "store": self.stores}
        rest = with_logprobs({"status": status, "output": self.output, **nothing, **state})
        return b"%b,%b" % (self._head, rest[1:])

    def _emit_for_item(self, events: Events) -> None:
        assert self._item
        place = {"item_id": self._item.fields["id"], "output_index": len(self.output)}
        for kind, fields in events:
            self._emit(f"response.{kind}", place | fields)

    def _emit_response(self, kind: str, response: bytes) -> None:
        head = self._numbered(f"response.{kind}")
        self._events.append(event(b"".join(with_field(head, "response", [response])), head["type"]))

    def _emit(self, kind: str, fields: Json) -> None:
        self._events.append(event(with_logprobs(self._numbered(kind) | fields), kind))

    def _numbered(self, kind: str) -> Json:
        self._sequence_number += 1
        return {"type": kind, "sequence_number": self._sequence_number - 1}

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
