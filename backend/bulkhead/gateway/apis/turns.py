"""Chat messages under construction, for the APIs that give a turn as a list of blocks or items."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from bulkhead.errors import RequestError
from bulkhead.gateway.http.failures import Json
from bulkhead.protocol.answer import AnswerEvent, Finished
from bulkhead.protocol.spans import Span
from bulkhead_render.inputs import shown
from bulkhead_render.request.guide_fields import GUIDE_FIELDS

CHAT_EXTRAS = (
    *("top_k", "seed", "min_p", "min_tokens", "ignore_eos", "logit_bias", "bad_words", "stop_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *GUIDE_FIELDS,
    *("chat_template", "chat_template_kwargs", "priority", "cache_salt", "thinking_token_budget"),
)
"""Fields of a chat body that these APIs lack, but take as they are."""

SpanMapper = Callable[[list[AnswerEvent]], list[AnswerEvent]]
"""Makes the spans among these events count in the client's messages, and not in the chat's."""


class _Text(NamedTuple):
    """A text part, and where it lies among the texts of the client's own message."""

    origin: int | None
    offset: int
    length: int


class Turns:
    def __init__(self, takes_images: bool, counting: bool) -> None:
        """When `counting`, other media is left for the renderer to skip."""
        self._takes_images = takes_images
        self.counting = counting
        self._messages: list[Json] = []
        self.origin: int | None = None
        """The index of the client's message or item that is being read. None for what is in neither."""
        self._texts: list[list[_Text]] = []
        """Of each finished message."""

    def text(self, text: str) -> Json:
        return {"type": "text", "text": text, "origin": self.origin}

    def begin(self, role: str) -> Json:
        extras: Json = {"tool_calls": [], "reasoning": []} if role == "assistant" else {}
        self._messages.append({"role": role, "content": [], **extras})
        return self._messages[-1]

    def current(self, role: str) -> Json:
        """The last message if it has this role, or else a new one."""
        return self._messages[-1] if self._messages and self._messages[-1]["role"] == role else self.begin(role)

    def reason(self, text: str) -> None:
        self.current("assistant")["reasoning"].append(text)

    def call(self, call_id: Any, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        self.current("assistant")["tool_calls"].append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: Any, parts: list[Json]) -> None:
        self.begin("tool").update(tool_call_id=call_id, content=parts)

    def note(self, text: str) -> None:
        """Text that is neither the user's nor the model's. It goes in a user's turn, where it cannot forge markup."""
        part = {"type": "text", "text": text}
        if self._messages and self._messages[-1].get("tool_calls"):  # their results must follow them
            self._messages.insert(-1, {"role": "user", "content": [part]})
        else:
            self.current("user")["content"].append(part)

    def media(self, part: Json, path: str, noun: str, is_image: bool) -> Json:
        """What the model cannot take is refused here, where the path is still the client's own."""
        if is_image and self._takes_images:
            return part | {"position": path}
        if not self.counting:
            takes = "text and images" if self._takes_images else "text"
            raise RequestError(f"{path} is a {noun} of type {shown(part['type'])}; this model takes only {takes}")
        return {"type": "media"}

    def finish(self) -> list[Json]:
        offsets: Counter[int | None] = Counter()
        for message in self._messages:
            self._texts.append([])
            for part in (part for part in message["content"] if part["type"] == "text"):
                origin, length = part.pop("origin", None), len(part["text"])
                self._texts[-1].append(_Text(origin, offsets[origin], length))
                offsets[origin] += length + 1
            if [part["type"] for part in message["content"]] == ["text"]:
                message["content"] = message["content"][0]["text"]
            if "reasoning" in message:
                message["reasoning"] = "".join(message["reasoning"])
        return self._messages

    def keep_only(self, indices: Sequence[int]) -> list[Json]:
        """After `finish`."""
        self._messages = [self._messages[index] for index in indices]
        self._texts = [self._texts[index] for index in indices]
        return self._messages

    def span_mapper(self) -> SpanMapper:
        """After `finish`. It does not keep the messages."""
        return partial(_with_clients_spans, self._texts)


def _with_clients_spans(texts: list[list[_Text]], events: list[AnswerEvent]) -> list[AnswerEvent]:
    if not events or not isinstance(last := events[-1], Finished) or not last.spans:
        return events
    spans = {pointer: span and _clients_span(texts[span["message"]], span) for pointer, span in last.spans.items()}
    return [*events[:-1], replace(last, spans=spans)]


def _clients_span(texts: list[_Text], span: Span) -> Span:
    start = span["start"]
    for text in texts:
        if start <= text.length:
            start += text.offset
            return span | {"message": text.origin, "start": start, "end": start + len(span["text"])}
        start -= text.length + 1
    return span
