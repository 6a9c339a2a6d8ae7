"""Sets of tokens as masks."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bulkhead.guides.matcher import Mask
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead.protocol.tokens import TokenTable

# To xgrammar, special token 7 is the text "\x1e7\x1f". A structural tag can spell that, a JSON string cannot hold it,
# and ordinary tokens cannot imitate it, because those with the first byte are masked under a structural tag.
MARK = "\x1e"
_MARKED = re.compile(MARK + "([0-9]+)\x1f")


def marked(token: int) -> str:
    return f"{MARK}{token}\x1f"


def pack(allowed: NDArray[np.bool_]) -> Mask:
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def unpack(mask: Mask) -> NDArray[np.bool_]:
    return np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_)


class TokenMasks(TokenTable):
    """The token table, with the sets of tokens that guides need."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(Tokenizer.from_str(vocabulary.tokenizer_json), vocabulary.size, vocabulary.eos_ids)
        self.special_ids = {text: id for id, text in self.specials.items()}
        self.ordinary = np.array([bool(piece) for piece in self.pieces])
        self.ordinary[[*self.special_ids.values(), *self.eos_ids]] = False
        self.by_piece = {piece: id for id, piece in enumerate(self.pieces) if self.ordinary[id]}
        self.ordinary_mask = pack(self.ordinary)
        self.eos_mask = self.mask_of(self.eos_ids)
        self.marking_mask = self.mask_of(id for id, piece in enumerate(self.pieces) if MARK.encode() in piece)

    def mask_of(self, ids: Iterable[int]) -> Mask:
        allowed = np.zeros(self.size, np.bool_)
        allowed[list(ids)] = True
        return pack(allowed)

    def unmarked(self, text: str) -> str:
        """`text` with each special token by its name."""
        return _MARKED.sub(lambda match: self.pieces[int(match[1])].decode(), text)
