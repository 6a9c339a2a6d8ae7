"""Chooses the grammar engine for a guide, and writes its grammar.

Schemas, regexes, choices and most structural tags become one kind of grammar (`ir/`). That is written out for xgrammar,
or for llguidance where xgrammar could not enforce it or would be slow. What neither can enforce is left to our parser.
"""

import json
import re
from dataclasses import replace
from typing import NamedTuple

from bulkhead.guides.backends.ebnf import EbnfWriter, suits_xgrammar
from bulkhead.guides.backends.gbnf import client_gbnf
from bulkhead.guides.backends.greedy_lexer import suits_greedy_lexer
from bulkhead.guides.backends.lark import NO_FORCING, write_lark
from bulkhead.guides.final_check import read_schema_source
from bulkhead.guides.frontends.schema.builder import LEADING_GAP, Layout
from bulkhead.guides.frontends.schema.grammar import schema_grammar
from bulkhead.guides.frontends.structural_tag import Embedded, Tag, read_tag
from bulkhead.guides.frontends.tag_grammar import tag_grammar
from bulkhead.guides.frontends.text import after_leading_space, choice_grammar, regex_grammar
from bulkhead.guides.ir.expressions import Grammar, seq
from bulkhead.guides.ir.widening import widened
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.tokens import TokenMasks
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import ENDS_AT_REPEAT, Guide

_LARK_RULE = re.compile(r"^[ \t]*[?!]?([a-z_][\w-]*)(?:\.-?\d+|\[.*\])?[ \t]*:", re.MULTILINE)


class Source(NamedTuple):
    """A guide as its frontend read it."""

    grammar: Grammar | None
    checked_at_end: tuple[str, ...] = ()
    tag: Tag | None = None


def read_guide(guide: Guide, tokens: TokenMasks) -> Source:
    if guide.kind == "grammar":
        return Source(None)
    if guide.kind == "structural_tag":
        tag = read_tag(guide, tokens)
        return Source(tag_grammar(tag), tag.checked_at_end, tag)
    if guide.is_json:
        grammar, skipped = _schema(guide)
    else:
        grammar, skipped = regex_grammar(guide.source) if guide.kind == "regex" else (choice_grammar(guide.source), [])
    return Source(after_leading_space(grammar) if guide.leading_space else grammar, tuple(skipped))


def plan_guide(guide: Guide, source: Source) -> GuidePlan:
    grammar, tag = source.grammar, source.tag
    plan = GuidePlan(guide, "xgrammar", "", source.checked_at_end)
    if tag:
        plan = replace(plan, special_ids=tag.special_ids, parts=tag.parts)
    if not grammar:
        return _for_xgrammar_tag(plan, tag, can_parse=False) if tag else _client_grammar(plan)
    wide, loose = widened(grammar, keep_shuffles=True)
    prefers_llguidance = bool(tag.parts) and suits_greedy_lexer(grammar) if tag else not suits_xgrammar(wide)
    if prefers_llguidance:
        return replace(plan, engine="llguidance", grammar=write_lark(wide), needs_parser=guide.closes or bool(loose))
    if tag:
        return _for_xgrammar_tag(plan, tag, can_parse=True)
    text, loose_parts = _ebnf(grammar, None)
    return replace(plan, grammar=text, needs_parser=guide.closes or bool(loose_parts))


def _schema(guide: Guide) -> tuple[Grammar, list[str]]:
    layout = Layout(guide.disable_additional_properties, listed_keys=guide.listed_keys)
    grammar, skipped = schema_grammar(read_schema_source(guide), layout)
    return replace(grammar, root=seq(LEADING_GAP, grammar.root)), skipped


def _ebnf(grammar: Grammar, capture: str | None) -> tuple[str, list[str]]:
    """With what it does not enforce."""
    wide, loose = widened(grammar, keep_shuffles=False)
    writer = EbnfWriter(wide, capture)
    return writer.text, [*(grammar.origins.get(part, "repeated keys") for part in loose), *writer.relaxed]


def _for_xgrammar_tag(plan: GuidePlan, tag: Tag, can_parse: bool) -> GuidePlan:
    unenforced: list[str] = []

    def write(part: Embedded) -> str:
        text, loose = _ebnf(part.grammar, part.capture)
        if loose and part.capture is None and not can_parse:
            raise GuideError(f"in {part.place}: {loose[0]} cannot be enforced here")
        unenforced.extend(f"{origin} in {part.place}" for origin in loose)
        return text

    grammar = json.dumps({"type": "structural_tag", "format": tag.format}, ensure_ascii=False, default=write)
    if can_parse:
        needs_parser = plan.guide.closes or bool(unenforced) or ENDS_AT_REPEAT in grammar
        return replace(plan, grammar=grammar, needs_parser=needs_parser)
    return replace(plan, grammar=grammar, checked_at_end=(*plan.checked_at_end, *unenforced))


def _client_grammar(plan: GuidePlan) -> GuidePlan:
    source = plan.guide.source
    if not source.strip():
        raise GuideError("the grammar is empty")
    if not plan.guide.is_lark:
        return replace(plan, grammar=client_gbnf(source, plan.guide.leading_space))
    rules = _LARK_RULE.findall(source)
    start = f"start: {rules[0]}" if rules and "start" not in rules else ""
    grammar = f"{source}\n{start}\n"
    if plan.guide.leading_space:
        grammar = f'start: " " answer\nanswer: %lark {{\n{grammar}}}\n'
    return replace(plan, engine="llguidance", grammar=f"{grammar}{NO_FORCING}\n")
