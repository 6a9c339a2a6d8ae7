"""Scalars that are valid as they stand, but that the client would read as another value than the model copied."""

import re

from bulkhead.guides.places.cursor import Value
from bulkhead.guides.values.dates import unswapped
from bulkhead.guides.values.evidence import Evidence

_GROUPED_BY_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_COMMAND = re.compile(rb"""(?<![^\s:{$("])\\[bfnrt][a-z]+""")
"""As in "\\theta" and "C:\\new", and not in "one\\ntwo"."""


def is_misread(value: Value, text: bytearray, unsent: int, piece: bytes, evidence: Evidence) -> bool:
    """`value` is being written at the end of `text`, which may change from the offset `unsent`. `piece` comes next."""
    if value.closing == '"' and value.expected.is_text:
        commands = _COMMAND.findall(text, max(unsent, value.start)) if text.rfind(b"\\", unsent) >= 0 else ()
        return any(_is_plain_in(evidence.prompt, command.decode()) for command in commands)
    if not evidence.conventions or value.start < 0 or value.stop >= 0:
        return False
    written = text[value.start :].decode("latin-1")
    if value.closing:
        return piece.startswith(value.closing.encode("latin-1")[:1]) and bool(unswapped(written.lstrip('"'), evidence))
    is_thousands = evidence.conventions.decimal_mark == "," and bool(_GROUPED_BY_POINT.fullmatch(written))
    return is_thousands and piece[:1] in b" \r\n,}])" and written in evidence.prompt


def _is_plain_in(prompt: str, command: str) -> bool:
    """Between quotes, as in JSON or code, it is an escape, unless that would be a backspace or a form feed."""
    if (at := prompt.rfind(command)) < 0 or prompt[at - 1] == "\\":
        return False
    return command[1] in "bf" or prompt.count('"', prompt.rfind("\n", 0, at) + 1, at) % 2 == 0
