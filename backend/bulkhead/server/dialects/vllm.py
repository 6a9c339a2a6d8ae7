"""From the `llm` model's input tensors to a job for the engine."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bulkhead.errors import GuideError, RequestError
from bulkhead.protocol.chat_params import chat_params
from bulkhead.protocol.prompt import cache_scope
from bulkhead.protocol.sampling_params import UNSUPPORTED, SamplingParams
from bulkhead.protocol.timing import TIMING_PARAMETER
from bulkhead.server.dialects.continuations import read_continuations
from bulkhead.server.job import Job
from bulkhead.server.tensors import RequestInputs
from bulkhead_render import ChatRequest, Guide, Renderer, parse_guide
from bulkhead_render.inputs import as_bool, as_int, as_object, as_text, load_json, shown
from bulkhead_render.request.guide_fields import GuideOptions, request_guide
from bulkhead_render.request.truncation import Truncation

_TEXT_MAX_TOKENS = 16  # vLLM's default
SCHEDULING_KEYS = ("priority", "cache_salt")
"""They count as request parameters in every dialect, also beside a tensor that holds the other settings."""
_GUIDE_KEYS = ("structured_outputs", "guided_decoding")
_JSON_KEYS = ("stop_token_ids", "allowed_token_ids", "logit_bias")
_SECOND_GUIDE = "guided_decoding_guide_type cannot be combined with another guide or with tools"
_GUIDE_TYPES = {
    "json": "json_object",
    "json_schema": "json",
    "regex": "regex",
    "ebnf_grammar": "grammar",
    "choice": "choice",
    "structural_tag": "structural_tag",
}
_HARMLESS = (
    "spaces_between_special_tokens",
    "output_kind",
    "output_text_buffer_length",
    "flat_logprobs",
    "skip_clone",
    "skip_reading_prefix_cache",
)


def decode(inputs: RequestInputs, chat: ChatRequest | None, renderer: Renderer, defaults: Mapping[str, Any]) -> Job:
    if any(inputs.tensors.get("embedding_request", ())):
        raise RequestError("embedding_request was given, but this is a language model, which gives no embeddings")
    if inputs.images() and not renderer.images:
        raise RequestError("image was given, but images are not supported by this model")
    if not chat:
        return _decode_text(inputs, renderer, defaults)
    job = _decode_chat(chat, inputs, renderer, defaults)
    if _guide_from_tensors(inputs):
        if job.prompt.guide:
            raise GuideError(_SECOND_GUIDE)
        raise GuideError("a chat_request takes its guide in response_format or structured_outputs")
    return job


def lora_name(inputs: RequestInputs, chat: ChatRequest | None) -> str:
    """Wherever the request gives it, or else empty."""
    settings = chat.body if chat else sampling_parameters(inputs) or {}
    names = {as_text(each.get("lora_name") or "", "lora_name") for each in (inputs.parameters, settings)} - {""}
    if len(names) > 1:
        raise RequestError("lora_name is given twice, with different values")
    return next(iter(names), "")


def sampling_parameters(inputs: RequestInputs) -> dict[str, Any] | None:
    given = inputs.text("sampling_parameters")
    return None if given is None else as_object(given.strip() or "{}", "sampling_parameters")


def _decode_chat(request: ChatRequest, inputs: RequestInputs, renderer: Renderer, defaults: Mapping[str, Any]) -> Job:
    if "text_input" in inputs.tensors:
        raise RequestError("give either chat_request or text_input, not both")
    if inputs.images():
        raise RequestError("image cannot stand beside chat_request: put the images in its messages")
    inside = {*SamplingParams.__dataclass_fields__, *_GUIDE_KEYS, "sampling_parameters"} - {*SCHEDULING_KEYS}
    if stray := [name for name in (*inputs.tensors, *inputs.parameters) if name in inside]:
        raise RequestError(f"{stray[0]} cannot stand beside chat_request: put the settings inside it")
    params = chat_params(_with_scheduling(request.body, inputs), defaults)
    stream = inputs.flag("stream", as_bool(request.body.get("stream") or False, "stream"))
    # Ids from another renderer than ours are dropped, which covers a worker that restarted with other settings.
    adopt = "input_ids" in inputs.tensors and inputs.text("fingerprint") in (None, renderer.fingerprint)
    adopt &= not request.images and not request.truncation
    if adopt:
        prompt = renderer.adopt(request, inputs.tensors["input_ids"].tolist())
    else:
        prompt = renderer.render(request, cache_scope(inputs.tenant, params.cache_salt))
    shared = renderer.shared_length(request, prompt.token_ids) if inputs.tenant.user else 0
    return Job(prompt, params, request.guide_options, stream, chat=request, adopted=adopt, shared_length=shared)


def _with_scheduling(values: Mapping[str, Any], inputs: RequestInputs) -> Mapping[str, Any]:
    outside = {key: inputs.parameters[key] for key in SCHEDULING_KEYS if key in inputs.parameters}
    for key, value in outside.items():
        if values.get(key) is not None and str(values[key]) != str(value):
            raise RequestError(f"{key} is given twice, with different values")
    return {**values, **outside}


def _with_max_tokens(values: Mapping[str, Any], inputs: RequestInputs) -> Mapping[str, Any]:
    """The tensor is what litellm sends to `/infer`. On `/generate`, Triton puts the field of that name in it."""
    if "max_tokens" not in inputs.tensors:
        return values
    most = inputs.tensors["max_tokens"].item(0)
    if values.get("max_tokens") is not None and as_int(values["max_tokens"], "max_tokens") != most:
        raise RequestError("max_tokens is given twice, with different values")
    return {**values, "max_tokens": most}


def _decode_text(inputs: RequestInputs, renderer: Renderer, defaults: Mapping[str, Any]) -> Job:
    """The dialect of Triton's vLLM backend. Request parameters count only without the `sampling_parameters` tensor."""
    text, given = inputs.text("text_input"), sampling_parameters(inputs)
    if (text is None) == ("input_ids" not in inputs.tensors):
        raise RequestError("give exactly one of chat_request, text_input and input_ids")
    values = inputs.parameters if given is None else given
    values = _with_max_tokens(_with_scheduling(values, inputs), inputs)
    if given is not None and (dropped := [key for key in _GUIDE_KEYS if inputs.parameters.get(key)]):
        raise GuideError(f"{dropped[0]} would be ignored beside sampling_parameters: put it inside")
    known = {*SamplingParams.__dataclass_fields__, *_GUIDE_KEYS, *UNSUPPORTED, *_HARMLESS}
    known |= {TIMING_PARAMETER, "lora_name", "continuations", "truncation_side"}
    if unknown := [key for key, value in values.items() if key not in known and value is not None and key[:1] != "_"]:
        raise RequestError(f"unknown sampling parameter {shown(unknown[0])}")

    guide, options = text_guide(values, inputs)
    # A request parameter cannot be a list or an object, so these may come as JSON text.
    texts = {key: values[key] for key in _JSON_KEYS if isinstance(values.get(key), str)}
    for key in ("stop", "bad_words"):
        if given is None and re.fullmatch(r'\s*\[\s*".*"\s*\]\s*', str(values.get(key)), re.DOTALL):
            texts[key] = values[key]
    params = SamplingParams.parse({**values, **{key: load_json(text, key) for key, text in texts.items()}}, defaults)
    if params.seed == -1:  # vLLM's other spelling of none
        params = replace(params, seed=None)
    if "max_tokens" not in values and "max_tokens" not in defaults and not guide:
        params = replace(params, max_tokens=max(_TEXT_MAX_TOKENS, params.min_tokens))

    stream = inputs.flag("stream")
    echoes = not inputs.flag("exclude_input_in_output", stream)
    if stream and echoes:
        raise RequestError("exclude_input_in_output cannot be false when stream is true")
    raw = inputs.tensors["input_ids"].tolist() if text is None else text
    scope = cache_scope(inputs.tenant, params.cache_salt)
    truncation = Truncation.of(values)
    prompt = renderer.complete(raw, guide, options.show_schema, inputs.images(), scope, truncation)
    job = Job(prompt, params, options, stream, echo=text if text and echoes else "")
    continuations = read_continuations(values.get("continuations"))
    return replace(job, sums_logprobs=inputs.flag("return_cumulative_logprob"), continuations=continuations)


