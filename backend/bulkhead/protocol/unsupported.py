"""Fields of the HTTP APIs that would change the answer, and that we do not implement.

Other unknown fields are ignored, as the clients of these APIs expect.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bulkhead.errors import RequestError
from bulkhead_render.inputs import shown


class Unsupported(NamedTuple):
    advice: str = ""
    harmless: tuple[Any, ...] = ()
    """Besides null, the values that ask for nothing."""


_EMPTY: tuple[Any, ...] = ("", [], {})
_CLIENT_TOOLS = "only tools that the client runs are served"
_OTHER_SAMPLERS = {
    # As llama.cpp, Ollama, SGLang and transformers call them:
    **dict.fromkeys(("max_new_tokens", "n_predict", "num_predict"), Unsupported("use max_tokens", (-1,))),
    "min_new_tokens": Unsupported("use min_tokens", (0,)),
    "repeat_penalty": Unsupported("use repetition_penalty", (1,)),
    "do_sample": Unsupported("use temperature 0", (True,)),
    "options": Unsupported("put its settings at the top of the body", _EMPTY),
    **dict.fromkeys(("typical_p", "tfs_z", "num_beams"), Unsupported(harmless=(1,))),
    **dict.fromkeys(
        ("mirostat", "dry_multiplier", "xtc_probability", "top_a", "dynatemp_range", "no_repeat_ngram_size"),
        Unsupported(harmless=(0,)),
    ),
    **dict.fromkeys(
        ("lora", "lora_path", "stop_regex", "vllm_xargs", "repetition_detection"), Unsupported(harmless=_EMPTY)
    ),
}
VERBOSITY = Unsupported("use low, medium or high", ("low", "medium", "high"))
"""A hint: an answer of any length is right under it."""

COMPLETION_FIELDS = _OTHER_SAMPLERS
CHAT_FIELDS = {
    **_OTHER_SAMPLERS,
    "modalities": Unsupported("answers are text", (["text"], [])),
    "audio": Unsupported("answers are text"),
    "mcp_servers": Unsupported(_CLIENT_TOOLS, _EMPTY),
    "moderation": Unsupported(),
    "verbosity": VERBOSITY,
    "function_call": Unsupported("use tool_choice", ("none", "auto")),
    "max_output_tokens": Unsupported("use max_completion_tokens"),
    "stop_sequences": Unsupported("use stop", _EMPTY),
    "system": Unsupported("put it in a message with the role system", _EMPTY),
    "echo": Unsupported(harmless=(False,)),
    "images": Unsupported("put each in a message, as a part of type image_url", _EMPTY),
    "mm_processor_kwargs": Unsupported("it is a setting of the server", _EMPTY),
    "reasoning": Unsupported("use reasoning_effort or thinking", _EMPTY),
}
EMBEDDING_FIELDS = {
    "messages": Unsupported("use input"),
    **dict.fromkeys(("dimension", "output_dimension", "truncate_dim"), Unsupported("use dimensions")),
    **dict.fromkeys(("prompt", "instruction"), Unsupported("use prompt_name, or put it before each input", _EMPTY)),
    **dict.fromkeys(("normalize", "use_activation"), Unsupported("the model's own normalisation is used", (True,))),
    "add_special_tokens": Unsupported("send token ids", (True,)),
    "embed_dtype": Unsupported(harmless=("float32",)),
    "endianness": Unsupported(harmless=("native", "little")),
    **dict.fromkeys(("truncation_side", "truncation_direction"), Unsupported(harmless=("right",))),
    "lora_name": Unsupported("an embedding model has no adapters", _EMPTY),
}
MESSAGES_FIELDS = {
    **_OTHER_SAMPLERS,
    "container": Unsupported(_CLIENT_TOOLS, _EMPTY),
    "compaction": Unsupported("shorten the conversation in the client"),
    "resumption": Unsupported("nothing is stored"),
}
RESPONSES_FIELDS = {
    **_OTHER_SAMPLERS,
    "background": Unsupported("wait for the answer, or stream it", (False,)),
    "conversation": Unsupported("use previous_response_id", _EMPTY),
    "prompt": Unsupported("no prompts are stored; use instructions and input", _EMPTY),
    "context_management": Unsupported("shorten the conversation in the client", _EMPTY),
    "truncation": Unsupported("use auto or disabled", ("auto", "disabled")),
    "moderation": Unsupported(),
    "logprobs": Unsupported('use include: ["message.output_text.logprobs"]', (False,)),
    "messages": Unsupported("use input"),
    "response_format": Unsupported("use text.format"),
    "reasoning_effort": Unsupported("use reasoning.effort"),
    "n": Unsupported("send one request for each answer", (1,)),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), Unsupported("use max_output_tokens")),
}


def refuse_unsupported(fields: Mapping[str, Any], table: Mapping[str, Unsupported], path: str = "") -> None:
    """`path` is what stands before a field's name."""
    for name, (advice, harmless) in table.items():
        value = fields.get(name)
        if value is not None and value not in harmless and str(value).lower() not in map(str.lower, map(str, harmless)):
            has_choices = sum(isinstance(each, str) for each in harmless) > 1
            fault = "cannot be" if has_choices else "is not supported, and it is"
            raise RequestError(f"{path}{name} {fault} {shown(value)}{advice and '; '}{advice}")
