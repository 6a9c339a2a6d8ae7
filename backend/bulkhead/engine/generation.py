"""One of a request's `n` answers, and the rules that end it."""

import math
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from bulkhead.engine.detokenizer import Detokenizer, DetokenizerState
from bulkhead.engine.penalties import LogitChanges, Penalties
from bulkhead.engine.row_settings import row_settings
from bulkhead.engine.sequence import Sequence
from bulkhead.errors import ContextLengthError, RequestError
from bulkhead.guides.helper.messages import Refusal
from bulkhead.guides.pool.handles import Masks, MatcherHandle, guide_key
from bulkhead.model.batch import Ints
from bulkhead.model.runner import Tower
from bulkhead.protocol.prompt import TokenPrompt
from bulkhead.protocol.request import FinishReason, Logprobs, Output, Request
from bulkhead.protocol.sampling_params import SamplingParams
from bulkhead.protocol.thinking import Thinking, ThinkingBudget, thinking_tokens
from bulkhead.protocol.tokens import TokenTable
from bulkhead.speculation.chain import Draft, Lookups


class GenerationSetup:
    """What a request's generations have in common. It is checked and built once, off the engine's thread."""

    def __init__(self, request: Request, token_table: TokenTable, context: int, tower: Tower | None = None) -> None:
        prompt = request.prompt.token_ids
        bad_words = [tokens for word in request.params.bad_words for tokens in token_table.spellings(word)]
        _check(request, [token for word in bad_words for token in word], token_table.size, context)
        self.request = request
        self.token_table = token_table
        self.params = params = _under_guide(request, token_table)
        self.max_tokens = min(params.max_tokens or context, context - len(prompt))
        self.eos_ids = frozenset(() if params.ignore_eos else token_table.eos_ids)
        self.penalties = Penalties(params, prompt, self.eos_ids, bad_words)
        self.row_settings = row_settings(params)
        self.positions = _image_positions(request.prompt, tower) if request.prompt.images else None
        self.hashes = request.prompt.block_hashes()
        self.lookups = Lookups(token_table, () if request.guide else prompt)  # a guided answer's are in its helper
        self.guide_key = guide_key(request.guide) if request.guide else b""
        budget = thinking_tokens(
            params.thinking_token_budget, self.max_tokens, bool(request.guide and request.guide.closes)
        )
        self.thinking = (
            ThinkingBudget(request.reasoning, budget, token_table) if request.reasoning and budget is not None else None
        )

    def new_matcher(self) -> MatcherHandle | None:
        request, has_bans = self.request, bool(self.params.bad_words)
        if not request.guide:
            return None
        prompt = request.prompt.token_ids
        return MatcherHandle(
            request.guide, self.guide_key, prompt, self.max_tokens, has_bans, request.tenant, id(request)
        )


class _Checkpoint(NamedTuple):
    """A generation before one of its tokens."""

    logit_changes: LogitChanges
    thinking: Thinking
    text_length: int
    detokenizer: DetokenizerState


