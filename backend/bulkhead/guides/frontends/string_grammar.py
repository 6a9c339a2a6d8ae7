"""The strings that a schema's `x-grammar` allows: those that a regex or a Lark grammar matches in full."""

import copy
import graphlib
import re
from itertools import islice
from typing import Any

from lark import Tree
from lark.exceptions import LarkError
from lark.load_grammar import GrammarBuilder, PrepareLiterals, TerminalTreeToPattern, stdlib_loader

from bulkhead.guides.frontends.text import regex_grammar
from bulkhead.guides.ir.automata import Predicate
from bulkhead.guides.ir.context_free import ContextFree
from bulkhead.guides.ir.expressions import (
    NOTHING,
    UNICODE,
    Chars,
    Expr,
    Grammar,
    Lexeme,
    Not,
    Ranges,
    Rule,
    Text,
    Words,
    alt,
    chars,
    map_parts,
    merge,
    ranges_of,
    repeat,
    seq,
    walk,
)
from bulkhead.guides.ir.memo import memoised
from bulkhead.guides.ir.parser import Parser
from bulkhead.guides.ir.pruning import pruned, unfinishable
from bulkhead.guides.ir.regex import MAX_COUNT
from bulkhead_render.errors import GuideError
from bulkhead_render.inputs import shown

_MAX_INLINED = 5000
"""Rules that would make an expression of more parts than this stay rules."""
_LAZY_TERMINALS = r"""
%override ESCAPED_STRING: /"(?:[^"\\\n]|\\.)*"/
%override C_COMMENT: /\/\*(?:[^*]|\*+[^*\/])*\*+\//
"""
"""Lark's own end at their first match, which a language cannot say."""
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


@memoised(64)
def string_language(syntax: str, definition: str) -> Expr:
    """Raises GuideError."""
    definition = definition.removeprefix("\ufeff")
    if syntax == "regex":
        return _regex(definition)
    try:
        return _language(_read_lark(definition.replace("\r\n", "\n")))
    except (LarkError, AssertionError, re.error) as error:
        raise GuideError(f"invalid Lark grammar: {' '.join(str(error).split()):.300}") from None


def _regex(source: str) -> Expr:
    grammar, relaxed = regex_grammar(source)
    if relaxed:
        raise GuideError(f"{relaxed[0]} {shown(source)} cannot be enforced")
    assert isinstance(grammar.root, Lexeme)
    return grammar.root.item


class _Builder(GrammarBuilder):
    def do_import(self, dotted_path: tuple[str, ...], base_path: Any, *args: Any, **kwargs: Any) -> None:
        """Lark would look for any other name among the server's files."""
        if dotted_path != ("common",) or base_path is not None:
            raise GuideError(f"a Lark grammar can import only from common, not from {shown('.'.join(dotted_path))}")
        super().do_import(dotted_path, None, *args, **kwargs)


def _common(base_path: Any, name: str) -> tuple[Any, str]:
    path, text = stdlib_loader(base_path, name)
    return path, text + _LAZY_TERMINALS


def _read_lark(source: str) -> Grammar:
    builder = _Builder(import_paths=[_common])
    builder.load_grammar(source)
    parsed = builder.build()
    terminals = {name: _terminal(tree) for name, (tree, _) in parsed.term_defs if tree}
    gap = repeat(alt(*(terminals[name] for name in parsed.ignore)))

    def read(node: Any) -> Expr:
        if not isinstance(node, Tree):
            if node.is_term and node.name not in terminals:
                raise GuideError(f"the Lark terminal {node.name} has no definition")
            return seq(gap, terminals[node.name]) if node.is_term else Rule(node.name)
        children: list[Any] = node.children
        match node.data, children:
            case "expansions", options:
                return alt(*map(read, options))
            case "expansion", items:
                return seq(*map(read, items))
            case "alias" | "value", [item, *_]:
                return read(item)
            case "maybe", [item]:
                return repeat(read(item), 0, 1)
            case "expr", [item, operator, *counts]:
                low, high = _REPEATS.get(operator) or (int(counts[0]), int(counts[-1]))
                if not 0 <= low <= (high or low) <= MAX_COUNT:
                    raise GuideError(f"a Lark repetition must lie between 0 and {MAX_COUNT}, not {low}..{high}")
                return repeat(read(item), low, high)
            case "literal" | "range", _:
                return seq(gap, _terminal(node))
        raise GuideError("a Lark grammar's templates are not supported")

    rules = {str(name): read(tree) for name, _, tree, _ in parsed.rule_defs}
    if not rules:
        raise GuideError("the Lark grammar has no rule")
    return Grammar(seq(Rule("start" if "start" in rules else next(iter(rules))), gap), rules)


def _terminal(tree: Tree) -> Expr:
    pattern = TerminalTreeToPattern().transform(PrepareLiterals().transform(copy.deepcopy(tree)))
    return Lexeme(_regex(pattern.to_regexp()))


def _language(grammar: Grammar) -> Expr:
    """A regular expression if the rules can be written out, since the engines can then follow it by themselves."""
    grammar = pruned(grammar, unfinishable(grammar.rules))
    if grammar.root is NOTHING:
        raise GuideError("no text matches the Lark grammar")
    if (inlined := _inlined(grammar)) is not None:
        return inlined
    parser = Parser(grammar)
    return ContextFree(parser, parser.start, repeat(chars(_alphabet(grammar))))


def _inlined(grammar: Grammar) -> Expr | None:
    """None if a rule is recursive, or if writing the rules out would take too much."""
    uses = {name: [part.name for part in walk(body) if isinstance(part, Rule)] for name, body in grammar.rules.items()}
    bodies: dict[str, Expr] = {}

    def inline(expr: Expr) -> Expr:
        if isinstance(expr, Rule):
            return bodies[expr.name]
        return expr.item if isinstance(expr, Lexeme) else map_parts(expr, inline)

    try:
        order = list(graphlib.TopologicalSorter(uses).static_order())
    except graphlib.CycleError:
        return None
    for name in order:
        bodies[name] = inline(grammar.rules[name])
        if next(islice(walk(bodies[name]), _MAX_INLINED, None), None):
            return None
    return inline(grammar.root)


def _alphabet(grammar: Grammar) -> Ranges:
    """At least the characters that its texts can hold."""
    parts = (part for body in (grammar.root, *grammar.rules.values()) for part in walk(body))
    ranges: list[tuple[int, int]] = []
    for terminal in {part.item for part in parts if isinstance(part, Lexeme)}:
        for part in walk(terminal):
            match part:
                case Text(text):
                    ranges += ranges_of(text)
                case Words(texts):
                    ranges += ranges_of("".join(texts))
                case Chars(own):
                    ranges += own
                case Not() | Predicate():
                    return UNICODE
    return merge(ranges)
