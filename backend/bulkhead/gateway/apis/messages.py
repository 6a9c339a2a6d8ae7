"""`/v1/messages` and its `/count_tokens`."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from bulkhead.gateway.apis.anthropic_answers import MessageWriter
from bulkhead.gateway.apis.anthropic_requests import chat_body
from bulkhead.gateway.apis.context import Context, flag
from bulkhead.gateway.http.endpoint import Answer, HttpRequest, encoded, event
from bulkhead.gateway.routing.dispatch import only
from bulkhead.gateway.routing.tensors import OutputTensors


async def create(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    writer = MessageWriter(context.model(fields), reports_cache=b'"cache_control"' in request.body)
    stream = flag(fields, "stream")
    body = await context.lanes.read(request.body, lambda: encoded(chat_body(fields)))
    responses = await context.chat(request, body, bool(fields.get("chat_template")), count_prompt=stream)
    if stream:
        return _events(responses, writer)
    return encoded(writer.whole(json.loads((await only(responses)).string("chat_response"))))


async def count_tokens(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    context.model(fields)
    prompt = await context.lanes.render(
        request.body,
        lambda: context.renderer.count(chat_body(fields, counting=True)),
        bool(fields.get("chat_template")),
    )
    return encoded({"input_tokens": len(prompt.token_ids)})


async def _events(responses: AsyncGenerator[OutputTensors, None], writer: MessageWriter) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            events = writer.events(json.loads(response.string("chat_response")), response.count("num_input_tokens"))
            yield b"".join(event(encoded(each), each["type"]) for each in events)
