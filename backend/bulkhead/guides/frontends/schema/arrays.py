"""The rules for an array: a state machine over its items."""

import math
from collections.abc import Iterable
from typing import Any

from bulkhead.guides.frontends.schema.builder import Builder
from bulkhead.guides.frontends.schema.shapes import Arrays, Constants, Numbers, Values, both, minus
from bulkhead.guides.ir.expressions import EMPTY, NOTHING, Expr, Scope, alt, repeat, seq

MAX_STATES = 1024
_MAX_LISTED = 1000


def _listed(shape: object) -> Iterable[Any] | None:
    """The values of a shape that has few: constants, or a short range of integers."""
    if isinstance(shape, Numbers) and shape.whole and shape.low and shape.high:
        low, high = math.floor(shape.low.value), math.ceil(shape.high.value)
        return list(filter(shape.admits, range(low, high + 1))) if high - low <= _MAX_LISTED else None
    return shape.members if isinstance(shape, Constants) else None


class ArrayRules:
    def __init__(self, builder: Builder, shape: Arrays, path: str) -> None:
        self._builder, self._shape = builder, shape
        self._counted = shape.low if shape.high is None else shape.high
        self._contains = shape.contains
        states = max(self._counted, len(shape.prefix)) + 1
        for each in shape.contains:
            states *= 2 * (1 + (each.low if each.high is None else each.high))
        if shape.contains and states > 4 * MAX_STATES:
            self._contains = ()
            builder.leave_to_validator("contains", path)
        self._unique = shape.unique and (shape.high is None or shape.high > 1)
        self._path = path

    def write(self) -> Expr:
        if self._unique and not self._shape.prefix and self._shape.low > self._possible_items():
            return NOTHING
        array = seq(self._builder.marks.brackets[0], self._after(0, (0,) * len(self._contains)))
        return Scope(array) if self._unique else array

    def _possible_items(self) -> float:
        listed = list(map(_listed, self._builder.evaluator.shapes(self._shape.rest)))
        members = {(isinstance(member, bool), member) for each in listed for member in each or ()}
        return math.inf if None in listed else len(members)

    def _item(self, values: Values) -> Expr:
        item = self._builder.value(values)
        return self._builder.distinct(item, f"uniqueItems at {self._path}") if self._unique else item

    def _step(self, count: int, items: list[Expr], may_end: bool) -> Expr:
        """After `count` items: the end, or one of `items`."""
        marks, shape = self._builder.marks, self._shape
        more = NOTHING if count == shape.high else seq(marks.comma if count else EMPTY, alt(*items))
        return alt(marks.brackets[1] if may_end and count >= shape.low else NOTHING, more)

    def _after(self, count: int, hits: tuple[int, ...]) -> Expr:
        """The rest of the array after `count` items, of which `hits` met each `contains`."""
        builder, shape = self._builder, self._shape

        def write() -> Expr:
            if count >= max(len(shape.prefix), 1) and not self._contains:
                more = seq(builder.marks.comma, self._item(shape.rest))
                times = repeat(more, max(shape.low - count, 0), None if shape.high is None else shape.high - count)
                return seq(times, builder.marks.brackets[1])
            following = min(count + 1, max(self._counted, len(shape.prefix), 1))
            kinds = [] if count == shape.high else self._kinds(shape.item(count), hits)
            items = [seq(self._item(values), self._after(following, after)) for values, after in kinds]
            has_enough = all(hit >= each.low for hit, each in zip(hits, self._contains, strict=True))
            return self._step(count, items, may_end=has_enough)

        return builder.rule((shape, count, hits), write)

    def _kinds(self, item: Values, hits: tuple[int, ...]) -> list[tuple[Values, tuple[int, ...]]]:
        """Each way in which the next item can meet or miss the `contains` keywords, with the hits after it."""
        kinds: list[tuple[Values, tuple[int, ...]]] = [(item, ())]
        for hit, (wanted, low, high) in zip(hits, self._contains, strict=True):
            misses = [(values if high is None else minus(values, wanted), (*after, hit)) for values, after in kinds]
            counts = hit < (low if high is None else high)
            kinds = misses + [(both(values, wanted), (*after, hit + 1)) for values, after in kinds if counts]
        return kinds
