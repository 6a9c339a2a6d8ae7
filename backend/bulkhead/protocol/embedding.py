"""A request for embeddings: OpenAI's body, or the `embedding_request` of Triton's vLLM backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.protocol.sampling_params import within
from bulkhead.protocol.unsupported import EMBEDDING_FIELDS, refuse_unsupported
from bulkhead_render.inputs import as_bool, as_int, as_list, as_object, as_text, shown

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 19
"""Of all the inputs of one request."""


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: list[str | list[int]]
    as_base64: bool
    dimensions: int | None
    prompt_name: str | None
    input_type: str | None
    """As NVIDIA's and Cohere's APIs call a prompt. It counts only for a model that has prompts."""
    truncate_to: int | None
    """-1 is the model's limit. None refuses a text that is too long."""

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "EmbeddingRequest":
        refuse_unsupported(fields, EMBEDDING_FIELDS)
        if (encoding := fields.get("encoding_format") or "float") not in ("float", "base64"):
            raise RequestError(f"encoding_format must be float or base64, not {shown(encoding)}")
        names = (as_text(fields[key], key) if fields.get(key) else None for key in ("prompt_name", "input_type"))
        prompt_name, input_type = names
        inputs, as_base64 = _inputs(fields.get("input")), encoding == "base64"
        return cls(inputs, as_base64, _dimensions(fields), prompt_name, input_type, _truncation(fields))


def _inputs(value: Any) -> list[str | list[int]]:
    if value == []:
        raise RequestError("input is an empty list")
    many = isinstance(value, list) and not isinstance(value[0], int)
    inputs = as_list(value, "input", MAX_INPUTS) if many else [value]
    for index, each in enumerate(inputs):
        if not isinstance(each, str) and not (isinstance(each, list) and {*map(type, each)} == {int}):
            name = f"input[{index}]" if many else "input"
            raise RequestError(f"{name} must be a string or a list of token ids, not {shown(each)}")
    return inputs


def _dimensions(fields: Mapping[str, Any]) -> int | None:
    """Triton's OpenAI frontend sends them as `"pooling_params": {"dimensions": [256]}`."""
    pooling = as_object(fields.get("pooling_params") or {}, "pooling_params")
    if others := [key for key in pooling if key != "dimensions" and pooling[key] is not None]:
        raise RequestError(f"pooling_params has {shown(others[0])}, but the model's own pooling is always used")
    inner = pooling.get("dimensions")
    given = [fields.get("dimensions"), *(inner if isinstance(inner, list) else [inner])]
    sizes = {as_int(size, "dimensions") for size in given if size is not None}
    if len(sizes) > 1:
        raise RequestError("dimensions is given twice, with different values")
    return next(iter(sizes), None)


def _truncation(fields: Mapping[str, Any]) -> int | None:
    if (tokens := fields.get("truncate_prompt_tokens")) is not None:
        return int(within(as_int(tokens, "truncate_prompt_tokens"), "truncate_prompt_tokens", -1, MAX_TOKENS))
    word = str(fields.get("truncate") or "none").lower()  # NVIDIA's and Cohere's APIs say NONE or END
    return -1 if word == "end" or (word != "none" and as_bool(fields["truncate"], "truncate")) else None