@dataclass(init=False, eq=False, repr=False, slots=True, kw_only=True)
class Generation(Sequence):
    request: Request
    params: SamplingParams
    index: int
    seed: int
    eos_ids: frozenset[int]
    has_stops: bool
    penalties: Penalties
    logit_changes: LogitChanges
    row_settings: bytes
    lookups: Lookups
    looked_up: int
    """How many of its tokens `lookups` has been given."""
    draft_group: tuple[bool, bool]
    guesses: Draft
    guessed_right: bool
    matcher: MatcherHandle | None
    mask_row: int | None
    """The first of its masks, one for the next token and one after each draft token; None until they come."""
    has_last_token: bool
    done: bool
    """A guided answer is done only after its last token has been validated."""
    output: Output
    """Not yet emitted."""
    may_retract: bool
    """Whether its guide may refuse a token that its mask allowed. The first masks say."""
    unconfirmed: list[_Checkpoint]
    """For each token that its guide may still refuse. Its output is held back meanwhile."""
    redraws: Counter[int]
    """By position in the answer: how often it was taken back to there."""
    steered: bool
    """Whether its guide has closed it, or begun to, for want of room."""
    _share: float
    _budget: ThinkingBudget | None
    _thinking: Thinking
    _stop_token: int | None
    _text: Detokenizer

    def __init__(self, setup: GenerationSetup, index: int) -> None:
        request, params = setup.request, setup.params
        Sequence.__init__(  # super() does not work in a dataclass with slots
            self,
            request.prompt,
            setup.max_tokens,
            request.tenant,
            params.priority,
            samples=params.n,
            sampling_cost=0 if params.logprobs is None else 1,
            hashes=setup.hashes.copy(),
            prompt_positions=setup.positions,
            timeline=request.timeline,
        )
        self.request, self.params, self.index = request, params, index
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.eos_ids, self.row_settings = setup.eos_ids, setup.row_settings
        self.has_stops = bool(params.stop or params.stop_token_ids)
        self.penalties, self.logit_changes = setup.penalties, setup.penalties.initial
        self.lookups, self.looked_up = setup.lookups.copy(), len(self.tokens)
        self.draft_group = request.guide is not None, params.temperature == 0
        self.guesses = Draft()
        self.matcher = setup.new_matcher()
        self.mask_row = self._stop_token = None
        self.guessed_right = self.has_last_token = self.done = self.steered = False
        self.output = Output(index)
        self.may_retract = bool(request.guide)
        self.unconfirmed, self.redraws, self._share = [], Counter(), 1.0
        self._budget = setup.thinking
        self._thinking = setup.thinking.initial if setup.thinking else Thinking("after")
        self._text = Detokenizer(setup.token_table, params, params.stop, request.markers)

    def append(self, token: int, logprobs: Logprobs | None, may_end: bool) -> FinishReason | None:
        """Take one more token, and say whether it is the last. `may_end`: the guide, if any, is satisfied before it."""
        if self.may_retract:
            self.unconfirmed.append(
                _Checkpoint(self.logit_changes, self._thinking, len(self.output.text), self._text.state)
            )
        self.tokens.append(token)
        if self._budget:
            self._thinking = self._budget.after(self._thinking, token)
        if self.penalties.any:
            self.logit_changes = self.penalties.after(self.logit_changes, token)
        self.output.token_ids.append(token)
        if logprobs:
            self.output.logprobs.append(logprobs._replace(share=self._share))
            self._share = 1.0
        if token in self.eos_ids:
            return "stop"
        if may_end and token in self.params.stop_token_ids:
            self._stop_token = token
            return "stop"
        self.output.text += self._text.add(token, self.has_stops and may_end and self._is_long_enough)
        if self._text.stopped_by:
            return "stop"
        return None if self.room else "length"

    @property
    def _is_long_enough(self) -> bool:
        return self.generated > self.params.min_tokens

    @property
    def has_thought_enough(self) -> bool:
        return bool(self._budget and self._budget.is_spent(self._thinking))

    def end_thinking(self, chosen: list[int]) -> FinishReason | None:
        """Append the tokens that end its reasoning, also to `chosen`."""
        certain = None if self.params.logprobs is None else Logprobs(0.0, 1, [])
        for token in self._budget.cutoff if self._budget else ():
            chosen.append(token)
            if reason := self.append(token, certain, may_end=False):
                return reason
        return None

    def confirm(self, masks: Masks) -> None:
        """Its guide has judged the unconfirmed tokens."""
        self.may_retract = masks.may_retract
        self.steered |= masks.refusal is Refusal.NO_ROOM
        if count := masks.retracted:
            self._share = _share_left(self.output.logprobs[-count:], masks.refusal)
            self.logit_changes, self._thinking, text_length, self._text.state = self.unconfirmed[-count]
            del self.tokens[-count:], self.output.token_ids[-count:], self.output.logprobs[-count:]
            del self.unconfirmed[-count:]
            self.output.text = self.output.text[:text_length]
            self.has_last_token = False
            self.redraws[self.generated] += 1
        del self.unconfirmed[: len(self.unconfirmed) - masks.held]

    def finish(self, reason: FinishReason) -> None:
        self.output.text += self._text.flush()
        self.output.finish_reason = reason
        self.output.stop_reason = self._text.stopped_by or self._stop_token

    def take_output(self) -> Output:
        output, self.output = self.output, Output(self.index, "", [], [])
        return output


def _share_left(retracted: list[Logprobs], refusal: Refusal | None) -> float:
    """The model's probability for what will take their place, beyond that of the new tokens themselves."""
    chances = [math.exp(each.logprob) for each in retracted]
    if not retracted or refusal is Refusal.NO_ROOM:
        return 0
    if refusal is Refusal.RESPELT:
        return math.prod(chances) * math.prod(each.share for each in retracted)
    return retracted[0].share * (1 - chances[0])


def _check(request: Request, banned: list[int], vocabulary: int, context: int) -> None:
    """No value that a client chose may reach the model unchecked."""
    prompt, params = request.prompt.token_ids, request.params
    if not prompt:
        raise RequestError("the prompt is empty")
    if len(prompt) >= context:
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
    }
    for name, tokens in named.items():
        for token in tokens:
            if not 0 <= token < vocabulary:
                raise RequestError(f"{name} has the token id {token}, outside 0 to {vocabulary - 1}")


def _under_guide(request: Request, token_table: TokenTable) -> SamplingParams:
    """The guide decides where an answer may end, and nothing else ends it early or prolongs it."""
    params, guide = request.params, request.guide
    if not guide:
        return params
    if not guide.free_text:
        params = replace(params, stop=(), stop_token_ids=())
    biases = {token: bias for token, bias in params.logit_bias.items() if token not in token_table.eos_ids}
    return replace(params, min_tokens=0, ignore_eos=False, logit_bias=biases)


def _image_positions(prompt: TokenPrompt, tower: Tower | None) -> Ints | None:
    if not tower:
        raise RequestError("this model takes only text")
    if prompt.images[-1].runs[-1].stop == len(prompt.token_ids):
        raise RequestError("the prompt must go on after its last image")
    try:
        return tower.positions(prompt)
    except ValueError as error:
        raise RequestError(str(error)) from None
