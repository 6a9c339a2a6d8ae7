"""Which values of a record equal its label."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from bulkhead.extraction.pointers import child, leaves
from bulkhead.spans.words import word_key

_MAX_HOLDERS = 50
"""A value that more items than this have is no help in pairing them."""


class Place(NamedTuple):
    field: str
    """With `*` for each index."""
    in_label: str | None
    in_record: str | None
    """Each is a pointer, or None for an item that the one has and the other lacks."""

    def below(self, name: str) -> "Place":
        return Place(*(None if pointer is None else child(pointer, name) for pointer in self))  # type: ignore[arg-type]

    def item(self, in_label: int | None, in_record: int | None) -> "Place":
        pairs = ((self.in_label, in_label), (self.in_record, in_record))
        label, record = (None if None in (pointer, index) else f"{pointer}/{index}" for pointer, index in pairs)
        return Place(f"{self.field}/*", label, record)


class Mark(NamedTuple):
    place: Place
    expected: Any
    found: Any

    @property
    def is_right(self) -> bool:
        return comparable(self.expected) == comparable(self.found)


def comparable(value: Any) -> Any:
    """Strings are compared apart from case, spacing and punctuation. Every way to say nothing is the same."""
    if value is None or value in ("", [], {}):
        return None
    return (
        word_key(value) if isinstance(value, str) else repr(value) if isinstance(value, bool | dict | list) else value
    )


def marks(expected: Any, found: Any, place: Place = Place("", "", "")) -> Iterator[Mark]:  # noqa: B008
    """Only the fields that the label has. The order of a list's items does not count."""
    if isinstance(expected, dict) or (isinstance(found, dict) and expected is None):
        fields = found if isinstance(found, dict) else {}
        for name in expected or fields:
            yield from marks(expected and expected[name], fields.get(name), place.below(name))
    elif any(isinstance(each, list) and each for each in (expected, found)):
        wanted, given = (
            [] if each is None else each if isinstance(each, list) else [each] for each in (expected, found)
        )
        for left, right in _pairs(wanted, given):
            items = None if left is None else wanted[left], None if right is None else given[right]
            yield from (
                mark
                for mark in marks(*items, place.item(left, right))
                if None not in (left, right) or not mark.is_right
            )
    else:
        yield Mark(place, expected, found)


def _pairs(wanted: list[Any], given: list[Any]) -> Iterator[tuple[int | None, int | None]]:
    """Equal items first, then those with the most values in common, and then the rest, each without a partner."""
    keys = [
        [frozenset((at, comparable(value)) for at, value in leaves(item)) for item in items]
        for items in (wanted, given)
    ]
    holders, partners = defaultdict(list), dict[int, int]()
    for right, key in reversed(list(enumerate(keys[1]))):
        holders[key].append(right)
    for left, key in enumerate(keys[0]):
        if holders[key]:
            partners[left] = holders[key].pop()
    free = set(range(len(given))) - set(partners.values())
    by_value = defaultdict(list)
    for right in sorted(free):
        for pair in keys[1][right]:
            by_value[pair].append(right)
    shared: Counter[tuple[int, int]] = Counter(
        (left, right)
        for left, key in enumerate(keys[0])
        if left not in partners
        for pair in key
        if pair[1] is not None and len(by_value[pair]) <= _MAX_HOLDERS
        for right in by_value[pair]
    )
    for left, right in sorted(shared, key=lambda pair: (-shared[pair], pair)):
        if left not in partners and right in free:
            partners[left] = right
            free.remove(right)
    yield from ((left, partners.get(left)) for left in range(len(wanted)))
    yield from ((None, right) for right in sorted(free))
