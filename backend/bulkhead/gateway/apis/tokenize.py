"""`/tokenize` and `/detokenize`, in vLLM's format."""

from collections.abc import Sequence

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.context import Context, flag
from bulkhead.gateway.apis.documents import read_documents
from bulkhead.gateway.http.bodies import MAX_VALUES
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.models import ChosenModel
from bulkhead.protocol.json_text import encoded
from bulkhead.protocol.prompt import cache_scope
from bulkhead_render import ChatRequest
from bulkhead_render.inputs import as_list, as_text, shown
from bulkhead_render.request.truncation import Truncation


async def tokenize(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    model = context.language_model(request, fields)
    if (fields.get("prompt") is None) == (fields.get("messages") is None):
        raise RequestError("give exactly one of prompt and messages")

    def of_prompt() -> bytes:
        special = fields.get("add_special_tokens") is None or flag(fields, "add_special_tokens")
        ids = model.renderer.encode(as_text(fields["prompt"], "prompt"), may_overflow=True, add_special_tokens=special)
        if truncation := Truncation.of(fields):
            ids = model.renderer.truncate(ids, truncation)
        return _tokenized(model, ids, fields)

    def of_chat(chat: ChatRequest) -> bytes:
        ids = model.renderer.render(chat, cache_scope(request.tenant, chat.body.get("cache_salt"))).token_ids
        start = model.renderer.encode("")
        if flag(fields, "add_special_tokens") and ids[: len(start)] != start:
            raise RequestError("add_special_tokens is not supported with messages, whose template writes its own")
        return _tokenized(model, ids, fields)

    if fields.get("messages") is None:
        return await context.render(request, of_prompt)
    await read_documents(context, request, model, fields, "messages")
    return await context.render_chat(request, model, lambda: fields, of_chat)


async def detokenize(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    model = context.language_model(request, fields)

    def decoded() -> bytes:
        if fields.get("tokens") is None:
            raise RequestError("tokens is required")
        ids, vocabulary = as_list(fields["tokens"], "tokens", MAX_VALUES), len(model.served.token_bytes)
        for index, token in enumerate(ids):
            if type(token) is not int or not 0 <= token < vocabulary:
                raise RequestError(f"tokens[{index}] must be a token id from 0 to {vocabulary - 1}, not {shown(token)}")
        return encoded({"prompt": model.renderer.decode(ids)})

    return await context.render(request, decoded)


def _tokenized(model: ChosenModel, ids: Sequence[int], fields: Json) -> bytes:
    if len(ids) > MAX_VALUES:
        raise RequestError(f"the text has {len(ids)} tokens; at most {MAX_VALUES} are listed")
    names = list(map(model.renderer.tokenizer.id_to_token, ids)) if flag(fields, "return_token_strs") else None
    length = model.served.context_length
    return encoded({"count": len(ids), "max_model_len": length, "tokens": ids, "token_strs": names})
