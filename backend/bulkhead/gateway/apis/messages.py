"""`/v1/messages` and its `/count_tokens`."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from bulkhead.fairness.tenant import user_name
from bulkhead.gateway.apis.anthropic_answers import MessageWriter
from bulkhead.gateway.apis.anthropic_requests import convert, only_warms_cache
from bulkhead.gateway.apis.context import Context, answer_events, count_prompt, flag
from bulkhead.gateway.apis.documents import read_documents
from bulkhead.gateway.apis.turns import SpanMapper, Turns
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.replies import event
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.dispatch import only
from bulkhead.gateway.routing.models import ChosenModel
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import as_int


async def create(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request, _user)
    model = context.language_model(request, fields)
    stream = flag(fields, "stream")
    await read_documents(context, request, model, fields, "messages")
    turns = Turns(takes_images=model.renderer.images is not None, counting=False)
    body, writer = await context.read(request, partial(_prepare, request, fields, model, turns))
    responses = await context.chat(request, model, body, fields, as_events=True)
    if stream:
        return _events(responses, writer, turns.span_mapper())
    return encoded(writer.whole(*answer_events(await only(responses), turns.span_mapper())))


async def count_tokens(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request, _user)
    model = context.language_model(request, fields)
    await read_documents(context, request, model, fields, "messages", counting=True)
    turns = Turns(takes_images=model.renderer.images is not None, counting=True)
    count = partial(count_prompt, request, model)
    prompt = await context.render_chat(request, model, lambda: convert(fields, turns).body, count)
    return encoded({"input_tokens": len(prompt.token_ids)})


def _prepare(request: HttpRequest, fields: Json, model: ChosenModel, turns: Turns) -> tuple[bytes, MessageWriter]:
    chat = convert(fields, turns)
    context_length = model.served.context_length or math.inf
    writer = MessageWriter(
        model.name,
        reports_cache=b'"cache_control"' in request.body,
        only_warms_cache=only_warms_cache(fields),
        hosted_tools=chat.hosted_tools,
        prompt_room=context_length - as_int(fields["max_tokens"], "max_tokens"),
    )
    return encoded(chat.body), writer


async def _events(
    responses: AsyncGenerator[OutputTensors, None], writer: MessageWriter, map_spans: SpanMapper
) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            events = writer.events(*answer_events(response, map_spans))
            yield b"".join(event(encoded(each), each["type"]) for each in events)


def _user(fields: Json) -> str:
    metadata = fields.get("metadata")
    return user_name(metadata.get("user_id") if isinstance(metadata, dict) else None)
