"""The sampling settings of an OpenAI chat body."""

from collections.abc import Mapping
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.protocol.sampling_params import MAX_LOGPROBS, SamplingParams, within
from bulkhead.protocol.unsupported import CHAT_FIELDS, refuse_unsupported
from bulkhead_render.inputs import as_bool, as_int


def chat_params(body: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    refuse_unsupported(body, CHAT_FIELDS)
    values = dict(body, logprobs=None)
    if (given := body.get("max_completion_tokens")) is not None:
        values["max_tokens"] = most = as_int(given, "max_completion_tokens")
        if most != -1:
            within(most, "max_completion_tokens", 1 if body.get("prompt_logprobs") is None else 0, 2**31 - 1)
    top = within(as_int(body.get("top_logprobs") or 0, "top_logprobs"), "top_logprobs", 0, MAX_LOGPROBS)
    if as_bool(body.get("logprobs") or False, "logprobs"):
        values["logprobs"] = top
    elif top:
        raise RequestError("top_logprobs needs logprobs to be true")
    return SamplingParams.parse(values, defaults)
