"""Finds the span of the input that a model meant, where it wrote that in another case or with other whitespace.

A model that wants "Bicycle" begins with a "B". If the input has "bicycle" and "Bill", a mask alone gives "Bill".
"""

import json
import re
from collections.abc import Sequence

from bulkhead.guides.ir.predicates import splits_word
from bulkhead.guides.ir.quoting import dumps
from bulkhead.guides.tokens import TokenMasks
from bulkhead_render.translation.lexer import string_content_end

_MAX_CHARACTERS = 2000


def respelt(
    table: TokenMasks, held: Sequence[int], refused: int, sources: Sequence[str]
) -> tuple[int, list[int]] | None:
    """`held` has the string's opening quote. Gives how many of those to take back, and the tokens in their place."""
    text = table.join(held)
    if (start := _after_last_quote(text)) is None:
        return None
    content = text[start:] + table.pieces[refused]
    try:
        written = json.loads(b'"%b"' % content[: string_content_end(content.decode("latin-1"), 0)])
    except ValueError:  # it ends inside a character or an escape
        return None
    span = _find(written, sources)
    if span is None or span == written:
        return None
    wanted, kept = text[:start] + dumps(span)[1:-1].encode(), len(held)
    while kept and len(table.join(held[:kept])) > start:
        kept -= 1
    return len(held) - kept, list(table.encode(wanted[len(table.join(held[:kept])) :].decode(errors="replace")))


def _after_last_quote(data: bytes) -> int | None:
    text, start = data.decode("latin-1"), None
    while text.startswith('"', end := string_content_end(text, start or 0)):
        start = end + 1
    return start


def _find(written: str, sources: Sequence[str]) -> str | None:
    letters = "".join(written.split())
    if not 0 < len(letters) <= _MAX_CHARACTERS:
        return None
    pattern = re.compile(r"\s*+".join(map(re.escape, letters)), re.IGNORECASE)
    matches = (match for source in sources for match in pattern.finditer(source))
    return next((match[0] for match in matches if not splits_word(match.string, match.start())), None)
