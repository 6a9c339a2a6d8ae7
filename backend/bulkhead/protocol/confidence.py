"""How far to trust each value of a JSON answer.

It begins as the product over the value's tokens, which the model chose from its whole vocabulary. At each, all the
alternatives that would have left the value as it is count together, so that a doubt about whitespace, or about how to
split a word, is not taken for a doubt about the value. The weights below were chosen on receipts and bookings that
docs/benchmarks.md does not score.
"""

import codecs
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

from bulkhead.errors import RequestError
from bulkhead.protocol.request import Logprobs
from bulkhead_render.translation.lexer import json_values
from bulkhead_render.translation.positions import PositionMap

ALTERNATIVES = 8
"""How many are asked of the sampler."""

MAX_POINTER_BYTES = 16 << 20
"""Of all a request's samples. Each pointer repeats the keys above its value, so they can far outgrow the answer."""

_END_WEIGHT = 3
"""How often the doubt about a value's end counts, since the commonest wrong value is too short or too long."""
_UNGROUNDED_ODDS = 0.1
"""A value with a word that the request lacks has its odds multiplied by this."""
_SPACE = b" \t\r\n"
_CLOSING = re.compile(rb"[^,]*[]})\n][^,]*")
_NUMBER_BYTES = tuple(bytes([byte]) for byte in b"0123456789.eE")


class PointerRoom:
    def __init__(self, samples: int) -> None:
        self._left = MAX_POINTER_BYTES // samples

    def spend(self, pointer: str) -> None:
        self._left -= len(pointer)
        if self._left < 0:
            raise RequestError(
                f"the pointers of confidence, adjusted or spans are over the limit of {MAX_POINTER_BYTES >> 20} MiB "
                "for one request; use shorter keys, less nesting or a lower n"
            )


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
        self._room = PointerRoom(samples)
        self._pieces = pieces
        self._logprobs = logprobs
        written = [b"" if token in hidden else pieces[token] for token in token_ids]
        self._text = b"".join(written)
        self._token_starts = [0, *accumulate(map(len, written))]
        self._character_starts = _character_starts(self._text)

    def of_text(self, text: str, positions: PositionMap) -> dict[str, float]:
        """For an answer that is not JSON. Its pointer is the empty one."""
        start = self._character_starts[positions.source(0).start] if text else 0
        return {"": round(math.prod(self._chances(start, start, len(self._text), is_number=False)), 4)}

    def of_range(self, source: range) -> float:
        """Of these characters of the model's text."""
        start, end = self._character_starts[source.start], self._character_starts[source.stop]
        return round(math.prod(self._chances(start, start, end, is_number=False)), 4)

    def of_start(self, length: int) -> float:
        """Of a scalar that ends after that many bytes."""
        return math.prod(self._chances(0, 0, length, is_number=self._text[:length][-1:].isdigit()))

    def of_values(
        self,
        text: str,
        positions: PositionMap,
        is_grounded: Callable[[str, str], bool],
        root: str = "",
        prefill: str = "",
    ) -> dict[str, float]:
        """By JSON pointer, each after `root`. A value that lies wholly in the `prefill` has none.

        `is_grounded` is given a value's pointer and its JSON.
        """
        confidence, whole = {}, prefill + text
        for value in json_values(whole):
            self._room.spend(pointer := root + value.pointer)
            gap_start, start, end = (
                max(0, offset - len(prefill)) for offset in (value.gap_start, value.start, value.end)
            )
            if not end:
                continue
            source = (
                positions.source(gap_start - 1).stop if gap_start else positions.source(0).start,
                positions.source(start).start,
                positions.source(end - 1).stop,
            )
            gap_start, start, end = (self._character_starts[position] for position in source)
            chances = self._chances(gap_start, start, end, is_number=self._text[end - 1 : end].isdigit())
            chance = math.prod(chances)
            if whole[value.start] not in "tfn[{":  # a string or a number
                chance *= chances[-1] ** (_END_WEIGHT - 1) if len(chances) > 1 else 1
                if not is_grounded(pointer, whole[value.start : value.end]):
                    chance = _UNGROUNDED_ODDS * chance / (_UNGROUNDED_ODDS * chance + 1 - chance)
            if value.comma is not None and value.comma >= len(prefill):
                chance *= self._going_on(self._character_starts[positions.source(value.comma - len(prefill)).start])
            confidence[pointer] = round(chance, 4)
        return confidence

    def _going_on(self, comma: int) -> float:
        """The chance of a comma at this byte against the container's end, which would have left the value out."""
        if not self._text.startswith(b",", comma):  # in a notation without commas
            return 1
        top = self._logprobs[bisect_right(self._token_starts, comma) - 1].top
        going_on = sum(math.exp(logprob) for token, logprob in top if b"," in self._pieces[token])
        ending = sum(math.exp(logprob) for token, logprob in top if _CLOSING.fullmatch(self._pieces[token]))
        return going_on / (going_on + ending) if going_on else 1

    def _chances(self, gap_start: int, start: int, end: int, is_number: bool) -> list[float]:
        """Of each token between these bytes. A number is settled only by the token after it."""
        chances = []
        for index in range(bisect_right(self._token_starts, gap_start) - 1, len(self._logprobs)):
            if (at := self._token_starts[index]) > end or (at == end and not is_number):
                break
            own = self._logprobs[index]
            chance = math.exp(own.logprob)
            if chance < 0.9999:
                wanted = self._text[at : min(end, at + 256)]
                agreeing = (p for token, p in own.top if _agrees(self._pieces[token], wanted, at <= start, is_number))
                chance = max(chance, min(1.0, sum(map(math.exp, agreeing))))
            chances.append(chance * own.share)
        return chances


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
