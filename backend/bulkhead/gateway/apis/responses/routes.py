"""`/v1/responses`, its `/input_tokens`, and the stored responses."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from starlette.datastructures import QueryParams

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.context import Context, answer_events, count_prompt, flag
from bulkhead.gateway.apis.documents import read_documents
from bulkhead.gateway.apis.responses.answers import ResponseWriter
from bulkhead.gateway.apis.responses.requests import Converted, convert, referred_ids
from bulkhead.gateway.apis.responses.store import Stored
from bulkhead.gateway.apis.turns import SpanMapper, Turns
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.dispatch import only
from bulkhead.gateway.routing.models import ChosenModel
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead.protocol.json_text import encoded


async def create(context: Context, request: HttpRequest) -> Answer:
    fields = await _fields(context, request)
    stream = flag(fields, "stream")
    model = context.language_model(request, fields)
    await read_documents(context, request, model, fields, "input")
    prepare = partial(_prepare, context, request, fields, model)
    may_be_large = fields.get("previous_response_id") or not isinstance(fields.get("input"), str)
    body, writer, map_spans = await (context.render if may_be_large else context.read)(request, prepare)
    responses = await context.chat(request, model, body, fields, as_events=True)
    del fields, prepare  # or each open request would keep its parsed body
    if stream:
        request.error_events = writer.fail
        return _events(responses, writer, map_spans)
    writer.add(*answer_events(await only(responses), map_spans))
    return writer.response


async def count_tokens(context: Context, request: HttpRequest) -> Answer:
    fields = await _fields(context, request)
    model = context.language_model(request, fields)
    await read_documents(context, request, model, fields, "input", counting=True)
    prompt = await context.render_chat(
        request,
        model,
        lambda: _convert(context, request, fields, model, counting=True).body,
        partial(count_prompt, request, model),
    )
    return encoded({"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)})


async def retrieve(context: Context, request: HttpRequest) -> Answer:
    if flag(QueryParams(request.query), "stream"):
        raise RequestError("stream is not supported for a stored response; retrieve it whole")
    return context.responses.get(request.tenant.key, request.path_parameters["id"]).response


async def delete(context: Context, request: HttpRequest) -> Answer:
    context.responses.delete(request.tenant.key, response_id := request.path_parameters["id"])
    return encoded({"id": response_id, "object": "response.deleted", "deleted": True})


async def _fields(context: Context, request: HttpRequest) -> Json:
    """From here on, the request counts as large as what it recalls from the store."""
    fields = await context.fields(request)
    item_ids = await context.read(request, partial(referred_ids, fields))
    request.charge(context.responses.recalled_bytes(request.tenant.key, fields.get("previous_response_id"), item_ids))
    return fields


def _convert(context: Context, request: HttpRequest, fields: Json, model: ChosenModel, counting: bool) -> Converted:
    turns = Turns(takes_images=model.renderer.images is not None, counting=counting)
    return convert(fields, turns, context.responses, request.tenant.key)


def _prepare(
    context: Context, request: HttpRequest, fields: Json, model: ChosenModel
) -> tuple[bytes, ResponseWriter, SpanMapper]:
    chat = _convert(context, request, fields, model, counting=False)
    stores, previous_id, key = (
        chat.settings["store"],
        chat.settings["previous_response_id"],
        request.tenant.key,
    )
    items = encoded(chat.items) if stores else b""
    so_far = context.responses.extent(key, previous_id).with_turn(items)

    def keep(response_id: str, output: bytes, response: bytes) -> bool:
        stored = Stored(previous_id, items, output, response, so_far.with_turn(output))
        return context.responses.put(key, response_id, stored, request.tenant.user)

    writer = ResponseWriter(model.name, chat.settings, chat.callees, keep if stores else None)
    return encoded(chat.body), writer, chat.map_spans


async def _events(
    responses: AsyncGenerator[OutputTensors, None], writer: ResponseWriter, map_spans: SpanMapper
) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            yield writer.add(*answer_events(response, map_spans))
