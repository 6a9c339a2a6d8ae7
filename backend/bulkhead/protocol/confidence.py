"""The model's probability for each value of a JSON answer.

It is the product over the value's tokens. At each, all the alternatives that would have left the value as it is count
together, so that a doubt about whitespace, or about how to split a word, is not taken for a doubt about the value.
"""

import codecs
import math
import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate

from bulkhead.errors import RequestError
from bulkhead.protocol.request import Logprobs
from bulkhead_render.translation.lexer import json_values
from bulkhead_render.translation.positions import PositionMap

ALTERNATIVES = 8
"""How many are asked of the sampler."""

MAX_POINTER_BYTES = 16 << 20
"""Of all a request's samples. Each pointer repeats the keys above its value, so they can far outgrow the answer."""

_SPACE = b" \t\r\n"
_NUMBER_BYTES = tuple(bytes([byte]) for byte in b"0123456789.eE")


class ConfidenceMeter:
    """Its methods take a text that the client gets, and the map from that text to the model's."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        token_ids: Sequence[int],
        logprobs: Sequence[Logprobs],
        hidden: Collection[int] = (),
        samples: int = 1,
    ) -> None:
        """`pieces` are the bytes of each token id. The `hidden` tokens were left out of the model's text."""
        self._room = MAX_POINTER_BYTES // samples
        self._pieces = pieces
        self._logprobs = logprobs
        written = [b"" if token in hidden else pieces[token] for token in token_ids]
        self._text = b"".join(written)
        self._token_starts = [0, *accumulate(map(len, written))]
        self._character_starts = _character_starts(self._text)

    def of_text(self, text: str, positions: PositionMap) -> dict[str, float]:
        """For an answer that is not JSON. Its pointer is the empty one."""
        start = self._character_starts[positions.source(0).start] if text else 0
        return {"": self._probability(start, start, len(self._text), is_number=False)}

    def of_values(self, text: str, positions: PositionMap, root: str = "", prefill: str = "") -> dict[str, float]:
        """By JSON pointer, each after `root`. A value that lies wholly in the `prefill` has none."""
        confidence = {}
        for value in json_values(prefill + text):
            self._spend(root + value.pointer)
            gap_start, start, end = (max(0, offset - len(prefill)) for offset in value[1:])
            if not end:
                continue
            source = (
                positions.source(gap_start - 1).stop if gap_start else positions.source(0).start,
                positions.source(start).start,
                positions.source(end - 1).stop,
            )
            gap_start, start, end = (self._character_starts[position] for position in source)
            is_number = self._text[end - 1 : end].isdigit()
            confidence[root + value.pointer] = self._probability(gap_start, start, end, is_number)
        return confidence

    def _spend(self, pointer: str) -> None:
        self._room -= len(pointer)
        if self._room < 0:
            raise RequestError(
                f"the pointers of the confidence are over the limit of {MAX_POINTER_BYTES >> 20} MiB for one "
                "request; use shorter keys, less nesting or a lower n"
            )

    def _probability(self, gap_start: int, start: int, end: int, is_number: bool) -> float:
        """Of the tokens between these bytes. A number is settled only by the token after it."""
        total = 1.0
        for index in range(bisect_right(self._token_starts, gap_start) - 1, len(self._logprobs)):
            if (at := self._token_starts[index]) > end or (at == end and not is_number):
                break
            own = self._logprobs[index]
            chance = math.exp(own.logprob)
            if chance < 0.9999:
                wanted = self._text[at : min(end, at + 256)]
                agreeing = (p for token, p in own.top if _agrees(self._pieces[token], wanted, at <= start, is_number))
                chance = max(chance, min(1.0, sum(map(math.exp, agreeing))))
            total *= chance * own.share
        return round(total, 4)


def _character_starts(text: bytes) -> list[int]:
    """Where each character begins, and where the last ends. Bytes that are not UTF-8 count as in the detokenizer."""
    decoder, starts = codecs.getincrementaldecoder("utf-8")("replace"), [0]
    for end in range(1, len(text) + 1):
        starts += [end] * len(decoder.decode(text[end - 1 : end]))
    return starts


def _agrees(piece: bytes, wanted: bytes, in_gap: bool, is_number: bool) -> bool:
    if in_gap:
        piece, wanted = _without_gap(piece), _without_gap(wanted)
    if len(piece) <= len(wanted):
        return wanted.startswith(piece)
    return piece.startswith(wanted) and not (is_number and piece.startswith(_NUMBER_BYTES, len(wanted)))


def _without_gap(text: bytes) -> bytes:
    """Whitespace up to the first quote or so is layout."""
    return re.sub(rb'^("?[\s:,\[]*)', lambda match: match[0].translate(None, _SPACE), text)
