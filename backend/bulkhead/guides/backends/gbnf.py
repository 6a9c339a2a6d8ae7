"""A client's GBNF, as xgrammar reads it."""

import re

from bulkhead.guides.backends.base_cases import check_base_cases
from bulkhead.guides.backends.wide_classes import guard_wide_classes

_LEXEME = re.compile(
    r"""\#.* | "(?:[^"\\]|\\.)*" | \[(?:[^\]\\]|\\.)*\]
    | '(?P<quoted>(?:[^'\\\n]|\\.)*)' | [\w-][\w.-]* | (?P<dot>\.)""",
    re.VERBOSE,
)
_ANY_CHARACTER = r"[\u0000-\ud7ff\ue000-\U0010ffff]"


def client_gbnf(source: str) -> str:
    """xgrammar lacks llama.cpp's `.` and the single quotes of other EBNFs. Raises GuideError for an endless rule."""

    def respell(match: re.Match[str]) -> str:
        if match["quoted"] is None:
            return _ANY_CHARACTER if match["dot"] else match[0]
        text = re.sub(r'\\.|"', lambda part: {"\\'": "'", '"': '\\"'}.get(part[0], part[0]), match["quoted"])
        return f'"{text}"'

    check_base_cases(source := _LEXEME.sub(respell, source))
    return guard_wide_classes(source)
