"""`/v1/classify`."""

from functools import partial

import numpy as np

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.context import Context
from bulkhead.gateway.http.endpoint import Answer
from bulkhead.gateway.http.failures import Json
from bulkhead.gateway.http.request import HttpRequest
from bulkhead.gateway.labels.by_embedding import EmbeddingClassifier
from bulkhead.gateway.labels.by_likelihood import LikelihoodClassifier
from bulkhead.gateway.labels.classifier import Call
from bulkhead.gateway.labels.task import MAX_LABELS, Label, Task, Text, read_inputs
from bulkhead.protocol.json_text import JsonArray, encoded, with_field
from bulkhead.protocol.prompt import cache_scope
from bulkhead.protocol.sampling_params import SamplingParams, within
from bulkhead_render.inputs import as_int, shown

MAX_SCORES = 1 << 18
"""The inputs times the labels, of one request."""
_FIELDS = (
    *("model", "input", "labels", "instructions", "examples", "top_n"),
    *("lora_name", "prompt_name", "truncate_prompt_tokens", "truncate"),
    *("user", "safety_identifier", "cache_salt", "priority"),
)


async def create(context: Context, request: HttpRequest) -> Answer:
    fields = await context.fields(request)
    if unknown := [key for key in fields if key not in _FIELDS and fields[key] is not None]:
        raise RequestError(f"unknown field {shown(unknown[0])}; this route takes {', '.join(_FIELDS)}")
    model = context.catalogue.choose(request, fields, embeds=None)
    task = await context.read(request, partial(Task.parse, fields))
    digest = await context.read(request, task.digest)
    texts, params = read_inputs(fields.get("input")), SamplingParams.parse(fields)
    top_n = MAX_LABELS if fields.get("top_n") is None else within(as_int(fields["top_n"], "top_n"), "top_n", 1, 2**31)
    if len(texts) * len(task.labels) > MAX_SCORES:
        raise RequestError(f"the inputs times the labels are over the limit of {MAX_SCORES}; send fewer inputs at once")
    del fields  # or each open request would keep its parsed body

    call = Call(request, model, params.cache_salt, params.priority, partial(context.render, request))
    kind = LikelihoodClassifier if model.served.renderer else EmbeddingClassifier
    scope = cache_scope(request.tenant, params.cache_salt)
    key = (scope, model.served, *model.served.system_fingerprints(model.name), model.adapter, digest)
    classifier = await context.classifiers.get(key, partial(kind.fit, call, task))
    probabilities = await classifier.classify(call, texts)

    tokens = request.tokens["prompt_tokens"]
    head: Json = {"object": "list", "model": model.name, "calibrated": classifier.is_calibrated}
    head["usage"] = {"prompt_tokens": tokens, "total_tokens": tokens}
    if classifier.warnings:
        head["warnings"] = classifier.warnings
    data = await context.render(request, partial(_data, texts, probabilities, task.labels, top_n))
    return b"".join(with_field(head, "data", data))


def _data(texts: list[Text], probabilities: np.ndarray, labels: list[Label], top_n: int) -> list[bytes]:
    data = JsonArray()
    for index, (text, row) in enumerate(zip(texts, probabilities, strict=True)):
        if not text.text.strip():  # such as an empty cell, which a model would give some label with conviction
            data.append([encoded({"index": index, "label": None, "confidence": 0.0, "scores": []})])
            continue
        best = (-row).argsort(kind="stable")[:top_n]
        scores = [{"label": labels[number], "probability": float(f"{row[number]:.6g}")} for number in best.tolist()]
        first = {"index": index, "label": scores[0]["label"], "confidence": scores[0]["probability"]}
        data.append([encoded(first | {"scores": scores})])
    return data.pieces()
