"""Intersection and difference of two shapes of one type."""

from typing import Any

from bulkhead.guides.frontends.schema.shapes import (
    ANYTHING,
    EVERY_TYPE,
    NEVER,
    Arrays,
    Bound,
    Constants,
    Contains,
    Numbers,
    Objects,
    Shape,
    Strings,
    Values,
    both,
    exact,
    minus,
)
from bulkhead.guides.ir.expressions import ANY_TEXT, every, negate, words


class TooHardError(Exception):
    """The result has no shapes of a useful size. The keyword is then left to the final validation."""


def _least(first: int | None, second: int | None) -> int | None:
    return min((bound for bound in (first, second) if bound is not None), default=None)


def _joined(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(first + second))


def _in_order(first: tuple[str, ...] | None, second: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """A schema that only narrows some of the other's properties leaves their order alone."""
    if first is None or (second and set(first) < set(second)):
        return second
    return _joined(first, second or ())


def _filtered(constants: Constants, other: Any, keep: bool) -> Constants:
    admits = set(other.members).__contains__ if isinstance(other, Constants) else other.admits
    return Constants(constants.type, tuple(member for member in constants.members if admits(member) == keep))


def intersect(first: Shape, second: Shape) -> Shape:
    """The properties of `first` come before those of `second`."""
    if first is EVERY_TYPE[first.type] or second is EVERY_TYPE[first.type]:
        return second if first is EVERY_TYPE[first.type] else first
    match first, second:
        case Constants(_, members), Strings(from_input=True) as quoted:
            return Strings(words(filter(quoted.admits, members)), from_input=True)
        case Constants() as constants, other:
            return _filtered(constants, other, keep=True)
        case _, Constants():
            return intersect(second, first)
        case Numbers() as a, Numbers() as b if {a.whole, b.whole} != {True, False}:
            low = max(filter(None, (a.low, b.low)), default=None)
            high = min(filter(None, (a.high, b.high)), key=lambda end: (end.value, not end.exclusive), default=None)
            whole = b.whole if a.whole is None else a.whole
            return Numbers(low, high, whole, _joined(a.steps, b.steps), every(a.texts, b.texts))
        case Strings() as a, Strings() as b:
            language = every(a.language, b.language)
            return Strings(language, max(a.low, b.low), _least(a.high, b.high), a.from_input or b.from_input)
        case Arrays() as a, Arrays() as b:
            length = max(len(a.prefix), len(b.prefix))
            return Arrays(
                prefix=tuple(both(a.item(index), b.item(index)) for index in range(length)),
                rest=both(a.rest, b.rest),
                low=max(a.low, b.low),
                high=_least(a.high, b.high),
                contains=_joined(a.contains, b.contains),
                unique=a.unique or b.unique,
                evaluated=a.evaluated or b.evaluated,
            )
        case Objects() as a, Objects() as b:
            return Objects(
                named={key: both(a.value(key), b.value(key)) for key in a.named | b.named},
                declared=_in_order(a.declared, b.declared),
                listed=_joined(a.listed, b.listed),
                present=_joined(a.present, b.present),
                others=_joined(a.others, b.others),
                invites_others=a.invites_others or b.invites_others,
                witness=both(a.witness, b.witness) if a.witness and b.witness else a.witness or b.witness,
                names=both(a.names, b.names),
                low=max(a.low, b.low),
                high=_least(a.high, b.high),
            )
    return Constants(first.type, ())


def subtract(first: Shape, second: Shape) -> list[Shape]:
    """`first`, once for each way to fail `second`. Some of the results may be empty."""
    if isinstance(first, Constants):
        return [_filtered(first, second, keep=False)]
    return [intersect(first, failure) for failure in _failures(second, first)]


def _failures(shape: Shape, within: Shape) -> list[Shape]:
    match shape:
        case Constants("string", members):
            return [Strings(negate(words(members)))]
        case Constants(_, members):
            cuts = [None, *(Bound(value, True) for value in sorted(map(exact, members))), None]
            return [Numbers(cuts[index], cuts[index + 1]) for index in range(len(cuts) - 1)]
        case Numbers(low, high, whole, steps):
            if steps:
                raise TooHardError
            return [
                *([Numbers(high=Bound(low.value, not low.exclusive))] if low else []),
                *([Numbers(low=Bound(high.value, not high.exclusive))] if high else []),
                *([Numbers(whole=not whole)] if whole is not None else []),
            ]
        case Strings(language):
            if shape.from_input:
                raise TooHardError
            return [*_wrong_sizes(shape), *([Strings(negate(language))] if language != ANY_TEXT else [])]
        case Arrays():
            return [*_wrong_sizes(shape), *_array_failures(shape, within)]
        case Objects():
            return [*_wrong_sizes(shape), *_object_failures(shape, within)]


def _wrong_sizes(shape: Strings | Arrays | Objects) -> list[Shape]:
    short: list[Shape] = [type(shape)(high=shape.low - 1)] if shape.low else []
    return short if shape.high is None else [*short, type(shape)(low=shape.high + 1)]


def _array_failures(shape: Arrays, within: Any) -> list[Shape]:
    failures: list[Shape] = [
        Arrays((ANYTHING,) * index + (minus(ANYTHING, item),), low=index + 1) for index, item in enumerate(shape.prefix)
    ]
    ends_in_prefix = shape.high is not None and shape.high <= len(shape.prefix)
    if shape.rest != ANYTHING and not ends_in_prefix:
        if shape.prefix:
            raise TooHardError
        wrong_item = minus(ANYTHING if within.prefix else within.rest, shape.rest)
        failures.append(Arrays(low=1, contains=(Contains(wrong_item),)))
    if shape.unique and not within.unique:
        raise TooHardError
    for values, low, high in shape.contains:
        if low:
            few = Arrays(rest=minus(ANYTHING, values)) if low == 1 else Arrays(contains=(Contains(values, 0, low - 1),))
            failures.append(few)
        if high is not None:
            failures.append(Arrays(contains=(Contains(values, high + 1),)))
    return failures


def with_key(key: str, values: Values = ANYTHING) -> Objects:
    return Objects({key: values}, present=(key,))


def without_key(key: str) -> Objects:
    return Objects({key: NEVER})


def _object_failures(shape: Objects, within: Any) -> list[Shape]:
    if shape.witness or minus(within.names, shape.names) != NEVER:
        raise TooHardError
    keys = within.named | shape.named
    failures: list[Shape] = [without_key(key) for key in shape.present if key not in within.present]
    for key in keys:
        if (wrong := minus(within.value(key), shape.value(key))) != NEVER:
            failures.append(with_key(key, wrong))
    if not set(shape.others) <= set(within.others):
        if shape.patterns:
            raise TooHardError
        wrong = minus(ANYTHING, shape.other_value(set()))
        failures.append(Objects(dict.fromkeys(keys, ANYTHING), witness=wrong))
    return failures
