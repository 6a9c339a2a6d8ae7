"""`/v1/responses`, its `/input_tokens`, and the stored responses."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from starlette.datastructures import QueryParams

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.context import Context, answer_events, count_prompt, flag
from bulkhead.gateway.apis.documents import read_documents
from bulkhead.gateway.apis.responses.answers import ResponseWriter
from bulkhead.gateway.apis.responses.requests import Converted, convert, referred_ids
from bulkhead.gateway.apis.responses.storage import Stored, StoredTurn
from bulkhead.gateway.apis.responses.store import Recalled
from bulkhead.gateway.apis.turns import SpanMapper, Turns
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.dispatch import only
from bulkhead.gateway.routing.models import ChosenModel
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import as_text


class _Answering(NamedTuple):
    """What a request keeps while its answer is generated."""

    writer: ResponseWriter
    map_spans: SpanMapper
    keep: Callable[[], Awaitable[bool]]
    """Stores the finished response if the request asks for that, and says whether it is stored."""


async def create(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    stream = flag(fields, "stream")
    model = context.language_model(request, fields)
    recalled = await _recall(context, request, fields)
    await read_documents(context, request, model, fields, "input")
    prepare = partial(_prepare, context, request, fields, model, recalled)
    may_be_large = recalled.turns or not isinstance(fields.get("input"), str)
    body, answering = await (context.render if may_be_large else context.read)(request, prepare)
    if answering.writer.stores:
        await context.responses.check(request.tenant.key)
    responses = await context.chat(request, model, body, fields, as_events=True)
    del fields, prepare, recalled  # or each open request would keep its parsed body
    writer = answering.writer
    if stream:
        request.error_events = writer.fail
        return _events(responses, answering)
    writer.add(*answer_events(await only(responses), answering.map_spans))
    writer.end(await answering.keep())
    return writer.response


async def count_tokens(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    model = context.language_model(request, fields)
    recalled = await _recall(context, request, fields)
    await read_documents(context, request, model, fields, "input", counting=True)
    prompt = await context.render_chat(
        request,
        model,
        lambda: _convert(fields, model, recalled, counting=True).body,
        partial(count_prompt, request, model),
    )
    return encoded({"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)})


async def retrieve(context: Context, request: HttpRequest) -> Answer:
    if flag(QueryParams(request.query), "stream"):
        raise RequestError("stream is not supported for a stored response; retrieve it whole")
    return await context.responses.response(request.tenant.key, request.path_parameters["id"], request.charge)


async def delete(context: Context, request: HttpRequest) -> Answer:
    await context.responses.delete(request.tenant.key, response_id := request.path_parameters["id"])
    return encoded({"id": response_id, "object": "response.deleted", "deleted": True})


async def _recall(context: Context, request: HttpRequest, fields: Json) -> Recalled:
    """From here on, the request counts as large as what it recalls from the store."""
    previous_id = as_text(fields.get("previous_response_id") or "", "previous_response_id")
    item_ids = await context.read(request, partial(referred_ids, fields))
    return await context.responses.recall(request.tenant.key, previous_id, item_ids, request.charge)


def _convert(fields: Json, model: ChosenModel, recalled: Recalled, counting: bool) -> Converted:
    return convert(fields, Turns(takes_images=model.renderer.images is not None, counting=counting), recalled)


def _prepare(
    context: Context, request: HttpRequest, fields: Json, model: ChosenModel, recalled: Recalled
) -> tuple[bytes, _Answering]:
    chat = _convert(fields, model, recalled, counting=False)
    writer = ResponseWriter(model.name, chat.settings, chat.callees)
    previous_id = chat.settings["previous_response_id"]
    items = encoded(chat.items) if writer.stores else b""
    so_far = recalled.extent.with_turn(items)

    async def keep() -> bool:
        if not writer.stores:
            return False
        turn = StoredTurn(writer.id, previous_id, items, encoded(writer.output))
        stored = Stored(turn, writer.response, so_far.with_turn(turn.output))
        return await context.responses.put(request.tenant.key, request.tenant.user, stored)

    return encoded(chat.body), _Answering(writer, chat.map_spans, keep)


async def _events(responses: AsyncGenerator[OutputTensors, None], answering: _Answering) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            yield answering.writer.add(*answer_events(response, answering.map_spans))
    yield answering.writer.end(await answering.keep())
