"""Whether llguidance can follow a structural tag."""

import re
from itertools import pairwise

from bulkhead.guides.ir.expressions import (
    Alt,
    Capture,
    Delimited,
    Expr,
    Grammar,
    Lexeme,
    Repeat,
    Rule,
    Seq,
    Text,
    Wrapper,
)

_LIKE_JSON = re.compile(r'[\s{\["0-9tfn-]')


def suits_greedy_lexer(grammar: Grammar) -> bool:
    """llguidance takes the longest lexeme and never goes back. So where a tag has a choice, none may hide another."""

    def firsts(expr: Expr, follow: frozenset[Expr], checking: bool) -> frozenset[Expr]:
        """The lexemes that can begin `expr` followed by `follow`. While `checking`, each choice adds to `clashes`."""
        match expr:
            case Text(""):
                return follow
            case Seq(items):
                for item in reversed(items):
                    follow = firsts(item, follow, checking)
                return follow
            case Alt(items):
                found = frozenset().union(*(firsts(item, follow, checking) for item in items))
            case Repeat(item, low, high):
                first = firsts(item, follow, checking=False)
                if checking:
                    firsts(item, follow if high == 1 else first | follow, checking=True)
                    clashes.append(_clash(first | follow))
                found = first if low else first | follow
            case Rule(name):
                return firsts(grammar.rules[name], follow, checking)
            case Capture():
                joins_a_number = any(not isinstance(each, Text) or each.text[0] in "0123456789.eE" for each in follow)
                clashes.append(checking and joins_a_number)
                return frozenset([expr])
            case Wrapper(item):
                return firsts(item, follow, checking)
            case _:
                clashes.append(checking and not isinstance(expr, Text | Delimited) and bool(follow))
                return frozenset([expr])
        clashes.append(checking and _clash(found))
        return found

    clashes: list[bool] = []
    firsts(grammar.root, frozenset(), checking=True)
    return not any(clashes)


def _clash(options: frozenset[Expr]) -> bool:
    texts = sorted(option.text for option in options if isinstance(option, Text))
    has_json = any(isinstance(option, Capture) for option in options)
    if any(isinstance(option, Lexeme) for option in options):
        return has_json or bool(texts)
    nested = any(later.startswith(earlier) for earlier, later in pairwise(texts))
    return nested or (has_json and any(map(_LIKE_JSON.match, texts)))
