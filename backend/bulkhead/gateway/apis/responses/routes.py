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
from bulkhead.gateway.apis.responses.input_items import Page
from bulkhead.gateway.apis.responses.logprobs import without_logprobs
from bulkhead.gateway.apis.responses.requests import Converted, convert, referred_ids
from bulkhead.gateway.apis.responses.storage import Extent, Stored, StoredTurn
from bulkhead.gateway.apis.responses.truncation import Cuts, prompt_room
from bulkhead.gateway.apis.turns import SpanMapper, Turns
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.models import ChosenModel
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import as_text


class _Conversation(NamedTuple):
    chat: Converted
    map_spans: SpanMapper
    earlier: Extent
    """Of the stored turns that it continues."""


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
    conversation = await _read(context, request, fields, model, counting=False)
    prepare = partial(_prepare, context, request, model, conversation)
    # The first request for logprobs builds the table of the tokens' bytes.
    body, answering = await (context.render if conversation.chat.body.get("logprobs") else context.read)(
        request, prepare
    )
    writer = answering.writer
    if writer.stores:
        await context.responses.check(request.tenant.key)
    responses = await context.chat(request, model, body, fields, as_events=True)
    del fields, conversation, prepare  # or each open request would keep its parsed body
    if stream:
        request.error_events = writer.fail
        return _events(responses, answering)
    async for _ in _events(responses, answering):
        pass
    return writer.response


async def count_tokens(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    model = context.language_model(request, fields)
    conversation = await _read(context, request, fields, model, counting=True)
    tokens = await _count(context, request, model, conversation.chat.body)
    return encoded({"object": "response.input_tokens", "input_tokens": tokens})


async def retrieve(context: Context, request: HttpRequest) -> Answer:
    if flag(QueryParams(request.query), "stream"):
        raise RequestError("stream is not supported for a stored response; retrieve it whole")
    return await context.responses.response(request.tenant.key, request.path_parameters["id"], request.charge)


async def delete(context: Context, request: HttpRequest) -> Answer:
    await context.responses.delete(request.tenant.key, response_id := request.path_parameters["id"])
    return encoded({"id": response_id, "object": "response.deleted", "deleted": True})


async def list_input_items(context: Context, request: HttpRequest) -> Answer:
    page = Page.of(QueryParams(request.query))
    turns = await context.responses.conversation(request.tenant.key, request.path_parameters["id"], request.charge)
    return await context.render(request, lambda: encoded(page.listing(turns)))


async def _read(
    context: Context, request: HttpRequest, fields: Json, model: ChosenModel, counting: bool
) -> _Conversation:
    """From here on, the request counts as large as what it recalls from the store."""
    previous_id = as_text(fields.get("previous_response_id") or "", "previous_response_id")
    item_ids = await context.read(request, partial(referred_ids, fields))
    recalled = await context.responses.recall(request.tenant.key, previous_id, item_ids, request.charge)
    await read_documents(context, request, model, fields, "input", counting)
    turns = Turns(takes_images=model.renderer.images is not None, counting=counting)
    may_be_large = previous_id or not isinstance(fields.get("input"), str)
    chat = await (context.render if may_be_large else context.read)(request, partial(convert, fields, turns, recalled))
    if chat.settings["truncation"] == "auto" and (context_length := model.served.context_length):
        await _truncate(context, request, model, chat, turns, context_length)
    return _Conversation(chat, turns.span_mapper(), recalled.extent)


async def _truncate(
    context: Context, request: HttpRequest, model: ChosenModel, chat: Converted, turns: Turns, context_length: int
) -> None:
    messages = chat.body["messages"]

    async def count(indices: list[int]) -> int:
        return await _count(context, request, model, chat.body | {"messages": [messages[each] for each in indices]})

    cuts = await context.read(request, partial(Cuts, messages))
    kept = await cuts.least(count, prompt_room(context_length, chat.settings["max_output_tokens"]))
    chat.body["messages"] = turns.keep_only(kept)
    chat.settings["truncated_messages"] = len(messages) - len(kept)


async def _count(context: Context, request: HttpRequest, model: ChosenModel, body: Json) -> int:
    prompt = await context.render_chat(request, model, lambda: body, partial(count_prompt, request, model))
    return len(prompt.token_ids)


def _prepare(
    context: Context, request: HttpRequest, model: ChosenModel, conversation: _Conversation
) -> tuple[bytes, _Answering]:
    chat = conversation.chat
    pieces = model.served.token_bytes if chat.body.get("logprobs") else ()
    writer = ResponseWriter(model.name, chat.settings, chat.callees, pieces)
    previous_id = chat.settings["previous_response_id"]
    items = encoded(chat.items) if writer.stores else b""
    so_far = conversation.earlier.with_turn(items)

    async def keep() -> bool:
        if not writer.stores:
            return False
        turn = StoredTurn(writer.id, previous_id, items, without_logprobs(writer.output))
        stored = Stored(turn, writer.response, so_far.with_turn(turn.output))
        return await context.responses.put(request.tenant.key, request.tenant.user, stored)

    return encoded(chat.body), _Answering(writer, conversation.map_spans, keep)


async def _events(responses: AsyncGenerator[OutputTensors, None], answering: _Answering) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            yield answering.writer.add(*answer_events(response, answering.map_spans))
    yield answering.writer.end(await answering.keep())
