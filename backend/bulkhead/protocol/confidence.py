"""The model's probability for each value of a JSON answer.

It is the product over the value's tokens. At each, all the alternatives that would have left the value as it is count
together, so that a doubt about whitespace, or about how to split a word, is not taken for a doubt about the value.
"""

import codecs
import json
import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from bulkhead.errors import RequestError
from bulkhead.protocol.request import Logprobs
from bulkhead_render import AnswerParser, CallArguments, CallStart

ALTERNATIVES = 8
"""How many are asked of the sampler."""

MAX_POINTER_BYTES = 16 << 20
"""Of all a request's samples. Each pointer repeats the keys above its value, so they can far outgrow the answer."""

_SPACE = b" \t\r\n"
_TOKEN = re.compile(rb'\s*("(?:[^"\\]+|\\.)*+"|\{\s*\}|\[\s*\]|[\w.+-]+|[{}\[\],:])', re.DOTALL)
_NUMBER_BYTES = tuple(bytes([byte]) for byte in b"0123456789.eE")
_AFTER_A_VALUE = _SPACE + b",)]}"
"""What a parser reads beyond a value, to know that it has ended."""
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")


class ConfidenceMeter:
    def __init__(
        self, pieces: Sequence[bytes], token_ids: Sequence[int], logprobs: Sequence[Logprobs], samples: int = 1
    ) -> None:
        self._room = MAX_POINTER_BYTES // samples
        self._pieces = pieces
        self._logprobs = logprobs
        self._text = b"".join(pieces[token] for token in token_ids)
        self._starts = [0, *accumulate(len(pieces[token]) for token in token_ids)]
        self._letters = self._text.translate(None, _SPACE)
        self._places = [match.start() for match in _NOT_SPACE.finditer(self._text)]

    def of_text(self, text: str) -> dict[str, float]:
        """For an answer that is not JSON. Its pointer is the empty one."""
        start = self._find(text, len(self._places))
        begin = self._places[start] if 0 <= start < len(self._places) else 0
        return {"": self._probability(begin, begin, len(self._text), is_number=False)}

    def of_documents(self, documents: Sequence[tuple[str, str]], prefill: str = "") -> dict[str, float]:
        """Each is the start of its pointers and its text, in the order of the answer. A prefill begins the first."""
        found: list[tuple[str, int]] = []
        end = len(self._places)
        for root, text in reversed(documents):
            if text.strip() and (start := self._find(text, end)) >= 0:
                found.append((root, self._places[end := start]))
        confidence, before = {}, prefill.encode()
        for root, begin in reversed(found):
            shift = begin - len(before)
            for pointer, lead, start, stop in self._values(before + self._text[begin:], root):
                if stop > len(before):
                    is_number = self._text[stop + shift - 1 : stop + shift].isdigit()
                    lead, start = (max(offset + shift, begin * (not before)) for offset in (lead, start))
                    confidence[pointer] = self._probability(lead, start, stop + shift, is_number)
        return confidence

    def of_translated_calls(self, parser: AnswerParser, count: int) -> dict[str, float]:
        """For the first `count` calls, whose JSON the model did not write. A value lies where `parser` gave it."""
        confidence = {}
        for index, (arguments, ends) in enumerate(_replayed(parser, self._text)[:count]):
            for pointer, lead, start, stop in self._values(bytes(arguments), f"/{index}"):
                begin, end = ends[lead - 1], ends[stop - 1]
                if self._text[end - 1] in _AFTER_A_VALUE and arguments[start] not in b"[{":
                    end -= 1
                confidence[pointer] = self._probability(begin, begin, end, self._text[end - 1 : end].isdigit())
        return confidence

    def _values(self, text: bytes, root: str) -> Iterator[tuple[str, int, int, int]]:
        for value in _values(text, root):
            self._room -= len(value[0])
            if self._room < 0:
                raise RequestError(
                    f"the pointers of the confidence are over the limit of {MAX_POINTER_BYTES >> 20} MiB for one "
                    "request; use shorter keys, less nesting or a lower n"
                )
            yield value

    def _find(self, text: str, end: int) -> int:
        """The last place of `text` before `end`, counted in bytes that are not whitespace."""
        return self._letters.rfind(text.encode().translate(None, _SPACE), 0, end)

    def _probability(self, lead: int, start: int, end: int, is_number: bool) -> float:
        """The value is at `start`, and its gap at `lead`. A number is settled only by the token after it."""
        total = 1.0
        for index in range(bisect_right(self._starts, lead) - 1, len(self._logprobs)):
            if (at := self._starts[index]) > end or (at == end and not is_number):
                break
            own = self._logprobs[index]
            chance = math.exp(own.logprob)
            if chance < 0.9999:
                wanted = self._text[at : min(end, at + 256)]
                agreeing = (p for token, p in own.top if _agrees(self._pieces[token], wanted, at <= start, is_number))
                chance = max(chance, min(1.0, sum(map(math.exp, agreeing))))
            total *= chance * own.share
        return round(total, 4)


def _replayed(parser: AnswerParser, text: bytes) -> list[tuple[bytearray, list[int]]]:
    """Each call's arguments, and for each of their bytes how much of `text` had been read when it came."""
    calls: list[tuple[bytearray, list[int]]] = []
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for end in range(1, len(text) + 1):
        for delta in parser.feed(decoder.decode(text[end - 1 : end]), ()):
            if isinstance(delta, CallStart):
                calls.append((bytearray(), []))
            elif isinstance(delta, CallArguments):
                calls[-1][0].extend(given := delta.text.encode())
                calls[-1][1].extend([end] * len(given))
    return calls


def _agrees(piece: bytes, wanted: bytes, in_gap: bool, is_number: bool) -> bool:
    if in_gap:
        piece, wanted = _without_gap(piece), _without_gap(wanted)
    if len(piece) <= len(wanted):
        return wanted.startswith(piece)
    return piece.startswith(wanted) and not (is_number and piece.startswith(_NUMBER_BYTES, len(wanted)))


def _without_gap(text: bytes) -> bytes:
    """Whitespace up to the first quote or so is layout."""
    return re.sub(rb'^("?[\s:,\[]*)', lambda match: match[0].translate(None, _SPACE), text)


def _values(text: bytes, root: str) -> Iterator[tuple[str, int, int, int]]:
    """Each finished scalar or empty container: its pointer, and where its gap begins, it begins and it ends."""
    path: list[int | str | None] = []
    at = 0
    while match := _TOKEN.match(text, at):
        token, at = match[1], match.end()
        if token in (b"{", b"["):
            path.append(None if token == b"{" else 0)
        elif token in (b"}", b"]"):
            del path[-1:]
        elif token == b"," and path:
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = json.loads(token).replace("~", "~0").replace("/", "~1")
        elif token != b":":
            yield root + "".join(f"/{step}" for step in path), match.start(), match.start(1), at
        if not path:
            return
