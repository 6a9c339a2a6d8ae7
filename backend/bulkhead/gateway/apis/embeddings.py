"""`/v1/embeddings`. The worker reads OpenAI's body and writes each vector's text, so no number is parsed here."""

from bulkhead.gateway.apis.context import Context
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.routing.dispatch import only
from bulkhead.protocol.json_text import JsonArray, with_field


async def create(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    model = context.catalogue.choose(request, fields, embeds=True)
    spelling = b'"%b"' if fields.get("encoding_format") == "base64" else b"%b"
    del fields  # or each open request would keep its parsed body
    response = await only(model.send(request, {"embedding_request": request.body}, outputs=["text_output", "status"]))
    data = JsonArray()
    for index, vector in enumerate(response.strings("text_output")):
        data.append([b'{"object":"embedding","index":%d,"embedding":%b}' % (index, spelling % vector.encode())])
    tokens = request.tokens["prompt_tokens"]
    head = {"object": "list", "model": model.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return b"".join(with_field(head, "data", data.pieces()))
