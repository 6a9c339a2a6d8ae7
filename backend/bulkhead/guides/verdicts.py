"""What serving would do with a given JSON answer, worked out in this process and without a model's weights."""

import json
from typing import Literal, NamedTuple

import numpy as np
from transformers import AutoTokenizer

from bulkhead.guides.compiler import Compiler
from bulkhead.guides.matcher import CompiledGuide
from bulkhead.guides.tokens import has
from bulkhead.guides.vocabulary import Vocabulary
from bulkhead_render.errors import GuideError

_LONGEST_PIECE = 12


class Verdict(NamedTuple):
    word: Literal["allowed", "blocked", "caught"]
    reason: str = ""


def load_vocabulary(model: str) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(model)
    if tokenizer.eos_token_id is None:
        raise ValueError("its tokenizer has no EOS token")
    return Vocabulary(tokenizer.backend_tokenizer.to_str(), len(tokenizer), (tokenizer.eos_token_id,))


class Judge:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.compiler = Compiler(vocabulary)
        self._tokens = self.compiler.tokens

    def verdict(self, compiled: CompiledGuide, instance: object, every_mask: bool = False) -> Verdict:
        """`accept` is true exactly where the mask allows a token, so the masks are filled only on request."""
        text = json.dumps(instance, ensure_ascii=False).encode(errors="backslashreplace")
        matcher, mask = compiled.matcher(), np.empty_like(self._tokens.ordinary_mask)
        tokens, offset = [], 0
        while offset < len(text):
            piece = self._next_piece(text, offset)
            token = self._tokens.by_piece.get(piece, -1)
            if every_mask:
                matcher.fill_mask(mask)
            if (every_mask and not has(mask, token)) or not matcher.accept(token):
                before = text[max(offset - 60, 0) : offset].decode(errors="ignore")
                return Verdict("blocked", f"{piece.decode(errors='replace')!r} cannot follow {before!r}")
            tokens.append(token)
            offset += len(piece)
        matcher.fill_mask(mask)
        if not has(mask, self._tokens.eos_ids[0]):
            return Verdict("blocked", "the answer cannot end here")
        try:
            compiled.validate(tokens)
        except GuideError as error:
            return Verdict("caught", error.reason)
        return Verdict("allowed")

    def _next_piece(self, text: bytes, offset: int) -> bytes:
        """Masks judge bytes, so any split will do. The tokenizer's own may add a space, or find special tokens."""
        piece = text[offset : offset + _LONGEST_PIECE]
        while len(piece) > 1 and piece not in self._tokens.by_piece:
            piece = piece[:-1]
        return piece
