"""For `bulkhead check`: what serving would do with a given JSON answer."""

import numpy as np

from bulkhead.errors import GuideError
from bulkhead.guides.helper.messages import Verdict
from bulkhead.guides.matcher import CompiledGuide, has
from bulkhead.guides.tokens import TokenMasks


def verdict(table: TokenMasks, compiled: CompiledGuide, answer: str, every_mask: bool = False) -> Verdict:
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
