"""Chat messages under construction, for the APIs that give a turn as a list of blocks or items."""

from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.http.failures import Json
from bulkhead_render.inputs import shown
from bulkhead_render.request.guide_fields import GUIDE_FIELDS

CHAT_EXTRAS = (
    *("top_k", "seed", "min_p", "min_tokens", "ignore_eos", "logit_bias", "bad_words", "stop_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *GUIDE_FIELDS,
    *("chat_template", "chat_template_kwargs", "priority", "cache_salt", "thinking_token_budget"),
)
"""Fields of a chat body that these APIs lack, but take as they are."""


class Turns:
    def __init__(self, takes_images: bool, counting: bool) -> None:
        """When `counting`, other media is left for the renderer to skip."""
        self._takes_images = takes_images
        self._counting = counting
        self._messages: list[Json] = []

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

    def media(self, part: Json, path: str, noun: str, is_image: bool) -> Json:
        """What the model cannot take is refused here, where the path is still the client's own."""
        if is_image and self._takes_images:
            return part | {"position": path}
        if not self._counting:
            takes = "text and images" if self._takes_images else "text"
            raise RequestError(f"{path} is a {noun} of type {shown(part['type'])}; this model takes only {takes}")
        return {"type": "media"}

    def finish(self) -> list[Json]:
        for message in self._messages:
            if [part["type"] for part in message["content"]] == ["text"]:
                message["content"] = message["content"][0]["text"]
            if "reasoning" in message:
                message["reasoning"] = "".join(message["reasoning"])
        return self._messages