def text_guide(values: Mapping[str, Any], inputs: RequestInputs) -> tuple[Guide | None, GuideOptions]:
    """The guide is in the settings or in tensors, and its options are in the settings."""
    guide, options = request_guide({key: values[key] for key in _GUIDE_KEYS if values.get(key)})
    if from_tensors := _guide_from_tensors(inputs):
        if guide:
            raise GuideError(_SECOND_GUIDE)
        guide = options.applied_to(from_tensors)
    return guide, options


def _guide_from_tensors(inputs: RequestInputs) -> Guide | None:
    """Spelt as for TensorRT-LLM, where an empty string is none."""
    kind, source = (inputs.text("guided_decoding_guide_type") or "").strip(), inputs.text("guided_decoding_guide")
    if not kind and not source:
        return None
    if kind not in _GUIDE_TYPES:
        raise GuideError(f"guided_decoding_guide_type must be one of {', '.join(_GUIDE_TYPES)}, not {shown(kind)}")
    if kind == "json" and source:
        raise GuideError("guided_decoding_guide_type 'json' is any JSON object and takes no guide: use 'json_schema'")
    if kind != "json" and source is None:
        raise GuideError(f"guided_decoding_guide_type {kind!r} needs guided_decoding_guide")
    return parse_guide({_GUIDE_TYPES[kind]: True if kind == "json" else source}, "guided_decoding_guide")
