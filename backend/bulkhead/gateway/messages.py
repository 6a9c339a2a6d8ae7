"""`/v1/messages` and its `/count_tokens`."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from bulkhead.gateway.anthropic_answers import MessageWriter
from bulkhead.gateway.anthropic_requests import chat_body
from bulkhead.gateway.context import Context, flag
from bulkhead.gateway.dispatch import only
from bulkhead.gateway.endpoint import Answer, Visit, encoded, event
from bulkhead.gateway.tensors import Outputs


async def create(context: Context, visit: Visit) -> Answer:
    fields = await context.fields(visit)
    writer = MessageWriter(context.model(fields), reports_cache=b'"cache_control"' in visit.body)
    stream = flag(fields, "stream")
    body = await context.lanes.read(visit.body, lambda: encoded(chat_body(fields)))
    responses = await context.chat(visit, body, bool(fields.get("chat_template")), count_prompt=stream)
    if stream:
        return _events(responses, writer)
    return encoded(writer.whole(json.loads((await only(responses)).string("chat_response"))))


async def count_tokens(context: Context, visit: Visit) -> Answer:
    fields = await context.fields(visit)
    context.model(fields)
    prompt = await context.lanes.render(
        visit.body, lambda: context.renderer.count(chat_body(fields, counting=True)), bool(fields.get("chat_template"))
    )
    return encoded({"input_tokens": len(prompt.token_ids)})


async def _events(responses: AsyncGenerator[Outputs, None], writer: MessageWriter) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            events = writer.events(json.loads(response.string("chat_response")), response.count("num_input_tokens"))
            yield b"".join(event(encoded(each), each["type"]) for each in events)
