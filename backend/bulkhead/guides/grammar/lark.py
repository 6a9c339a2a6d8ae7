"""A grammar in llguidance's Lark."""

import json
from collections.abc import Callable

from bulkhead.guides.grammar.expressions import (
    ANY_TEXT,
    Alt,
    And,
    Chars,
    Expr,
    Grammar,
    Lexeme,
    Not,
    Quoted,
    Repeat,
    Rule,
    Seq,
    Text,
    Words,
)
from bulkhead.guides.grammar.quoting import quoted
from bulkhead.guides.grammar.regex import class_source

_OPERATORS: dict[type, str] = {Seq: " ", Alt: " | ", And: " & "}
_MAX_NESTING = 8
"""llguidance refuses deep parentheses, so what lies deeper gets a name of its own."""


def write_lark(grammar: Grammar) -> str:
    terminals: dict[Expr, str] = {}
    # With forcing, a mask would hold only the one token that llguidance's own tokenization of forced text begins with.
    lines = ['%llguidance {"no_forcing": true}']

    def write(expr: Expr, depth: int = 0) -> str:
        match expr:
            case Text(text):
                return _literal(text)
            case Chars(ranges):
                return f"/[{class_source(ranges)}]/"
            case Rule(name):
                return name
            case Lexeme(item):
                return terminal(expr, lambda: item)
            case Quoted() as string:
                return terminal(expr, lambda: quoted(string))
            case _ if depth > _MAX_NESTING:
                return terminal(expr, lambda: expr)
            case Words(texts):
                return "(" + " | ".join(map(_literal, texts)) + ")"
            case Seq(items) | Alt(items) | And(items) if items:
                return "(" + _OPERATORS[type(expr)].join(write(item, depth + 1) for item in items) + ")"
            case Not(item):
                return f"({write(ANY_TEXT)} & ~{write(item, depth + 1)})"
            case Repeat(item, low, high):
                return f"({write(item, depth + 1)}{{{low},{'' if high is None else high}}})"
        return r"/[^\s\S]/"

    def terminal(expr: Expr, body: Callable[[], Expr]) -> str:
        if expr not in terminals:
            name = terminals[expr] = f"T{len(terminals)}"
            lines.append(f"{name}: {write(body())}")
        return terminals[expr]

    for name, expr in {"start": grammar.root, **grammar.rules}.items():
        lines.append(f"{name}: {write(expr)}")
    return "\n".join(lines)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
