"""Works around a fault of xgrammar 0.2.9, in our EBNF and in clients'.

When it looks past the end of a rule to build a mask, it compares only the low byte of a character class's bounds, and
so allows tokens that `accept` then refuses. It reads a class correctly at the start of a rule.
"""

import re

_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|#.*|(?P<start>(?:::=|\|)\s*)?(?P<characters>\[(?:[^\]\\]|\\.)*\][*+]?)')
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]|\\x[89a-fA-F]|\\u(?!00[0-7])|\\U(?!000000[0-7])")


def guard_wide_classes(ebnf: str) -> str:
    """Give a rule of its own to each class that goes beyond ASCII and does not begin an alternative."""
    names: dict[str, str] = {}

    def replace(match: re.Match[str]) -> str:
        characters = match["characters"]
        if not characters or match["start"] or not _BEYOND_ASCII.search(characters):
            return match[0]
        return f" {names.setdefault(characters, f'wide__class{len(names)}')} "

    return _LEXEME.sub(replace, ebnf) + "".join(f"\n{name} ::= {characters}" for characters, name in names.items())
