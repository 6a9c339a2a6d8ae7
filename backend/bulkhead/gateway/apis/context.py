"""What the routes share."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bulkhead.errors import RenderError, TemplateError
from bulkhead.gateway.http.endpoint import HttpRequest
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead.gateway.lanes import Lanes
from bulkhead.gateway.routing.dispatch import Dispatcher
from bulkhead.gateway.routing.router import Ids
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead_render import Renderer
from bulkhead_render.inputs import as_bool, as_object, as_text, shown


@dataclass(frozen=True)
class Context:
    names: Sequence[str]
    """What the model answers to, its main name first."""
    renderer: Renderer
    dispatcher: Dispatcher
    lanes: Lanes

    async def fields(self, request: HttpRequest) -> Json:
        return await self.lanes.read(request.body, lambda: as_object(request.body, "the body"))

    def model(self, fields: Mapping[str, Any]) -> str:
        """There is one model, so a request need not name it."""
        name = as_text(fields.get("model") or self.names[0], "model")
        if name not in self.names:
            served = ", ".join(map(repr, self.names))
            raise HttpError(404, "model_not_found", f"The model {shown(name)} does not exist; this server has {served}")
        return name

    async def chat(
        self, request: HttpRequest, body: bytes, own_template: bool, count_prompt: bool = False
    ) -> AsyncGenerator[OutputTensors, None]:
        """A worker's responses to an OpenAI chat body, which goes to it as it is."""
        if own_template and not self.renderer.options.trust_request_chat_template:  # whatever the workers trust
            raise TemplateError(
                "a request may bring its own chat_template only if the server runs with --trust-request-chat-template"
            )
        ids = None
        if self.dispatcher.has_choice:
            ids = await self.lanes.render(body, lambda: self._ids(body), own_template)
        inputs: dict[str, bytes | bool] = {"chat_request": body}
        outputs = ["chat_response"]
        if count_prompt:
            inputs["return_num_input_tokens"] = True
            outputs.append("num_input_tokens")
        return self.dispatcher.send(request, inputs, outputs, ids)

    def _ids(self, body: bytes) -> Ids | None:
        try:
            prompt = self.renderer.count(body)
        except RenderError:
            return None  # the worker has the last word, and its template may be another
        return Ids.of(prompt.token_ids, prompt.exact)


def flag(fields: Mapping[str, Any], name: str) -> bool:
    return as_bool(fields.get(name) or False, name)


def wants_usage(fields: Mapping[str, Any]) -> bool:
    return flag(as_object(fields.get("stream_options") or {}, "stream_options"), "include_usage")
