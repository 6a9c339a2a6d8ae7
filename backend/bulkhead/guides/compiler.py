"""From a guide to masks and a final check.

Schemas, regexes and choices become one kind of grammar (`ir/`), which is written out for xgrammar, or for
llguidance where xgrammar could not enforce it or would be slow. EBNF and structural tags always go to xgrammar.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from bulkhead.guides.backends.base_cases import check_base_cases
from bulkhead.guides.backends.ebnf import SHORT_STRING, EbnfWriter, suits_xgrammar
from bulkhead.guides.backends.lark import write_lark
from bulkhead.guides.backends.wide_classes import guard_wide_classes
from bulkhead.guides.backends.xgrammar import XgrammarEngine, XgrammarGrammar
from bulkhead.guides.final_check import check_parts, final_check, read_schema_source
from bulkhead.guides.frontends.structural_tag import plan_structural_tag
from bulkhead.guides.frontends.text import choice_grammar, regex_grammar
from bulkhead.guides.ir.expressions import Grammar
from bulkhead.guides.matcher import CompiledGuide, Matcher
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.reasoning import ReasoningBlock, ReasoningMatcher
from bulkhead.guides.tokens import TokenMasks
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import Guide

if TYPE_CHECKING:
    from bulkhead.guides.backends.llguidance import LlguidanceEngine, LlguidanceGrammar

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
        self._llguidance: LlguidanceEngine | None = None
        if find_spec("llguidance"):
            from bulkhead.guides.backends import llguidance

            self._llguidance = llguidance.LlguidanceEngine(self.tokens)
        self._has_validator = find_spec("jsonschema") is not None
        if self._has_validator:
            self._warm_up()

    def prepare(self, guide: Guide) -> GuidePlan:
        """Check the guide and choose its engine. Raises GuideError."""
        subject = _subject(guide)
        try:
            return self._plan(guide)
        except RecursionError:
            raise GuideError(f"the {subject} is nested too deeply") from None

    def compile(self, plan: GuidePlan) -> CompiledGuide:
        """Raises GuideError."""
        engine = self._llguidance if plan.engine == "llguidance" and self._llguidance else self._xgrammar
        return _Compiled(plan, engine.compile(plan, _subject(plan.guide)), self)

    def _plan(self, guide: Guide) -> GuidePlan:
        if guide.kind == "grammar":
            if not guide.source.strip():
                raise GuideError("the grammar is empty")
            check_base_cases(guide.source)
            return GuidePlan(guide, "xgrammar", guard_wide_classes(guide.source))
        if guide.kind == "structural_tag":
            return plan_structural_tag(guide, self.tokens)
        grammar, skipped = self._grammar(guide)
        if self._llguidance and not suits_xgrammar(grammar):
            return GuidePlan(guide, "llguidance", write_lark(grammar), tuple(skipped))
        writer = EbnfWriter(grammar)
        return GuidePlan(guide, "xgrammar", writer.text, (*skipped, *writer.relaxed))

    def _grammar(self, guide: Guide) -> tuple[Grammar, list[str]]:
        if guide.kind == "regex":
            return regex_grammar(guide.source)
        if guide.kind == "choice":
            return choice_grammar(guide.source), []
        if not self._has_validator:
            raise GuideError("a schema cannot be served without the package jsonschema")
        from bulkhead.guides.frontends.schema.builder import Layout
        from bulkhead.guides.frontends.schema.grammar import schema_grammar

        # Where any key may be written, a model that is refused a declared key out of order would misspell it instead.
        closed = guide.disable_additional_properties
        layout = Layout(guide.any_whitespace, closed, shuffled=not closed and self._llguidance is not None)
        return schema_grammar(read_schema_source(guide), layout)

    def _warm_up(self) -> None:
        """Fill xgrammar's rule cache with the masks inside strings, each of which is a walk over the vocabulary."""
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
    def __init__(self, plan: GuidePlan, grammar: "XgrammarGrammar | LlguidanceGrammar", compiler: Compiler) -> None:
        self._plan, self._grammar, self._compiler, self._tokens = plan, grammar, compiler, compiler.tokens
        reasoning = plan.guide.reasoning
        self._block = ReasoningBlock(plan.guide, reasoning, self._tokens, grammar.matcher) if reasoning else None

    def matcher(self) -> Matcher:
        return ReasoningMatcher(self._block) if self._block else self._grammar.matcher()

    def validate(self, tokens: Sequence[int]) -> None:
        answer, guide = self._block.answer(tokens) if self._block else tokens, self._plan.guide
        if guide.kind != "structural_tag":
            self._check(self._tokens.join(answer))
        if guide.kind in ("grammar", "structural_tag") and isinstance(self._grammar, XgrammarGrammar):
            captures = self._grammar.parse(answer)
            if captures is None:
                raise GuideError(f"the answer does not match the {_subject(guide)}")
            check_parts(self._plan, captures)
        if guide.reserved:
            self._check_reserved(answer, *guide.reserved)

    def size(self) -> int:
        return self._grammar.size() + 4 * len(self._plan.guide.source) + len(self._plan.grammar)

    def _check_reserved(self, answer: Sequence[int], opening: str, tag: str) -> None:
        if not self._tokens.tokenizer.decode(list(answer), skip_special_tokens=False).startswith(opening):
            return
        calls = replace(self._plan.guide, source=tag, reasoning=None, reserved=None)
        try:
            self._compiler.compile(self._compiler.prepare(calls)).validate(answer)
        except GuideError as error:
            raise GuideError(f"the answer starts like a tool call, but is not a valid one: {error.reason}") from None

    @cached_property
    def _check(self) -> Callable[[bytes], None]:
        return final_check(self._plan)
