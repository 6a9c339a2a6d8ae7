"""xgrammar behind the matcher interface."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import xgrammar
from cachetools import LRUCache

from bulkhead.guides.matcher import Captures, Mask, has
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.tokens import MARK, TokenMasks
from bulkhead_render.errors import GuideError

RULE_CACHE_BYTES = 64 << 20
"""xgrammar shares the masks of equal rules between grammars, which is what makes a new schema's strings cheap."""
_SCOPES, _SCOPE_CACHE_BYTES = 16, 8 << 20
_BOUNDED_STRING = re.compile(r"string_\d+_\d+ ::=")

_SOURCE_LOCATION = re.compile(r"\[\d\d:\d\d:\d\d\] *|\S+\.(?:cc|h):\d+: *|Check failed: \(.*?\) is false: *")


def native_reason(error: Exception) -> str:
    return " ".join(_SOURCE_LOCATION.sub("", str(error)).split())[:500]


@contextmanager
def _quiet() -> Iterator[None]:
    """xgrammar writes warnings about a client's grammar straight to the standard error."""
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)


class XgrammarEngine:
    def __init__(self, tokens: TokenMasks) -> None:
        self._tokens = tokens
        pieces = list(map(tokens.text_of, range(tokens.size)))
        self._info = xgrammar.TokenizerInfo(pieces, vocab_size=tokens.size, stop_token_ids=list(tokens.eos_ids))
        self._shared = self._new_compiler(RULE_CACHE_BYTES)
        self._by_scope: LRUCache[bytes, xgrammar.GrammarCompiler] = LRUCache(_SCOPES)

    def compile(self, plan: GuidePlan, subject: str) -> "XgrammarGrammar":
        tokens = self._tokens
        tagged = plan.guide.kind == "structural_tag"
        compiler = self._compiler_for(plan)
        build = compiler.compile_structural_tag if tagged else compiler.compile_grammar
        try:
            with _quiet():
                compiled = build(plan.grammar)
        except Exception as error:  # the bindings raise several unrelated types
            raise GuideError(f"invalid {subject}: {tokens.unmarked(native_reason(error))}") from None
        return XgrammarGrammar(compiled, tokens, tokens.usable(plan.special_ids), bool(plan.special_ids))

    def _compiler_for(self, plan: GuidePlan) -> xgrammar.GrammarCompiler:
        """A cache of its own costs a scope 5 ms. Strings with a `maxLength` would cost it 250 ms, so those share."""
        if not (scope := plan.guide.scope) or _BOUNDED_STRING.search(plan.grammar):
            return self._shared
        if scope not in self._by_scope:
            self._by_scope[scope] = self._new_compiler(_SCOPE_CACHE_BYTES)
        return self._by_scope[scope]

    def _new_compiler(self, cache_bytes: int) -> xgrammar.GrammarCompiler:
        return xgrammar.GrammarCompiler(
            self._info, max_threads=1, cache_limit_bytes=cache_bytes, enable_dynamic_compilation=True
        )


class XgrammarGrammar:
    def __init__(self, compiled: xgrammar.CompiledGrammar, tokens: TokenMasks, usable: Mask, has_markers: bool) -> None:
        self.compiled = compiled
        self.tokens = tokens
        self.usable = usable
        self.has_markers = has_markers

    def matcher(self) -> "XgrammarMatcher":
        return XgrammarMatcher(self)

    def size(self) -> int:
        # Masks are built on first use, so leave room for those to come.
        return self.compiled.memory_size_bytes + 32 * self.usable.nbytes

    def parse(self, tokens: Sequence[int], whole: bool) -> Captures | None:
        """None if `tokens` are not an answer or, unless `whole`, the start of one."""
        native = xgrammar.GrammarMatcher(self.compiled)
        accepted = all(has(self.usable, token) and native.accept_token(token) for token in tokens)
        return native.get_captures() if accepted and (native.is_completed() or not whole) else None


class XgrammarMatcher:
    def __init__(self, grammar: XgrammarGrammar) -> None:
        self._grammar = grammar
        self._native = xgrammar.GrammarMatcher(grammar.compiled)

    def accept(self, token: int) -> bool:
        try:
            return has(self._grammar.usable, token) and self._native.accept_token(token)
        except RuntimeError as error:
            raise GuideError(f"the grammar engine failed on token {token}: {native_reason(error)}") from None

    def rollback(self, count: int) -> None:
        self._native.rollback(count)

    def fill_mask(self, mask: Mask) -> None:
        try:
            self._native.fill_next_token_bitmask(mask)
        except RuntimeError as error:
            raise GuideError(f"the grammar engine failed on a mask: {native_reason(error)}") from None
        # xgrammar also allows a stop token wherever its bytes would fit as text.
        mask &= self._grammar.usable
        if self._native.is_completed():
            mask |= self._grammar.tokens.eos_mask

    def forced_text(self) -> str:
        try:
            text = self._native.find_jump_forward_string()
        except UnicodeDecodeError as error:  # the forced bytes begin or end inside a character
            text = error.object[: error.start].decode()
        return text.partition(MARK)[0] if self._grammar.has_markers else text
