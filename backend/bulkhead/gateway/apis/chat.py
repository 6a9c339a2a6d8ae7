"""`/v1/chat/completions` and its `/render`. The worker speaks this format, so bytes pass through both ways."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.context import Context, flag, wants_usage
from bulkhead.gateway.apis.documents import read_documents
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.replies import event
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.dispatch import only
from bulkhead.gateway.routing.models import ChosenModel
from bulkhead.gateway.routing.tensors import OutputTensors
from bulkhead.protocol.chat_params import chat_params
from bulkhead.protocol.json_text import encoded
from bulkhead.protocol.openai import ignored_tools
from bulkhead.protocol.prompt import cache_scope
from bulkhead_render import ChatRequest

DONE = event(b"[DONE]")


async def complete(context: Context, request: HttpRequest) -> Answer:
    try:
        fields = await context.fields(request)
    except RequestError:
        fields = {}  # it is routed on no ids, and the worker says what is wrong with it
    model = context.language_model(request, fields)
    stream, usage = flag(fields, "stream"), wants_usage(fields)
    responses = await context.chat(request, model, await _body(context, request, model, fields), fields)
    del fields  # or each open request would keep its parsed body
    return _events(responses, usage) if stream else (await only(responses)).string("chat_response")


async def render(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    model = context.language_model(request, fields)

    def rendered(chat: ChatRequest) -> bytes:
        chat_params(chat.body, {})  # to refuse what serving would
        prompt = model.renderer.render(chat, cache_scope(request.tenant, chat.body.get("cache_salt")))
        tokens = {"text": prompt.text, "token_ids": prompt.token_ids, "num_input_tokens": len(prompt.token_ids)}
        details = {"exact": prompt.exact, "fingerprint": model.renderer.fingerprint}
        return encoded(tokens | details | ignored_tools(chat.tool_choice.ignored))

    body = await _body(context, request, model, fields)
    return await context.render_chat(request, model, lambda: body, rendered)


async def _body(context: Context, request: HttpRequest, model: ChosenModel, fields: Json) -> bytes:
    if await read_documents(context, request, model, fields, "messages"):
        return await context.read(request, lambda: encoded(fields))
    return request.body


async def _events(responses: AsyncGenerator[OutputTensors, None], with_usage: bool) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        async for response in responses:
            chunk = response.string("chat_response")
            yield _last_events(chunk, with_usage) if response.final else event(chunk)


def _last_events(chunk: bytes, with_usage: bool) -> bytes:
    """The worker puts the usage on its last chunk. OpenAI gives it a chunk of its own, and only on request."""
    last = json.loads(chunk)
    usage = last.pop("usage")
    chunks = [last] if last["choices"] else []
    if with_usage:
        chunks.append(last | {"choices": [], "usage": usage})
    return b"".join(event(encoded(each)) for each in chunks) + DONE
