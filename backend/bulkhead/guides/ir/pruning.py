"""Removes the rules that can never be finished, so that no mask leads into a dead end."""

import math
from collections.abc import Collection

from bulkhead.guides.ir.expressions import (
    NOTHING,
    Expr,
    Grammar,
    Lexeme,
    Quoted,
    Rule,
    map_parts,
    walk,
)
from bulkhead.guides.ir.lengths import Lengths


def unfinishable(rules: dict[str, Expr]) -> set[str]:
    lengths = Lengths(rules, of_lexeme=lambda _: 0)  # each has a text, and searching for its shortest would be slow
    return {name for name in rules if lengths.of(Rule(name)) == math.inf}


def without_lexemes(grammar: Grammar, lexemes: Collection[Expr]) -> Grammar:
    """Its root is NOTHING if it cannot do without them."""

    def drop(expr: Expr) -> Expr:
        return NOTHING if isinstance(expr, Lexeme | Quoted) and expr in lexemes else map_parts(expr, drop)

    rules = {name: drop(body) for name, body in grammar.rules.items()}
    return pruned(Grammar(drop(grammar.root), rules, grammar.origins), unfinishable(rules))


def pruned(grammar: Grammar, dead: set[str]) -> Grammar:
    """Without the `dead` rules, and without those that only they use."""
    if not dead:
        return grammar
    reached: dict[str, None] = {}
    pending: list[str] = []

    def prune(expr: Expr) -> Expr:
        return NOTHING if isinstance(expr, Rule) and expr.name in dead else map_parts(expr, prune)

    def keep(expr: Expr) -> Expr:
        expr = prune(expr)
        for part in walk(expr):
            if isinstance(part, Rule) and part.name not in reached:
                reached[part.name] = None
                pending.append(part.name)
        return expr

    root = keep(grammar.root)
    return Grammar(root, {name: keep(grammar.rules[name]) for name in pending}, grammar.origins)
