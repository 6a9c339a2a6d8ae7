"""Finds the span of the input that a model meant, where it wrote that in another case or with other whitespace."""

import re
from collections.abc import Sequence

from bulkhead.guides.ir.predicates import splits_word

_MAX_CHARACTERS = 2000
_GAP = r"\s*+"
_COMMA = r"(?:\s*+,|(?=[^\S\n]*+\n))"
"""A model that joins two lines often puts a comma between them."""


def find_span(written: str, sources: Sequence[str]) -> str | None:
    """Of several, the one in the latest source."""
    letters = "".join(written.split())
    if not 0 < len(letters) <= _MAX_CHARACTERS:
        return None
    later = (_COMMA if letter == "," else _GAP + re.escape(letter) for letter in letters[1:])
    pattern = re.compile(re.escape(letters[0]) + "".join(later), re.IGNORECASE)
    for source in reversed(sources):
        for match in pattern.finditer(source):
            if not splits_word(source, match.start()) and not splits_word(source, match.end()):
                return match[0]
    return None
