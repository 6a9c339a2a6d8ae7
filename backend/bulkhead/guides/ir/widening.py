"""The nearest grammar that an engine can be given. It allows more, and the parser refuses the rest."""

from bulkhead.guides.ir.automata import Predicate
from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Boundary,
    Capture,
    Distinct,
    Expr,
    Grammar,
    Lexeme,
    Not,
    Quoted,
    Rule,
    Shuffle,
    Wrapper,
    alt,
    in_any_order,
    map_parts,
    walk,
)
from bulkhead.guides.ir.memo import memoised


def widened(grammar: Grammar, keep_shuffles: bool) -> tuple[Grammar, list[Expr]]:
    """With the parts of `grammar` that it does not enforce."""
    rules, origins, loose = dict(grammar.rules), dict(grammar.origins), dict[Expr, None]()

    def widen(expr: Expr) -> Expr:
        if isinstance(expr, Lexeme | Quoted):
            if (wider := _widened_lexeme(expr)) != expr:
                loose[expr] = None
                origins.setdefault(wider, origins.get(expr, "regex"))
            return wider
        if isinstance(expr, Distinct) or (isinstance(expr, Shuffle) and not keep_shuffles):
            loose[expr] = None
        if isinstance(expr, Wrapper) and not isinstance(expr, Capture):
            return widen(expr.item)
        if isinstance(expr, Shuffle) and not keep_shuffles:
            if (movable := widen(alt(*expr.optional, *expr.required))) is not NOTHING:
                rules[name := f"members{len(rules)}"] = movable
                movable = Rule(name)
            return in_any_order([], movable, widen(expr.other), expr.separator)
        return map_parts(expr, widen)

    for name, body in grammar.rules.items():
        rules[name] = widen(body)
    return Grammar(widen(grammar.root), rules, origins), list(loose)


@memoised(4096)
def _widened_lexeme(lexeme: Lexeme | Quoted) -> Expr:
    item = _without_predicates(lexeme.item) if has_predicates(lexeme.item) else lexeme.item
    return Quoted(item, lexeme.low, lexeme.high) if isinstance(lexeme, Quoted) else type(lexeme)(item)


def has_predicates(expr: Expr) -> bool:
    return any(isinstance(part, Predicate | Boundary) for part in walk(expr))


def _without_predicates(expr: Expr) -> Expr:
    match expr:
        case Predicate():
            return _without_predicates(expr.superset())
        case Boundary():
            return EMPTY
        case Not(item):
            return ANY_TEXT if has_predicates(item) else expr
    return map_parts(expr, _without_predicates)
