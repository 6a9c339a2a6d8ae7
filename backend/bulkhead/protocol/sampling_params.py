"""One request's sampling settings, read from what a client sent and checked for range."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bulkhead.errors import RequestError
from bulkhead_render.inputs import as_bool, as_float, as_int, clean_text, shown

MAX_REPEATED_BYTES = 4 << 20
MAX_SAMPLES = 64
MAX_LOGPROBS = 20
MAX_WORDS = 64
MAX_WORD_LENGTH = 256
MAX_TOKEN_IDS = 4096
MAX_ALLOWED_TOKENS = 1 << 18
MAX_SALT_LENGTH = 1024

_INT32 = 2**31 - 1
_INTEGERS = {
    "n": (1, MAX_SAMPLES),
    "best_of": (1, MAX_SAMPLES),
    "max_tokens": (-1, _INT32),
    "min_tokens": (0, _INT32),
    "top_k": (-1, _INT32),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "thinking_token_budget": (-1, _INT32),
    "truncate_prompt_tokens": (-1, _INT32),
    "priority": (-(2**63), 2**63 - 1),
}
_NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
_FLAGS = ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output")
UNSUPPORTED = {
    "use_beam_search": False,
    "length_penalty": 1,
    "early_stopping": False,
    "detokenize": True,
    "logits_processors": None,
    "extra_args": None,
}
"""vLLM's settings that we lack. Any other value is refused by name."""


@dataclass(frozen=True)
class SamplingParams:
    n: int = 1
    best_of: int | None = None
    """How many answers to sample, of which the `n` likeliest are given."""
    max_tokens: int | None = None
    """None is the rest of the context. With `prompt_logprobs` it may be 0."""
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    bad_words: tuple[str, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """How many alternatives to report beside each token's own logprob."""
    prompt_logprobs: int | None = None
    """The same, for the tokens of the prompt."""
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    thinking_token_budget: int | None = None
    """After this many tokens, reasoning is ended. -1 is no limit."""
    truncate_prompt_tokens: int | None = None
    """The renderer applies it."""
    priority: int = 0
    """Among one tenant's requests, the lower goes first."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> "SamplingParams":
        """Read the keys that name a field. Null means the default; other keys are the caller's business."""
        _refuse_unsupported(values)
        given = {key: _parse(key, values[key]) for key in cls.__dataclass_fields__ if values.get(key) is not None}
        if given.get("max_tokens") == 0 and "prompt_logprobs" not in given:
            raise RequestError(f"max_tokens must be between 1 and {_INT32}, not 0, unless the prompt is to be scored")
        if given.get("max_tokens") == -1:  # llama.cpp's and LM Studio's word for no limit
            given["max_tokens"] = None
        defaults = dict(defaults or {})
        if "max_tokens" in defaults and "min_tokens" in given:  # a default never contradicts the request
            defaults["max_tokens"] = max(defaults["max_tokens"], given["min_tokens"])
        if "min_tokens" in defaults and given.get("max_tokens") is not None:
            defaults["min_tokens"] = min(defaults["min_tokens"], given["max_tokens"])
        params = cls(**defaults | given)
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            raise RequestError(f"min_tokens is {params.min_tokens}, more than max_tokens ({params.max_tokens})")
        if params.best_of and 1 < params.best_of < params.n:  # clients send 1 as their default, whatever n is
            raise RequestError(f"best_of is {params.best_of}, less than n ({params.n})")
        return params

    @property
    def candidates(self) -> int:
        """How many answers the engine samples."""
        return max(self.best_of or 1, self.n)


def within(value: Any, name: str, low: float, high: float) -> Any:
    if not low <= value <= high:
        raise RequestError(f"{name} must be between {low} and {high}, not {shown(value)}")
    return value


def _refuse_unsupported(values: Mapping[str, Any]) -> None:
    for key, default in UNSUPPORTED.items():
        value = values.get(key)
        spelt = str(value).lower().removesuffix(".0")
        if value not in (None, "", [], {}) and spelt != str(default).lower():
            raise RequestError(f"{key} is not supported, and it is {shown(value)}")


def _parse(key: str, value: Any) -> Any:
    if key in _INTEGERS:
        return within(as_int(value, key), key, *_INTEGERS[key])
    if key in _NUMBERS:
        return within(as_float(value, key), key, *_NUMBERS[key])
    if key in _FLAGS:
        return as_bool(value, key)
    if key == "cache_salt":
        return _salt(value)
    if key == "logit_bias":
        return _biases(value)
    if key == "stop_token_ids":
        return tuple(as_int(token, key) for token in _items(value, key, MAX_TOKEN_IDS))
    if key == "allowed_token_ids":
        if not (tokens := _items(value, key, MAX_ALLOWED_TOKENS)):
            raise RequestError("allowed_token_ids is empty, which leaves no token to choose")
        return tuple(as_int(token, key) for token in tokens)
    return _words(value, key)


def _salt(value: Any) -> str:
    salt = str(value) if type(value) is int else value
    if not isinstance(salt, str) or not 0 < len(salt) <= MAX_SALT_LENGTH:  # the value is a secret, so it is not shown
        raise RequestError(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters")
    return salt


def _items(value: Any, name: str, most: int) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) > most:
        raise RequestError(f"{name} has {len(items)} entries; the limit is {most}")
    return items


def _words(value: Any, name: str) -> tuple[str, ...]:
    words = _items(value, name, MAX_WORDS)
    for word in words:
        if not isinstance(word, str) or len(word) > MAX_WORD_LENGTH:
            raise RequestError(f"{name} takes strings of at most {MAX_WORD_LENGTH} characters, not {shown(word)}")
    return tuple(clean_text(word) for word in words if word)


def _biases(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not be {shown(value)}")
    biases = {}
    for key, bias in _items(list(value.items()), "logit_bias", MAX_TOKEN_IDS):
        token = as_int(key, "a key of logit_bias")
        biases[token] = within(as_float(bias, f"logit_bias[{token}]"), f"logit_bias[{token}]", -100, 100)
    return biases


def check_repeated_settings(prompts: int, size: int) -> None:
    """The settings and the guide of a request with several prompts, `size` bytes, are read once for each."""
    if prompts > 1 and prompts * size > MAX_REPEATED_BYTES:
        raise RequestError(
            f"the settings and the guide have {size} bytes, which count for each of the {prompts} prompts; "
            f"the limit is {MAX_REPEATED_BYTES >> 20} MiB in all, so send fewer prompts at once"
        )
