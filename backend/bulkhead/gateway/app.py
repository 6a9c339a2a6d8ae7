"""The routes."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from bulkhead.documents.helper import DocumentReader
from bulkhead.fairness.executor import RenderExecutors
from bulkhead.gateway.apis import chat, classify, completions, embeddings, messages, tokenize
from bulkhead.gateway.apis.context import Context
from bulkhead.gateway.apis.responses import routes as responses
from bulkhead.gateway.apis.responses.store import ResponseStore
from bulkhead.gateway.http.endpoint import Answer, Endpoint, Front, Handler
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead.gateway.http.metrics import GatewayMetrics
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.labels.cache import ClassifierCache
from bulkhead.gateway.routing.collector import collectors
from bulkhead.gateway.routing.dispatch import Dispatcher
from bulkhead.gateway.routing.models import Catalogue, ServedModel
from bulkhead.gateway.routing.router import Router
from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import shown

_ROUTES = (
    ("POST", "/v1/chat/completions", chat.complete),
    ("POST", "/v1/chat/completions/render", chat.render),
    ("POST", "/v1/completions", completions.complete),
    ("POST", "/v1/embeddings", embeddings.create),
    ("POST", "/v1/classify", classify.create),
    ("POST", "/v1/messages", messages.create),
    ("POST", "/v1/messages/count_tokens", messages.count_tokens),
    ("POST", "/v1/responses", responses.create),
    ("POST", "/v1/responses/input_tokens", responses.count_tokens),
    ("GET", "/v1/responses/{id}", responses.retrieve),
    ("DELETE", "/v1/responses/{id}", responses.delete),
    ("GET", "/v1/responses/{id}/input_items", responses.list_input_items),
    ("POST", "/tokenize", tokenize.tokenize),
    ("POST", "/detokenize", tokenize.detokenize),
)


def create_app(
    models: Sequence[ServedModel], front: Front, store: ResponseStore, has_own_worker: bool = False
) -> Starlette:
    metrics = GatewayMetrics(collectors({model.names[0]: model.pool for model in models}, has_own_worker))
    catalogue = Catalogue({model: Dispatcher(model.pool, Router(model.fingerprint), metrics) for model in models})
    context = Context(catalogue, RenderExecutors(), store, ClassifierCache(), DocumentReader())
    started = int(time.time())

    def card(name: str, model: ServedModel) -> Json:
        """With the fields of both APIs, which share this path."""
        context_length = min((worker.status["max_model_len"] for worker in model.pool.healthy), default=None)
        openai: Json = {"object": "model", "created": started, "owned_by": "bulkhead", "max_model_len": context_length}
        openai["system_fingerprints"] = model.system_fingerprints(name)
        openai["task"] = "generate" if model.renderer else "embed"
        openai["input_modalities"] = ["text", "image"] if model.renderer and model.renderer.images else ["text"]
        openai["parent"] = None if name in model.names else model.names[0]
        since = datetime.fromtimestamp(started, UTC).isoformat()
        return {"id": name, **openai, "type": "model", "display_name": name, "created_at": since}

    async def list_models(request: HttpRequest) -> Answer:
        cards = [card(name, model) for name, model in catalogue.names().items()]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return encoded({"object": "list", "data": cards, **page})

    async def show_model(request: HttpRequest) -> Answer:
        chosen = catalogue.choose(request, request.path_parameters, embeds=None)
        return encoded(card(chosen.name, chosen.served))

    def refusal(request: Request) -> Response | None:
        try:
            if has_own_worker:
                front.keys.name(dict(request.scope["headers"]))
        except HttpError as error:
            return error.response(request.scope["path"], {"WWW-Authenticate": "Bearer"})
        return None

    async def health(request: Request) -> Response:
        """A probe needs no key, and then learns only the status."""
        workers = [
            {
                "address": worker.address,
                "model": model.names[0],
                "healthy": not worker.trouble,
                "reason": worker.trouble,
                "same_fingerprint": worker.status.get("fingerprint", "") == model.fingerprint,
                "open_requests": worker.open_requests,
            }
            for model in models
            for worker in model.pool.workers
        ]
        details = {} if refusal(request) else {"workers": workers}
        if any(are_up := [model.pool.healthy for model in models]):
            return JSONResponse({"status": "ok" if all(are_up) else "degraded", **details})
        return JSONResponse({"status": "unavailable", **details}, 503, {"Retry-After": "1"})

    async def scrape(request: Request) -> Response:
        return refusal(request) or Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def api(method: str, path: str, handler: Handler) -> Route:
        return Route(path, Endpoint(path, handler, front, metrics), methods=[method])

    routes = [api(method, path, partial(handler, context)) for method, path, handler in _ROUTES]
    routes += [api("GET", "/v1/models", list_models), api("GET", "/v1/models/{model:path}", show_model)]
    return Starlette(
        routes=[*routes, Route("/health", health), Route("/metrics", scrape)],
        exception_handlers={HTTPException: _no_route},
    )


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"{error.detail}: {request.method} {shown(path)}; {_advice(path, error)}"
    return HttpError(error.status_code, "no_such_route", message).response(path, error.headers)


def _advice(path: str, error: HTTPException) -> str:
    if allowed := (error.headers or {}).get("Allow"):
        return f"use {allowed}"
    if path.startswith("/v1/v1/"):
        return "leave /v1 out of this client's base URL"
    if path in ("/v1/tokenize", "/v1/detokenize"):
        return "that route is not under /v1"
    if path.startswith("/v2"):
        return "this is the gateway, so send that to Triton's own HTTP port"
    if not path.startswith("/v1/"):
        return "the API is under /v1, so end an OpenAI client's base URL with /v1"
    return "under /v1 are /chat/completions, /completions, /responses, /messages, /embeddings and /classify"
