"""What a request's answers have in common. It is checked and built once, off the engine's thread."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bulkhead.engine.penalties import Penalties
from bulkhead.errors import ContextLengthError, RequestError
from bulkhead.model.batch import Ints
from bulkhead.protocol.request import Request
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.protocol.thinking import ThinkingBudget, thinking_tokens
from bulkhead.protocol.tokens import TokenTable


class AnswerRules:
    def __init__(self, request: Request, token_table: TokenTable, context: int) -> None:
        prompt = request.prompt.token_ids
        bad_words = [tokens for word in request.params.bad_words for tokens in token_table.spellings(word)]
        _check(request, [token for word in bad_words for token in word], token_table.size, context)
        self.request = request
        self.token_table = token_table
        self.params = params = _under_guide(request, token_table)
        self.max_tokens = min(context if params.max_tokens is None else params.max_tokens, context - len(prompt))
        self.eos_ids = frozenset(() if params.ignore_eos else token_table.eos_ids)
        self.has_stops = bool(params.stop or params.stop_token_ids)
        self.allowed = _mask_of(params.allowed_token_ids, token_table.size) if params.allowed_token_ids else None
        self.penalties = Penalties(params, prompt, self.eos_ids, bad_words)
        closes = bool(request.guide and request.guide.closes)
        budget = thinking_tokens(params.thinking_token_budget, self.max_tokens, closes)
        self.thinking: ThinkingBudget | None = None
        if request.reasoning and budget is not None:
            self.thinking = ThinkingBudget(request.reasoning, budget, token_table)
        watches_tokens = self.has_stops or self.penalties.follow_output or self.thinking
        self.are_plain = params.n == 1 and params.logprobs is None and not watches_tokens


def _check(request: Request, banned: list[int], vocabulary: int, context: int) -> None:
    """No value that a client chose may reach the model unchecked."""
    prompt, params = request.prompt.token_ids, request.params
    if not prompt:
        raise RequestError("the prompt is empty")
    if params.max_tokens == 0 and request.guide:
        raise RequestError("max_tokens is 0, which leaves no room for the answer that the guide asks for")
    if params.allowed_token_ids and request.guide:
        raise RequestError("allowed_token_ids cannot be combined with a guide or with tools, which choose the tokens")
    if params.prompt_logprobs is not None and request.prompt.images:
        raise RequestError("prompt_logprobs cannot be combined with images, whose tokens the model does not predict")
    if len(prompt) > context or (len(prompt) == context and params.max_tokens != 0):
        raise ContextLengthError(  # in the words that Anthropic's and OpenAI's clients look for
            f"{ContextLengthError.topic}{len(prompt)} tokens > {context - 1} maximum. This model's maximum context "
            f"length is {context} tokens, and the answer needs room too. Shorten the prompt, or raise max_model_len "
            "if the model allows"
        )
    named: dict[str, Iterable[int]] = {
        "the prompt": (min(prompt), max(prompt)),
        "logit_bias": params.logit_bias,
        "stop_token_ids": params.stop_token_ids,
        "bad_words": banned,
        "allowed_token_ids": params.allowed_token_ids,
    }
    for name, tokens in named.items():
        for token in tokens:
            if not 0 <= token < vocabulary:
                raise RequestError(f"{name} has the token id {token}, outside 0 to {vocabulary - 1}")


def _mask_of(tokens: tuple[int, ...], vocabulary: int) -> Ints:
    bits = np.zeros(-(-vocabulary // 32) * 32, np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _under_guide(request: Request, token_table: TokenTable) -> SamplingParams:
    """The guide decides where an answer may end, and nothing else ends it early or prolongs it."""
    params, guide = request.params, request.guide
    if not guide:
        return params
    if not guide.free_text:
        params = replace(params, stop=(), stop_token_ids=())
    biases = {token: bias for token, bias in params.logit_bias.items() if token not in token_table.eos_ids}
    return replace(params, min_tokens=0, ignore_eos=False, logit_bias=biases)
