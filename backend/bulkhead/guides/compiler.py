"""From a guide to matchers and a final check."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np

from bulkhead.guides.backends.ebnf import SHORT_STRING
from bulkhead.guides.backends.llguidance import LlguidanceEngine, LlguidanceGrammar
from bulkhead.guides.backends.xgrammar import XgrammarEngine, XgrammarGrammar
from bulkhead.guides.final_check import Check, check_parts, final_check
from bulkhead.guides.frontends.string_grammar import string_language
from bulkhead.guides.ir.expressions import NOTHING, Expr, Grammar, Lexeme, Quoted, walk
from bulkhead.guides.ir.lengths import Lengths
from bulkhead.guides.ir.lookahead import Lookahead
from bulkhead.guides.ir.memo import forget_all
from bulkhead.guides.ir.parser import Parser
from bulkhead.guides.ir.predicates import quotes_input
from bulkhead.guides.ir.pruning import without_lexemes
from bulkhead.guides.ir.regex import translate
from bulkhead.guides.ir.shortest import Search, shortest
from bulkhead.guides.ir.widening import widened
from bulkhead.guides.matcher import CompiledGuide, Matcher
from bulkhead.guides.parsed_matcher import ExactMatcher
from bulkhead.guides.places.cursor import Cursor
from bulkhead.guides.places.outline import Outline
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.planning import plan_guide, read_guide
from bulkhead.guides.reasoning import ReasoningBlock, ReasoningMatcher
from bulkhead.guides.tokens import TokenMasks
from bulkhead.guides.values.conversion import load_languages
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import Guide

_SUBJECTS = {
    "json_schema": "schema",
    "json_object": "schema",
    "choice": "choice list",
    "structural_tag": "structural tag",
}


def _subject(guide: Guide) -> str:
    return _SUBJECTS.get(guide.kind, guide.kind)


class Compiler:
    """Does all its one-time work when built and runs no thread, so that a process can build it and then fork."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = TokenMasks(vocabulary)
        self._xgrammar = XgrammarEngine(self.tokens)
        self._llguidance = LlguidanceEngine(self.tokens)
        self._read = lru_cache(1)(partial(read_guide, tokens=self.tokens))
        self._scope = b""
        self._warm_up()
        load_languages()

    def prepare(self, guide: Guide) -> GuidePlan:
        """Check the guide and choose its grammar engine. Raises GuideError."""
        self._enter(guide.scope)
        subject = _subject(guide)
        try:
            return plan_guide(guide, self._read(guide))
        except RecursionError:
            raise GuideError(f"the {subject} is nested too deeply") from None

    def compile(self, plan: GuidePlan) -> CompiledGuide:
        """Raises GuideError."""
        self._enter(plan.guide.scope)
        engine = self._llguidance if plan.engine == "llguidance" else self._xgrammar
        # A plan passes between processes, which our grammars cannot, so the guide is read again.
        exact = self._read(plan.guide).grammar if plan.needs_parser else None
        return _Compiled(plan, engine.compile(plan, _subject(plan.guide)), exact, self)

    def _enter(self, scope: bytes) -> None:
        if scope != self._scope:
            self._scope = scope
            forget_all()

    def _warm_up(self) -> None:
        """Fill xgrammar's rule cache with the masks inside strings, each of which is a walk over the vocabulary."""
        string_language("lark", "start: INT\n%import common.INT")  # Lark builds its own parser at its first use
        for in_schema in (False, True):  # each of these classes is a scan of all of Unicode, of 40 ms
            translate(r"\d\D\w\W\s\S.", in_schema=in_schema)
        mask = np.empty_like(self.tokens.ordinary_mask)
        for bounds, length in (({}, 1), ({"maxLength": SHORT_STRING}, SHORT_STRING)):
            schema = {"properties": {"a": {"type": "string", **bounds}}, "required": ["a"]}
            compiled = self.compile(self.prepare(Guide("json_schema", json.dumps(schema))))
            matcher = compiled.matcher()
            tokens = [self.tokens.by_piece.get(bytes([byte]), -1) for byte in b'{"a": "%s"}' % (b"a" * length)]
            for token in tokens:
                matcher.fill_mask(mask)
                if not matcher.accept(token):
                    return
            compiled.validate(tokens)


