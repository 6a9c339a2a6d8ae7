"""A schema's meaning as a union of shapes: each is the values of one JSON type that meet some flat conditions."""

import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from bulkhead.guides.frontends.schema.document import Subschema
from bulkhead.guides.ir.automata import matches
from bulkhead.guides.ir.expressions import ANY_TEXT, Expr


class Values(NamedTuple):
    """The values that satisfy all of `schemas` and none of `excluded`. Left unevaluated, for recursion."""

    schemas: tuple[Subschema, ...] = ()
    excluded: tuple["Values", ...] = ()

    @property
    def path(self) -> str:
        return self.schemas[0].path if self.schemas else "#"

    @property
    def depth(self) -> int:
        return 1 + max((inner.depth for inner in self.excluded), default=0)


ANYTHING = Values()
NEVER = Values((Subschema("#", {"enum": []}),))


def values_of(schema: Subschema | None) -> Values:
    return Values((schema,)) if schema and schema.keywords else ANYTHING


def both(first: Values, second: Values) -> Values:
    if ANYTHING in (first, second):
        return second if first == ANYTHING else first
    schemas, excluded = dict.fromkeys(first.schemas + second.schemas), dict.fromkeys(first.excluded + second.excluded)
    return Values(tuple(schemas), tuple(excluded))


def minus(first: Values, second: Values) -> Values:
    return NEVER if both(first, second) == first else both(first, Values((), (second,)))


def exact(number: float) -> Fraction:
    """The decimal that the schema's author wrote, not the nearest binary fraction."""
    return Fraction(str(number))


@dataclass(frozen=True, eq=False)
class Constants:
    """Listed scalars of one type."""

    type: str
    members: tuple[Any, ...]


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool = False


@dataclass(frozen=True, eq=False)
class Numbers:
    type = "number"
    low: Bound | None = None
    high: Bound | None = None
    whole: bool | None = None
    """True for integers only, False for all but integers."""
    steps: tuple[float, ...] = ()
    texts: Expr = ANY_TEXT
    """How it may be written, beyond what JSON Schema can say."""

    def admits(self, number: float) -> bool:
        value = exact(number)
        return (
            (not self.low or value > self.low.value or (value == self.low.value and not self.low.exclusive))
            and (not self.high or value < self.high.value or (value == self.high.value and not self.high.exclusive))
            and self.whole in (None, value.denominator == 1)
            and not any(value % exact(step) for step in self.steps)
        )


@dataclass(frozen=True, eq=False)
class Strings:
    type = "string"
    language: Expr = ANY_TEXT
    low: int = 0
    high: int | None = None
    from_input: bool = False

    def admits(self, text: str) -> bool:
        fits = self.low <= len(text) and (self.high is None or len(text) <= self.high)
        return fits and (self.language == ANY_TEXT or matches(self.language, text))


class Contains(NamedTuple):
    values: Values
    low: int = 1
    high: int | None = None


@dataclass(frozen=True, eq=False)
class Arrays:
    type = "array"
    prefix: tuple[Values, ...] = ()
    rest: Values = ANYTHING
    low: int = 0
    high: int | None = None
    contains: tuple[Contains, ...] = ()
    unique: bool = False
    evaluated: bool = False
    """Whether a keyword has spoken of `rest`, which `unevaluatedItems` then leaves alone."""

    def item(self, index: int) -> Values:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Others(NamedTuple):
    """What one subschema says of the properties that it does not name."""

    patterns: tuple[tuple[str, Values], ...]
    additional: Values


@dataclass(frozen=True, eq=False)
class Objects:
    type = "object"
    named: dict[str, Values] = field(default_factory=dict)
    """For each key that is treated apart, everything that its value must satisfy."""
    declared: tuple[str, ...] | None = None
    """The keys of `properties`, in the order in which they are written; None without that keyword."""
    listed: tuple[str, ...] = ()
    """The keys of `required`, which count as declared."""
    present: tuple[str, ...] = ()
    """The keys that must be there, whether by `required` or so as to fail another schema."""
    others: tuple[Others, ...] = ()
    invites_others: bool = False
    """Whether the schema has `additionalProperties`. If that is false, `others` admits none anyway."""
    witness: Values | None = None
    """Some key that is not in `named` must have such a value, so as to fail another schema."""
    names: Values = ANYTHING
    low: int = 0
    high: int | None = None

    @property
    def patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for others in self.others for pattern, _ in others.patterns))

    def value(self, key: str) -> Values:
        if key in self.named:
            return self.named[key]
        return self.other_value({pattern for pattern in self.patterns if re.search(pattern, key)})

    def other_value(self, matched: set[str]) -> Values:
        """The value of a key that is not named and that matches just these patterns."""
        result = ANYTHING
        for others in self.others:
            for values in [values for pattern, values in others.patterns if pattern in matched] or [others.additional]:
                result = both(result, values)
        return result


Shape = Constants | Numbers | Strings | Arrays | Objects

EVERY_TYPE: dict[str, Shape] = {
    "object": Objects(),
    "array": Arrays(),
    "string": Strings(),
    "number": Numbers(),
    "boolean": Constants("boolean", (True, False)),
    "null": Constants("null", (None,)),
}
