"""A client's GBNF, as xgrammar reads it."""

import re

from bulkhead.guides.backends.base_cases import check_base_cases
from bulkhead.guides.backends.wide_classes import guard_wide_classes

_LEXEME = re.compile(
    r"""\#.* | "(?:[^"\\]|\\.)*" | \[(?:[^\]\\]|\\.)*\]
    | '(?P<quoted>(?:[^'\\\n]|\\.)*)' | [\w-][\w.-]* | (?P<dot>\.)""",
    re.VERBOSE,
)
_INNER_ROOT = "root-after-space"
_ANY_CHARACTER = r"[\u0000-\ud7ff\ue000-\U0010ffff]"


def client_gbnf(source: str, leading_space: bool = False) -> str:
    """xgrammar lacks llama.cpp's `.` and the single quotes of other EBNFs. Raises GuideError for an endless rule."""

    def respell(match: re.Match[str]) -> str:
        if match["quoted"] is None:
            return _ANY_CHARACTER if match["dot"] else match[0]
        text = re.sub(r'\\.|"', lambda part: {"\\'": "'", '"': '\\"'}.get(part[0], part[0]), match["quoted"])
        return f'"{text}"'

    check_base_cases(source := _LEXEME.sub(respell, source))
    if leading_space and re.search(r"^\s*root\s*::=", source, re.MULTILINE):
        source = _LEXEME.sub(lambda match: _INNER_ROOT if match[0] == "root" else match[0], source)
        source += f'\nroot ::= " " {_INNER_ROOT}\n'
    return guard_wide_classes(source)
