"""Removes the rules that can never be finished, so that no mask leads into a dead end."""

from collections.abc import Collection

from bulkhead.guides.ir.expressions import (
    NOTHING,
    Alt,
    Expr,
    Grammar,
    Quoted,
    Repeat,
    Rule,
    Seq,
    Shuffle,
    Wrapper,
    map_parts,
    walk,
)


def unfinishable(rules: dict[str, Expr]) -> set[str]:
    users: dict[str, list[str]] = {name: [] for name in rules}
    for name, expr in rules.items():
        for part in walk(expr):
            if isinstance(part, Rule):
                users[part.name].append(name)
    dead, pending = set(rules), list(rules)
    while pending:
        if (name := pending.pop()) in dead and _can_finish(rules[name], dead):
            dead.remove(name)
            pending += users[name]
    return dead


def _can_finish(expr: Expr, dead: set[str]) -> bool:
    match expr:
        case Rule(name):
            return name not in dead
        case Seq(items):
            return all(_can_finish(item, dead) for item in items)
        case Alt(items):
            return any(_can_finish(item, dead) for item in items)
        case Repeat(item, low, _):
            return not low or _can_finish(item, dead)
        case Wrapper(item):
            return _can_finish(item, dead)
        case Shuffle(required, optional, other):
            return _can_finish(Seq(required) if required else Alt((*optional, other)), dead)
    return True


def without_lexemes(grammar: Grammar, lexemes: Collection[Expr]) -> Grammar:
    """Its root is NOTHING if it cannot do without them."""

    def drop(expr: Expr) -> Expr:
        return NOTHING if isinstance(expr, Quoted) and expr in lexemes else map_parts(expr, drop)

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
