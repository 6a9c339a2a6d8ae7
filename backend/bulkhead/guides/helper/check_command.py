"""For `bulkhead check`: what serving would do with a given JSON answer."""

import re

import numpy as np

from bulkhead.errors import GuideError
from bulkhead.guides.helper.messages import Verdict
from bulkhead.guides.matcher import CompiledGuide, has
from bulkhead.guides.tokens import TokenMasks
from bulkhead_render.translation.lexer import JsonLexer, Piece


def verdict(table: TokenMasks, compiled: CompiledGuide, answer: str, every_mask: bool = False) -> Verdict:
    """A whole number may have a point, as 1.0, since serving gives the client the equal integer."""
    as_written = _verdict(table, compiled, answer, every_mask)
    if as_written.word == "blocked" and (equal := "".join(map(_as_integer, JsonLexer().pieces(answer)))) != answer:
        return _verdict(table, compiled, equal, every_mask)
    return as_written


def _as_integer(piece: Piece) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", piece.text)


def _verdict(table: TokenMasks, compiled: CompiledGuide, answer: str, every_mask: bool) -> Verdict:
    """`accept` is never true where the mask forbids a token, so the masks are filled only on request."""
    tokens = table.split(answer.encode(errors="backslashreplace"))
    matcher, mask = compiled.matcher(), np.empty_like(table.ordinary_mask)
    for index, token in enumerate(tokens):
        if every_mask:
            matcher.fill_mask(mask)
        if (every_mask and not has(mask, token)) or not matcher.accept(token):
            piece, before = table.pieces[token], table.join(tokens[:index])[-60:]
            return Verdict(
                "blocked", f"{piece.decode(errors='replace')!r} cannot follow {before.decode(errors='ignore')!r}"
            )
    matcher.fill_mask(mask)
    if not has(mask, table.eos_ids[0]):
        return Verdict("blocked", "the answer cannot end here")
    try:
        compiled.validate(tokens)
    except GuideError as error:
        return Verdict("caught", error.reason)
    return Verdict("allowed")
