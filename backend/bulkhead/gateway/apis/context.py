"""What the routes share."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from bulkhead.documents.helper import DocumentReader
from bulkhead.errors import RenderError
from bulkhead.fairness.executor import LARGE_BYTES, Lane, RenderExecutors, lane_of
from bulkhead.fairness.tenant import openai_user
from bulkhead.gateway.apis.responses.store import ResponseStore
from bulkhead.gateway.apis.turns import SpanMapper
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.labels.cache import ClassifierCache
from bulkhead.gateway.routing.models import Catalogue, ChosenModel
from bulkhead.gateway.routing.router import RoutedPrompt
from bulkhead.gateway.routing.tensors import InputTensors, OutputTensors
from bulkhead.protocol.answer import FORMAT_PARAMETER, AnswerEvent, Usage, read_events
from bulkhead.protocol.prompt import TokenPrompt, cache_scope
from bulkhead_render import ChatRequest, Prompt, parse_request
from bulkhead_render.inputs import as_bool, as_object

T = TypeVar("T")


@dataclass(frozen=True)
class _Deferred:
    """A parsed request whose work belongs on other threads."""

    chat: ChatRequest
    lane: Lane


@dataclass(frozen=True)
class Context:
    catalogue: Catalogue
    executors: RenderExecutors
    responses: ResponseStore
    classifiers: ClassifierCache
    documents: DocumentReader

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
        self,
        request: HttpRequest,
        model: ChosenModel,
        body: Callable[[], Json | bytes],
        work: Callable[[ChatRequest], T],
    ) -> T:
        """`work` runs on the threads that suit the parsed request."""

        def parse_and_work() -> T | _Deferred:
            chat = parse_request(body())
            lane = lane_of(chat, model.renderer.images is not None)
            return _Deferred(chat, lane) if lane else work(chat)

        result = await self.render(request, parse_and_work)
        if isinstance(result, _Deferred):
            return await self.render(request, partial(work, result.chat), result.lane)
        return result

    def language_model(self, request: HttpRequest, fields: Mapping[str, Any]) -> ChosenModel:
        return self.catalogue.choose(request, fields, embeds=False)

    async def chat(
        self, request: HttpRequest, model: ChosenModel, body: bytes, fields: Json, as_events: bool = False
    ) -> AsyncGenerator[OutputTensors, None]:
        """A worker's responses to an OpenAI chat body, which goes to it as it is."""
        if fields.get("chat_template"):
            model.renderer.options.check_request_template()  # whatever the workers trust
        prompt = None
        if model.dispatcher.has_choice:
            routed = partial(_routed_prompt, request, model)
            with contextlib.suppress(RenderError):  # the worker has the last word, and its template may be another
                prompt = await self.render_chat(request, model, lambda: body, routed)
        inputs: InputTensors = {"chat_request": body, **({FORMAT_PARAMETER: "events"} if as_events else {})}
        return model.send(request, inputs, prompt, ["chat_response", "status"])


def count_prompt(request: HttpRequest, model: ChosenModel, chat: ChatRequest) -> Prompt:
    return model.renderer.count(chat, cache_scope(request.tenant, chat.body.get("cache_salt")))


def _routed_prompt(request: HttpRequest, model: ChosenModel, chat: ChatRequest) -> RoutedPrompt:
    """It is hashed as the worker will hash it. That fetches an image's URL, so it is not done here as well."""
    renderer, user = model.renderer, request.tenant.user
    fetches = lane_of(chat, renderer.images is not None) == "fetches"
    prompt = renderer.estimate(chat) if fetches else count_prompt(request, model, chat)
    salt = model.salt(request, chat.body.get("cache_salt"))
    shared = renderer.shared_length(chat, prompt.token_ids) if user else 0
    return RoutedPrompt.of(TokenPrompt(prompt.token_ids, salt, prompt.images, user, shared), prompt.exact)


def answer_events(response: OutputTensors, map_spans: SpanMapper) -> tuple[list[AnswerEvent], Usage | None]:
    """Of a response to `Context.chat` with `as_events`."""
    events, usage = read_events(response.string("chat_response"))
    return map_spans(events), usage


def flag(fields: Mapping[str, Any], name: str) -> bool:
    return as_bool(fields.get(name) or False, name)


def wants_usage(fields: Mapping[str, Any]) -> bool:
    return flag(as_object(fields.get("stream_options") or {}, "stream_options"), "include_usage")
