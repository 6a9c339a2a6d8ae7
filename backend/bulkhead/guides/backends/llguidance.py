"""llguidance behind the matcher interface."""

import codecs
from collections.abc import Sequence

import llguidance

from bulkhead.guides.matcher import Captures, Mask, has
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.tokens import MARK, TokenMasks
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
        visible = tokens.ordinary.copy()
        visible[list(tokens.specials.keys() - tokens.eos_ids)] = True
        self.tokens = [tokens.text_of(id) if visible[id] else b"\xff<%d>" % id for id in range(tokens.size)]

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
        return LlguidanceGrammar(start, self._tokens, plan)


class LlguidanceGrammar:
    def __init__(self, start: llguidance.LLMatcher, tokens: TokenMasks, plan: GuidePlan) -> None:
        self.start = start
        self.tokens = tokens
        self.usable = tokens.usable(plan.special_ids)
        self.has_markers = bool(plan.special_ids)
        self._length = len(plan.grammar)

    def matcher(self) -> "LlguidanceMatcher":
        return LlguidanceMatcher(self)

    def size(self) -> int:
        return 100_000 + 50 * self._length

    def parse(self, tokens: Sequence[int], whole: bool) -> Captures | None:
        """None if `tokens` are not an answer or, unless `whole`, the start of one."""
        native = self.start.deep_copy()
        are_usable = all(has(self.usable, token) for token in tokens)
        if not are_usable or native.try_consume_tokens(list(tokens)) < len(tokens):
            return None
        return native.get_captures() if native.is_accepting() or not whole else None


class LlguidanceMatcher:
    """llguidance keeps its last mask under the lexer's state and the number of its parser's row, also past a rollback.

    So after `"a":` is taken back and `"b":` is written, it would give the mask for the value of "a" again.
    """

    def __init__(self, grammar: LlguidanceGrammar) -> None:
        self._grammar = grammar
        self._native = grammar.start.deep_copy()
        self._tokens: list[int] = []
        self._masked: list[int] = []
        """The mask that llguidance keeps is for some start of these tokens."""
        self._shared = 0
        """How many first tokens the two lists have in common."""

    def accept(self, token: int) -> bool:
        # `consume_token` would leave the matcher dead after a token that it refuses.
        accepted = has(self._grammar.usable, token) and self._native.try_consume_tokens([token]) == 1
        self._check()
        if accepted:
            if self._shared == len(self._tokens) < len(self._masked) and self._masked[self._shared] == token:
                self._shared += 1
            self._tokens.append(token)
        return accepted

    def rollback(self, count: int) -> None:
        self._native.rollback(count)
        self._check()
        del self._tokens[len(self._tokens) - count :]
        self._shared = min(self._shared, len(self._tokens))

    def fill_mask(self, mask: Mask) -> None:
        if self._shared < len(self._tokens):
            if self._shared < len(self._masked):
                self._replace_kept_mask(mask)
            self._masked[self._shared :] = self._tokens[self._shared :]
            self._shared = len(self._tokens)
        self._native.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        self._check()
        mask &= self._grammar.usable
        if self._native.is_accepting():
            mask |= self._grammar.tokens.eos_mask

    def forced_text(self) -> str:
        try:
            text = codecs.utf_8_decode(self._native.compute_ff_bytes())[0]
        except UnicodeDecodeError:  # the answer so far ends inside a character
            return ""
        return text.partition(MARK)[0] if self._grammar.has_markers else text

    def _replace_kept_mask(self, scratch: Mask) -> None:
        """By one from before the tokens parted. llguidance keeps none where text is forced, so not from there."""
        length = self._shared
        self._native.rollback(len(self._tokens) - length)
        while length and self._native.compute_ff_bytes():
            self._native.rollback(1)
            length -= 1
        if length:
            self._native.unsafe_compute_mask_ptr(scratch.ctypes.data, scratch.nbytes)
        else:
            self._native = self._grammar.start.deep_copy()
        self._native.try_consume_tokens(self._tokens[length:])

    def _check(self) -> None:
        if self._native.is_error():
            raise GuideError(f"the guide is too complex to follow: {_reason(self._native)}")
