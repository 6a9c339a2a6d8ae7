"""Which checkpoints can be served. It reads only `config.json`, so it can refuse before any weights are downloaded."""

from collections.abc import Mapping
from typing import Any

from bulkhead.errors import ConfigError

FAMILIES = ("gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_oss", "llama", "mistral", "qwen2", "qwen3")
"""Each is tested against transformers' `generate`."""


def check_support(name: str, config: Mapping[str, Any]) -> None:
    if reason := _refusal(config):
        raise ConfigError(f"cannot serve {name!r}: {reason}")


def _refusal(config: Mapping[str, Any]) -> str | None:
    family = config.get("model_type")
    if family not in FAMILIES:
        return f"the architecture {family!r} is not supported (these are: {', '.join(FAMILIES)})"
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method", "an unnamed method")
        if (family, method) != ("gpt_oss", "mxfp4"):
            return f"quantised checkpoints are not supported, and this one uses {method}"
    text = config.get("text_config") or config
    if text.get("use_bidirectional_attention"):
        return "bidirectional attention is not supported"
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    for parameters in (rope, *rope.values()):  # Gemma 3 has one set for each kind of layer
        kind = parameters.get("rope_type", parameters.get("type")) if isinstance(parameters, dict) else None
        if kind in ("dynamic", "longrope"):
            return f"{kind!r} RoPE scaling is not supported: it would let one request's length change another's answer"
    return None
