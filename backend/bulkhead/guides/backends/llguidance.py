"""llguidance behind the matcher interface."""

import codecs

import llguidance

from bulkhead.guides.matcher import Mask, has
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.tokens import TokenMasks
from bulkhead_render.errors import GuideError

_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=2_000_000,
    step_max_items=500_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class _Vocabulary:
    """What llguidance reads from a tokenizer. A first byte of 0xff hides a token from every grammar."""

    bos_token_id = None

    def __init__(self, tokens: TokenMasks) -> None:
        self.eos_token_id = tokens.eos_ids[0]
        self.tokens = [piece if tokens.ordinary[id] else b"\xff<%d>" % id for id, piece in enumerate(tokens.pieces)]

    def __call__(self, text: str) -> list[int]:
        return []


def _reason(native: llguidance.LLMatcher) -> str:
    return native.get_error().partition("\n")[0][:300]


class LlguidanceEngine:
    def __init__(self, tokens: TokenMasks) -> None:
        self._tokens = tokens
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Vocabulary(tokens)), eos_token=list(tokens.eos_ids)
        )

    def compile(self, plan: GuidePlan, subject: str) -> "LlguidanceGrammar":
        grammar = llguidance.LLMatcher.grammar_from_lark(plan.grammar)
        start = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if start.is_error():
            raise GuideError(f"the {subject} cannot be compiled: {_reason(start)}")
        return LlguidanceGrammar(start, self._tokens, len(plan.grammar))


class LlguidanceGrammar:
    def __init__(self, start: llguidance.LLMatcher, tokens: TokenMasks, length: int) -> None:
        self._start = start
        self._tokens = tokens
        self._length = length

    def matcher(self) -> "LlguidanceMatcher":
        return LlguidanceMatcher(self._start.deep_copy(), self._tokens)

    def size(self) -> int:
        return 100_000 + 50 * self._length


class LlguidanceMatcher:
    def __init__(self, native: llguidance.LLMatcher, tokens: TokenMasks) -> None:
        self._native = native
        self._tokens = tokens

    def accept(self, token: int) -> bool:
        # `consume_token` would leave the matcher dead after a token that it refuses.
        accepted = has(self._tokens.ordinary_mask, token) and self._native.try_consume_tokens([token]) == 1
        self._check()
        return accepted

    def rollback(self, count: int) -> None:
        self._native.rollback(count)
        self._check()

    def fill_mask(self, mask: Mask) -> None:
        self._native.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self._check()
        mask &= self._tokens.ordinary_mask
        if self._native.is_accepting():
            mask |= self._tokens.eos_mask

    def forced_text(self) -> str:
        try:
            return codecs.utf_8_decode(self._native.compute_ff_bytes())[0]
        except UnicodeDecodeError:  # the answer so far ends inside a character
            return ""

    def _check(self) -> None:
        if self._native.is_error():
            raise GuideError(f"the guide is too complex to follow: {_reason(self._native)}")
