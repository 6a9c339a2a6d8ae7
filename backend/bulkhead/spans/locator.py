"""The span of each value of an answer: of the places that spell it, the likeliest."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from decimal import Decimal
from itertools import groupby, islice
from typing import NamedTuple

from bulkhead.errors import RequestError
from bulkhead.protocol.spans import AnswerValue, Span
from bulkhead.spans.dates import DateIndex, is_moment
from bulkhead.spans.likelihood import is_embedded, label_score
from bulkhead.spans.numbers import NumberIndex
from bulkhead.spans.words import WordIndex
from bulkhead_render import ChatRequest, Prompt
from bulkhead_render.request.sources import input_messages

MAX_VALUES = 4096
MAX_MATCHES = 1 << 17
"""Both are of all a request's samples. The work is done on the thread that sends every request's responses."""
_MAX_MATCHES_EACH = 2048
"""How many are looked at for one spelling in one source."""
_MAX_COMPARED = 32
"""How many places are weighed for one value: those around its neighbours, or else the first and the last."""


class Source:
    def __init__(self, kind: str, index: int, text: str) -> None:
        """`kind` is "message" or "document"."""
        self.name = {kind: index}
        self.text = text
        self._words, self._numbers, self._dates = WordIndex(text), NumberIndex(text), DateIndex(text)

    def find(self, value: str | Decimal) -> list[range | None]:
        """None for each near miss."""
        indices = [self._numbers.find(value)] if isinstance(value, Decimal) else [self._words.find(value)]
        if isinstance(value, str) and is_moment(value):
            indices.append(self._dates.find(value))
        return [match for matches in indices for match in islice(matches, _MAX_MATCHES_EACH)]


def sources_of(prompt: Prompt, chat: ChatRequest | None) -> list[Source]:
    """The likeliest last. A text prompt counts as one message."""
    if not chat:
        return [Source("message", 0, prompt.text[prompt.listing_length :])]
    sources = [Source("message", index, text) for index, text in input_messages(chat).items()]
    documents = chat.template_kwargs.get("documents")
    for index, document in enumerate(documents if isinstance(documents, list) else ()):
        if isinstance(text := document.get("text") if isinstance(document, dict) else document, str):
            sources.append(Source("document", index, text))
    return sources


class _Place(NamedTuple):
    source: int
    start: int
    end: int


class Locator:
    """For all the samples of one prompt."""

    def __init__(self, sources: Sequence[Source], samples: int = 1) -> None:
        self._sources = sources
        self._most_values = MAX_VALUES // samples
        self._matches_left = MAX_MATCHES
        self._found: dict[tuple[str | Decimal, str | None], list[_Place]] = {}

    def locate(self, values: Sequence[AnswerValue]) -> dict[str, Span | None]:
        """Within each object, the values with the fewest places go first, and then draw the others to them."""
        if len(values) > self._most_values:
            raise RequestError(f"spans are found for at most {MAX_VALUES} values in one request; lower n or max_tokens")
        chosen: dict[str, _Place] = {}
        taken: set[_Place] = set()
        last_items: dict[str, _Place] = {}
        """For each list, where its latest item lies."""
        for owner, members in groupby(values, _owner):
            list_pointer, _, index = owner.rpartition("/")
            is_item, anchor = index.isdecimal(), None
            previous = last_items.get(list_pointer) if is_item else None
            for value in sorted(members, key=lambda value: (len(self._places(value)), -len(str(value.value)))):
                if not (places := _around(self._places(value), anchor or previous)):
                    continue
                scores = [
                    self._own_score(value, place)
                    + (self._nearness(place, anchor, is_item) if anchor else _succession(place, previous))
                    - (3 if place in taken else 0)
                    for place in places
                ]
                place = chosen[value.pointer] = places[scores.index(max(scores))]
                taken.add(place)
                anchor = anchor or place
            if anchor and is_item:
                last_items[list_pointer] = anchor
        return {each.pointer: self._span(chosen[each.pointer]) if each.pointer in chosen else None for each in values}

    def _places(self, value: AnswerValue) -> list[_Place]:
        if isinstance(value.value, bool) or not isinstance(value.value, str | int | Decimal):
            return []
        wanted = value.value if isinstance(value.value, str) else Decimal(value.value)
        if (key := (wanted, value.written)) not in self._found:
            self._found[key] = self._search(wanted) or (self._search(value.written) if value.written else [])
        return self._found[key]

    def _search(self, wanted: str | Decimal) -> list[_Place]:
        places: set[_Place] = set()
        for number, source in enumerate(self._sources):
            matches = source.find(wanted)
            places.update(_Place(number, match.start, match.stop) for match in matches if match)
            self._matches_left -= 1 + len(matches)
            if self._matches_left < 0:
                raise RequestError(f"the answer's values stand in over {MAX_MATCHES} places, the limit for spans")
        return sorted(places)

    def _own_score(self, value: AnswerValue, place: _Place) -> float:
        text = self._sources[place.source].text
        is_verbatim = text[place.start : place.end] in (str(value.value), value.written)
        score = 2 * label_score(text, place.start, value.pointer) + (0.5 if is_verbatim else 0)
        score += 2 if place.source == len(self._sources) - 1 else place.source / len(self._sources)
        return score - (1 if is_embedded(text, range(place.start, place.end)) else 0)

    def _nearness(self, place: _Place, anchor: _Place, is_item: bool) -> float:
        """The values of a list's item lie close together. Those of a whole record need not."""
        if not is_item:
            return 0
        if place.source != anchor.source:
            return -10
        start, end = sorted((place.start, anchor.start))
        is_same_line = end - start < 500 and self._sources[place.source].text.find("\n", start, end) < 0
        gap = max(0, place.start - anchor.end, anchor.start - place.end)
        return (2 if is_same_line else 0) - math.log1p(gap / 20)

    def _span(self, place: _Place) -> Span:
        source = self._sources[place.source]
        return source.name | {"start": place.start, "end": place.end, "text": source.text[place.start : place.end]}


def _owner(value: AnswerValue) -> str:
    """The pointer of its object. A scalar in a list stands alone."""
    parent, _, name = value.pointer.rpartition("/")
    return value.pointer if name.isdecimal() else parent


def _around(places: list[_Place], centre: _Place | None) -> list[_Place]:
    if not centre:
        return sorted({*places[: _MAX_COMPARED // 2], *places[-_MAX_COMPARED // 2 :]})
    middle = bisect_left(places, centre)
    return places[max(0, middle - _MAX_COMPARED // 2) : middle + _MAX_COMPARED // 2]


def _succession(place: _Place, previous: _Place | None) -> float:
    """A list's items mostly follow the order of the text."""
    return 2 if previous and place > previous else 0
