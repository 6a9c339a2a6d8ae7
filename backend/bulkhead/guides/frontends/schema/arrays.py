"""The rules for an array: a state machine over its items."""

import math
from collections.abc import Iterable
from typing import Any

from bulkhead.guides.frontends.schema.builder import Builder
from bulkhead.guides.frontends.schema.shapes import Arrays, Constants, Numbers, Values, both, minus
from bulkhead.guides.ir.expressions import EMPTY, NOTHING, Expr, Text, alt, repeat, seq
from bulkhead.guides.ir.quoting import dumps

MAX_STATES = 1024
MAX_UNIQUE = 8
"""`uniqueItems` takes a state for each subset of the possible items."""


def _listed(shape: object) -> Iterable[Any] | None:
    """The values of a shape that has few: constants, or a short range of integers."""
    if isinstance(shape, Numbers) and shape.whole and shape.low and shape.high:
        low, high = math.floor(shape.low.value), math.ceil(shape.high.value)
        return list(filter(shape.admits, range(low, high + 1))) if high - low <= 8 * MAX_UNIQUE else None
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
        self._members = self._few_members() if shape.unique else None
        if shape.unique and self._members is None and (shape.high is None or shape.high > 1):
            builder.leave_to_validator("uniqueItems", path)

    def write(self) -> Expr:
        opening = self._builder.marks.brackets[0]
        if self._members is not None:
            return seq(opening, self._distinct(self._members, 0))
        return seq(opening, self._after(0, (0,) * len(self._contains)))

    def _few_members(self) -> tuple[str, ...] | None:
        shapes = self._builder.evaluator.shapes(self._shape.rest)
        listed = [each for shape in shapes if (each := _listed(shape)) is not None]
        members = {(isinstance(member, bool), member): member for each in listed for member in each}
        fits = len(listed) == len(shapes) and len(members) <= MAX_UNIQUE
        return tuple(map(dumps, members.values())) if fits and not (self._shape.prefix or self._contains) else None

    def _step(self, count: int, items: list[Expr], may_end: bool = True) -> Expr:
        """After `count` items: the end, or one of `items`."""
        marks, shape = self._builder.marks, self._shape
        more = NOTHING if count == shape.high else seq(marks.comma if count else EMPTY, alt(*items))
        return alt(marks.brackets[1] if may_end and count >= shape.low else NOTHING, more)

    def _distinct(self, unused: tuple[str, ...], count: int) -> Expr:
        def write() -> Expr:
            rests = {text: tuple(other for other in unused if other != text) for text in unused}
            more = count != self._shape.high
            return self._step(
                count, [seq(Text(t), self._distinct(rest, count + 1)) for t, rest in rests.items() if more]
            )

        return self._builder.rule((self._shape, unused), write)

    def _after(self, count: int, hits: tuple[int, ...]) -> Expr:
        """The rest of the array after `count` items, of which `hits` met each `contains`."""
        builder, shape = self._builder, self._shape

        def write() -> Expr:
            if count >= max(len(shape.prefix), 1) and not self._contains:
                more = seq(builder.marks.comma, builder.value(shape.rest))
                times = repeat(more, max(shape.low - count, 0), None if shape.high is None else shape.high - count)
                return seq(times, builder.marks.brackets[1])
            following = min(count + 1, max(self._counted, len(shape.prefix), 1))
            kinds = [] if count == shape.high else self._kinds(shape.item(count), hits)
            items = [seq(builder.value(values), self._after(following, after)) for values, after in kinds]
            return self._step(
                count, items, all(hit >= each.low for hit, each in zip(hits, self._contains, strict=True))
            )

        return builder.rule((shape, count, hits), write)

    def _kinds(self, item: Values, hits: tuple[int, ...]) -> list[tuple[Values, tuple[int, ...]]]:
        """Each way in which the next item can meet or miss the `contains` keywords, with the hits after it."""
        kinds: list[tuple[Values, tuple[int, ...]]] = [(item, ())]
        for hit, (wanted, low, high) in zip(hits, self._contains, strict=True):
            misses = [(values if high is None else minus(values, wanted), (*after, hit)) for values, after in kinds]
            counts = hit < (low if high is None else high)
            kinds = misses + [(both(values, wanted), (*after, hit + 1)) for values, after in kinds if counts]
        return kinds
