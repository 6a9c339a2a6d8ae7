"""Narrows a mask after the parser has refused a token that the grammar engine allowed.

The model then chooses again among the rest, as it would have under an exact mask. But each refusal costs a step, so
the tokens that begin like the refused one, or with any other byte that is out of the question, go with it.
"""

import numpy as np

from bulkhead.guides.matcher import Mask, Matcher
from bulkhead.guides.tokens import TokenMasks, pack, unpack

_MAX_REFUSALS = 12
"""At one place. Then only single bytes are left, of which each has been judged."""


class Narrowing:
    def __init__(self, tokens: TokenMasks, matcher: Matcher) -> None:
        self._tokens = tokens
        self._matcher = matcher
        self._kept: Mask | None = None
        self._judged: set[bytes] = set()
        """The prefixes whose next bytes have all been tried."""
        self._refusals = 0

    def reset(self) -> None:
        self._kept, self._judged, self._refusals = None, set(), 0

    def narrow(self, mask: Mask, refused: int, is_new_place: bool) -> None:
        if is_new_place:
            self.reset()
        allowed = unpack(mask if self._kept is None else mask & self._kept)
        allowed[refused] = False
        self._refusals += 1
        self._ban_after(b"", allowed)
        piece, taken = self._tokens.pieces[refused], 0
        while taken < len(piece) - 1 and self._accepts(piece[taken : taken + 1]):
            taken += 1
        self._ban_after(piece[:taken], allowed)
        if taken:
            self._matcher.rollback(taken)
        if self._refusals >= _MAX_REFUSALS:
            allowed[: self._tokens.size] &= ~self._tokens.ordinary | (self._tokens.lengths == 1)
        mask[:] = self._kept = pack(allowed)

    def _ban_after(self, prefix: bytes, allowed: np.ndarray) -> None:
        """The matcher has taken `prefix`."""
        if prefix in self._judged:
            return
        self._judged.add(prefix)
        for byte, ids in self._tokens.by_next_byte(prefix):
            if byte in self._tokens.by_piece and allowed[ids].any():
                if self._accepts(byte):
                    self._matcher.rollback(1)
                else:
                    allowed[ids] = False

    def _accepts(self, byte: bytes) -> bool:
        return self._matcher.accept(self._tokens.by_piece.get(byte, -1))