class _Compiled:
    def __init__(
        self, plan: GuidePlan, native: XgrammarGrammar | LlguidanceGrammar, exact: Grammar | None, compiler: Compiler
    ) -> None:
        self._plan, self._native, self._exact, self._compiler = plan, native, exact, compiler
        self._tokens = compiler.tokens
        self.is_one_value = plan.guide.is_json or plan.guide.kind == "choice"
        self._loose = _loose_lexemes(exact, plan) if exact else set()
        self._lengths = Lengths(exact.rules) if exact and plan.guide.closes else None
        reasoning = plan.guide.reasoning
        self._block = ReasoningBlock(plan.guide, reasoning, self._tokens, native.matcher) if reasoning else None

    @cached_property
    def cursor(self) -> Cursor:
        return Cursor(Outline(self._plan.guide))

    def matcher(self, sources: Sequence[str] | None = None) -> Matcher:
        new_inner = partial(self._inner_matcher, sources)
        return ReasoningMatcher(self._block, new_inner) if self._block else new_inner()

    def validate(self, tokens: Sequence[int], sources: Sequence[str] | None = None, whole: bool = True) -> None:
        answer, guide = self._block.answer(tokens, self._native.matcher) if self._block else tokens, self._plan.guide
        if guide.kind != "structural_tag":
            self._check(self._tokens.join(answer), sources)
        if guide.kind in ("grammar", "structural_tag"):
            if (captures := self._native.parse(answer, whole)) is None:
                raise GuideError(f"the answer does not match the {_subject(guide)}")
            check_parts(self._plan, captures, sources, self._tokens.unmarked)
        if guide.reserved:
            self._check_reserved(answer, sources, *guide.reserved)

    def size(self) -> int:
        copies = 100 if self._exact else 4
        return self._native.size() + copies * len(self._plan.guide.source) + len(self._plan.grammar)

    def _inner_matcher(self, sources: Sequence[str] | None) -> Matcher:
        if not self._exact:
            return self._native.matcher()
        parser, lengths = Parser(self._exact, sources), self._lengths
        quotations = filter(quotes_input, self._loose)
        if unfit := {part for part in quotations if shortest(parser.language(part)) is Search.EMPTY}:
            # Or the model could write a key for which there is no value.
            if (possible := without_lexemes(self._exact, unfit)).root is NOTHING:
                where = sorted(possible.origins[part].rpartition(" at ")[2] for part in unfit)
                raise GuideError(f"no span of the input fits the x-quote string at {' or '.join(where[:5])}")
            parser, lengths = Parser(possible, sources), lengths and Lengths(possible.rules)
        return ExactMatcher(self._native.matcher(), parser, Lookahead(parser, self._loose, lengths), self._tokens)

    def _check_reserved(
        self, answer: Sequence[int], sources: Sequence[str] | None, openings: str | tuple[str, ...], tag: str
    ) -> None:
        if not self._tokens.tokenizer.decode(list(answer), skip_special_tokens=False).startswith(openings):
            return
        calls = replace(self._plan.guide, source=tag, reasoning=None, reserved=None)
        try:
            self._compiler.compile(self._compiler.prepare(calls)).validate(answer, sources)
        except GuideError as error:
            raise GuideError(f"the answer starts like a tool call, but is not a valid one: {error.reason}") from None

    @cached_property
    def _check(self) -> Check:
        return final_check(self._plan)


def _loose_lexemes(grammar: Grammar, plan: GuidePlan) -> set[Expr]:
    """Those that the grammar engine may not enforce in full."""
    if plan.engine == "llguidance":
        return set(widened(grammar, keep_shuffles=True)[1])
    parts = (part for body in (grammar.root, *grammar.rules.values()) for part in walk(body))
    return {part for part in parts if isinstance(part, Lexeme | Quoted)}
