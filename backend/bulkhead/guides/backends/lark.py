"""A grammar in llguidance's Lark."""

import json
from collections.abc import Callable
from itertools import count

from bulkhead.guides.ir.expressions import (
    ANY_TEXT,
    NOTHING,
    Alt,
    And,
    Capture,
    Chars,
    Expr,
    Grammar,
    Lexeme,
    Not,
    Quoted,
    Repeat,
    Rule,
    Seq,
    Shuffle,
    Text,
    Words,
    walk,
)
from bulkhead.guides.ir.quoting import quoted
from bulkhead.guides.ir.regex import class_source

NO_FORCING = '%llguidance {"no_forcing": true}'
"""With forcing, a mask would hold only the one token that llguidance's own tokenization of forced text begins with."""
_IN_RULES = (Rule, Lexeme, Quoted, Shuffle, Capture)
_OPERATORS: dict[type, str] = {Seq: " ", Alt: " | ", And: " & "}
_MAX_NESTING = 8
"""llguidance refuses deep parentheses, so what lies deeper gets a name of its own."""


def write_lark(grammar: Grammar) -> str:
    terminals: dict[Expr, str] = {}
    numbers = count()
    lines = [NO_FORCING]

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
            case Shuffle() as items:
                return shuffled(items)
            case Capture(item, name):
                rule = f"part{next(numbers)}"
                lines.append(f'{rule}[capture="{name}"]: {write(item)}')
                return rule
            case _ if depth > _MAX_NESTING and any(isinstance(part, _IN_RULES) for part in walk(expr)):
                name = f"inner{next(numbers)}"
                lines.append(f"{name}: {write(expr)}")
                return name
            case _ if depth > _MAX_NESTING:
                return terminal(expr, lambda: expr)
            case Words(texts):
                return "(" + " | ".join(map(_literal, texts)) + ")"
            case Seq(items) | Alt(items) | And(items) if items:
                return "(" + _OPERATORS[type(expr)].join(write(item, depth + 1) for item in items) + ")"
            case Not(item):  # it has a name because the free text before every trigger of a tag excludes them all
                return f"({write(ANY_TEXT)} & ~{terminal(Lexeme(item), lambda: item)})"
            case Repeat(item, low, high):
                return f"({write(item, depth + 1)}{{{low},{'' if high is None else high}}})"
        return r"/[^\s\S]/"

    def terminal(expr: Expr, body: Callable[[], Expr]) -> str:
        if expr not in terminals:
            name = terminals[expr] = f"T{len(terminals)}"
            lines.append(f"{name}: {write(body())}")
        return terminals[expr]

    def shuffled(items: Shuffle) -> str:
        """A pair of rules whose parameter has a bit set for each item so far."""
        name, needed = f"s{next(numbers)}", len(items.required)
        members = [*items.required, *items.optional]
        options = [
            f"{write(member)} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members)
        ]
        complete = f" %if is_ones([0:{needed}])" if needed else ""
        more = f"{write(items.separator)} {name}::_"
        if items.other is NOTHING:
            more += f" %if not(is_ones([0:{len(members)}]))"
        else:
            options.append(f"{write(items.other)} {name}_rest::_{complete}")
        lines.extend([f"{name}::_ : {' | '.join(options)}", f'{name}_rest::_ : {more} | ""{complete}'])
        return f"{name}::0x0"

    for name, expr in {"start": grammar.root, **grammar.rules}.items():
        lines.append(f"{name}: {write(expr)}")
    return "\n".join(lines)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
