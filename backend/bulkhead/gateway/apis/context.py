"""What the routes share."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from bulkhead.errors import RenderError
from bulkhead.fairness.executor import LARGE_BYTES, Lane, RenderExecutors, lane_of
from bulkhead.fairness.tenant import openai_user
from bulkhead.gateway.apis.responses.store import ResponseStore
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.dispatch import Dispatcher
from bulkhead.gateway.routing.router import RoutedPrompt
from bulkhead.gateway.routing.tensors import InputTensors, OutputTensors
from bulkhead.protocol.answer import FORMAT_PARAMETER, AnswerEvent, Usage, read_events
from bulkhead.protocol.prompt import TokenPrompt, cache_scope, prefix_salt
from bulkhead_render import ChatRequest, Prompt, Renderer, parse_request
from bulkhead_render.inputs import as_bool, as_object, as_text, shown

T = TypeVar("T")


@dataclass(frozen=True)
class _Deferred:
    """A parsed request whose work belongs on other threads."""

    chat: ChatRequest
    lane: Lane


@dataclass(frozen=True)
class Context:
    names: Sequence[str]
    """What the model answers to, its main name first."""
    renderer: Renderer
    dispatcher: Dispatcher
    executors: RenderExecutors
    responses: ResponseStore

    async def fields(self, request: HttpRequest, user: Callable[[Json], str] = openai_user) -> Json:
        """The parsed body. From here on, the request's tenant has its user."""
        fields = await self.read(request, lambda: as_object(request.body, "the body"))
        request.tenant = request.tenant._replace(user=user(fields))
        request.charge(0)
        return fields

    async def read(self, request: HttpRequest, work: Callable[[], T]) -> T:
        """For work that is linear in the body, and for a small one quicker than the trip to a thread."""
        return await self.render(request, work) if request.size > LARGE_BYTES else work()

    async def render(self, request: HttpRequest, work: Callable[[], T], lane: Lane | None = None) -> T:
        return await asyncio.wrap_future(self.executors.submit(request.tenant, work, request.size, lane))

    async def render_chat(
        self, request: HttpRequest, body: Callable[[], Json | bytes], work: Callable[[ChatRequest], T]
    ) -> T:
        """`work` runs on the threads that suit the parsed request."""

        def parse_and_work() -> T | _Deferred:
            chat = parse_request(body())
            lane = lane_of(chat, self.renderer.images is not None)
            return _Deferred(chat, lane) if lane else work(chat)

        result = await self.render(request, parse_and_work)
        if isinstance(result, _Deferred):
            return await self.render(request, partial(work, result.chat), result.lane)
        return result

    def model(self, fields: Mapping[str, Any]) -> str:
        """There is one model, so a request need not name it."""
        name = as_text(fields.get("model") or self.names[0], "model")
        if name not in self.names:
            served = ", ".join(map(repr, self.names))
            raise HttpError(404, "model_not_found", f"The model {shown(name)} does not exist; this server has {served}")
        return name

    async def chat(
        self, request: HttpRequest, body: bytes, fields: Json, as_events: bool = False
    ) -> AsyncGenerator[OutputTensors, None]:
        """A worker's responses to an OpenAI chat body, which goes to it as it is."""
        if fields.get("chat_template"):
            self.renderer.options.check_request_template()  # whatever the workers trust
        prompt = None
        if self.dispatcher.has_choice:
            routed = partial(self._routed_prompt, request)
            with contextlib.suppress(RenderError):  # the worker has the last word, and its template may be another
                prompt = await self.render_chat(request, lambda: body, routed)
        inputs: InputTensors = {"chat_request": body, **({FORMAT_PARAMETER: "events"} if as_events else {})}
        return self.dispatcher.send(request, inputs, prompt, ["chat_response", "status"])

    def count(self, request: HttpRequest, chat: ChatRequest) -> Prompt:
        return self.renderer.count(chat, cache_scope(request.tenant, chat.body.get("cache_salt")))

    def _routed_prompt(self, request: HttpRequest, chat: ChatRequest) -> RoutedPrompt:
        """With the hashes that the worker will compute. It fetches an image's URL, so that is not done here as well."""
        fetches = lane_of(chat, self.renderer.images is not None) == "fetches"
        prompt = self.renderer.estimate(chat) if fetches else self.count(request, chat)
        salt, user = prefix_salt(request.tenant.key, chat.body.get("cache_salt")), request.tenant.user
        shared = self.renderer.shared_length(chat, prompt.token_ids) if user else 0
        return RoutedPrompt.of(TokenPrompt(prompt.token_ids, salt, prompt.images, user, shared), prompt.exact)


def answer_events(response: OutputTensors) -> tuple[list[AnswerEvent], Usage | None]:
    """Of a response to `Context.chat` with `as_events`."""
    return read_events(response.string("chat_response"))


def flag(fields: Mapping[str, Any], name: str) -> bool:
    return as_bool(fields.get(name) or False, name)


def wants_usage(fields: Mapping[str, Any]) -> bool:
    return flag(as_object(fields.get("stream_options") or {}, "stream_options"), "include_usage")
