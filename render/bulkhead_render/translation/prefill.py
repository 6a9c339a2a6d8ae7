"""The JSON with which a continued message ends."""

import re

from bulkhead_render.errors import RequestError
from bulkhead_render.inputs import MAX_JSON_DEPTH
from bulkhead_render.translation.lexer import OPENING_MARKS, JsonLexer

_OPENING = re.compile(r"[{\[]")
_START_OF_A_SCALAR = re.compile(r'"|(?:-?[0-9][0-9.eE+-]*|-|t(?:r(?:ue?)?)?|f(?:a(?:l(?:se?)?)?)?|n(?:u(?:ll?)?)?)$')


def json_prefill(prefill: str) -> str:
    """The end of a prefill that begins a JSON value, as in 'Here it is: {"a": '. Empty if it is only prose."""
    begins_as_json, position = prefill.lstrip().startswith(OPENING_MARKS), 0
    end = len(prefill.rstrip())
    while opening := _OPENING.search(prefill, position):
        lexer = JsonLexer()
        for piece in lexer.pieces(prefill, opening.start()):
            position = piece.end
            if len(lexer.containers) > MAX_JSON_DEPTH:
                raise RequestError(f"the prefill nests deeper than {MAX_JSON_DEPTH} levels")
            is_prose = piece.kind in ("key", "value") and not _START_OF_A_SCALAR.match(piece.text)
            if not lexer.containers or (is_prose and not begins_as_json):
                break
        if position >= end and (lexer.containers or begins_as_json):
            return prefill[opening.start() :]
        begins_as_json = False
    return ""
