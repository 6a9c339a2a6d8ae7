"""`/v1/messages` and its `/count_tokens`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from bulkhead.errors import StoppedError
from bulkhead.fairness.tenant import user_name
from bulkhead.gateway.apis.anthropic_answers import MessageWriter
from bulkhead.gateway.apis.anthropic_requests import chat_body
from bulkhead.gateway.apis.context import Context, flag
from bulkhead.gateway.http.endpoint import Answer, HttpRequest, event
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.routing.dispatch import only
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead.protocol.answer import AnswerEvent, Usage, read_events
from bulkhead.protocol.json_text import encoded


async def create(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request, _user)
    writer = MessageWriter(context.model(fields), reports_cache=b'"cache_control"' in request.body)
    stream = flag(fields, "stream")
    body = await context.read(request, lambda: encoded(chat_body(fields, context.renderer.images is not None)))
    responses = await context.chat(request, body, fields, as_events=True)
    if stream:
        return _events(responses, writer)
    return encoded(writer.whole(*_read(await only(responses))))


async def count_tokens(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request, _user)
    context.model(fields)
    body = partial(chat_body, fields, context.renderer.images is not None, counting=True)
    prompt = await context.render_chat(request, body, context.renderer.count)
    return encoded({"input_tokens": len(prompt.token_ids)})


async def _events(responses: AsyncGenerator[OutputTensors, None], writer: MessageWriter) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            yield b"".join(event(encoded(each), each["type"]) for each in writer.events(*_read(response)))


def _read(response: OutputTensors) -> tuple[list[AnswerEvent], Usage | None]:
    try:
        return read_events(response.string("chat_response"))
    except KeyError:
        raise StoppedError("the worker runs an older release than the gateway; upgrade the workers first") from None


def _user(fields: Json) -> str:
    metadata = fields.get("metadata")
    return user_name(metadata.get("user_id") if isinstance(metadata, dict) else None)
