"""Resolves references and logical keywords into a union of shapes.

Where that would take too many shapes, a keyword is skipped and noted. The union is then too wide, never too narrow.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from bulkhead.guides.frontends.schema.algebra import TooHardError, intersect, subtract, with_key, without_key
from bulkhead.guides.frontends.schema.document import REFERENCES, Subschema
from bulkhead.guides.frontends.schema.keywords import constant_shapes, own_shapes, unenforced
from bulkhead.guides.frontends.schema.shapes import (
    ANYTHING,
    EVERY_TYPE,
    Arrays,
    Constants,
    Numbers,
    Objects,
    Others,
    Shape,
    Strings,
    Values,
    both,
    values_of,
)
from bulkhead.guides.ir.expressions import NOTHING

MAX_SHAPES = 64
"""How far one keyword may multiply the alternatives."""
MAX_NEGATIONS = 4
"""Recursive schemas can nest negations without end."""
MAX_WORK = 300_000
"""Properties and shapes compared, about a second, after which `oneOf`, `not` and `if` are left to the validator."""

_EVERYTHING = list(EVERY_TYPE.values())
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


class _CircularError(Exception):
    """A look at a child led back to a schema whose shapes are not known yet."""


class Evaluator:
    def __init__(self) -> None:
        self.skipped: dict[str, None] = {}
        """Each as "keyword at path"."""
        self._known: dict[Values, list[Shape]] = {}
        self._too_wide: set[Values] = set()
        self._open: list[Values] = []
        self._empty: dict[Values, bool] = {}
        self._work = 0

    def shapes(self, values: Values) -> list[Shape]:
        if values not in self._known:
            if values in self._open:
                raise _CircularError
            self._open.append(values)
            try:
                self._known[values] = self._evaluate(values)
            finally:
                self._open.pop()
        return self._known[values]

    def is_empty(self, values: Values) -> bool:
        """Whether it is certain that there is no such value."""
        if values not in self._empty:
            self._empty[values] = False
            try:
                self._empty[values] = all(map(self._is_void, self.shapes(values)))
            except _CircularError:
                return False
        return self._empty[values]

    def _part(self, values: Values) -> list[Shape]:
        """The shapes of a part of the schema under evaluation."""
        shapes = self.shapes(values)
        if values in self._too_wide:
            self._too_wide.add(self._open[-1])
        return shapes

    def _skip(self, keyword: str, path: str) -> None:
        self.skipped[f"{keyword} at {path}"] = None
        self._too_wide.add(self._open[-1])

    def _evaluate(self, values: Values) -> list[Shape]:
        if len(values.schemas) == 1 and not values.excluded:
            shapes = own_shapes(values.schemas[0].keywords)
            for keyword in unenforced(values.schemas[0].keywords):
                self._skip(keyword, values.path)
            steps = self._steps(values.schemas[0])
        else:
            shapes = _EVERYTHING
            steps = iter(
                [("allOf", partial(self._and, Values((schema,)))) for schema in values.schemas]
                + [("not", partial(self._not, excluded)) for excluded in values.excluded]
            )
        shapes = [shape for shape in shapes if not _is_plainly_void(shape)]
        for keyword, step in steps:
            if not shapes:
                break
            try:
                shapes = step(shapes)
            except TooHardError:
                self._skip(keyword, values.path)
        return shapes

    def _steps(self, schema: Subschema) -> Iterator[tuple[str, Callable[[list[Shape]], list[Shape]]]]:
        keywords = schema.keywords
        for keyword in ("const", "enum"):
            if keyword in keywords:
                members = keywords[keyword] if keyword == "enum" else [keywords[keyword]]
                yield keyword, partial(self._product, constant_shapes(members, schema.path))
        # Properties are generated in the order in which they are written, whichever keyword brings them.
        order = list(keywords)
        split = order.index("properties") if "properties" in keywords else 0
        for group, leads in ((order[:split][::-1], True), (order[split:], False)):
            for keyword in group:
                value = keywords[keyword]
                if keyword in REFERENCES or keyword == "allOf":
                    parts = value if keyword == "allOf" else [value]
                    for part in parts[::-1] if leads else parts:
                        yield keyword, partial(self._and, values_of(part), leads=leads)
                elif keyword in ("anyOf", "oneOf"):
                    yield keyword, partial(self._union, keyword, schema, leads)
        if "if" in keywords:
            condition, then, otherwise = (values_of(keywords.get(word)) for word in ("if", "then", "else"))
            yield "if", partial(self._conditional, condition, then, otherwise)
        for keyword in _DEPENDENCIES:
            for key, needs in keywords.get(keyword, {}).items():
                needs = needs if isinstance(needs, Subschema) else Subschema(schema.path, {"required": needs})
                yield keyword, partial(self._dependency, key, values_of(needs))
        if "not" in keywords:
            yield "not", partial(self._not, values_of(keywords["not"]))
        for keyword, close in (("unevaluatedProperties", _close_object), ("unevaluatedItems", _close_array)):
            if keyword in keywords:
                yield keyword, partial(_each, close, values_of(keywords[keyword]))

    def _and(self, values: Values, shapes: list[Shape], leads: bool = False) -> list[Shape]:
        """If `values` leads, its properties come before those of `shapes`."""
        others = self._part(values)
        return self._product(others, shapes) if leads else self._product(shapes, others)

    def _product(self, firsts: list[Shape], seconds: list[Shape]) -> list[Shape]:
        shapes = []
        for first in firsts:
            joined = (self._intersect(first, second) for second in seconds if first.type == second.type)
            shapes += [shape for shape in joined if not _is_plainly_void(shape)]
            if len(shapes) > MAX_SHAPES + len(firsts) + len(seconds):
                shapes = [shape for shape in shapes if not self._is_void(shape)]
            if len(shapes) > 4 * MAX_SHAPES + len(firsts) + len(seconds):
                raise TooHardError
        return shapes

    def _union(self, keyword: str, schema: Subschema, leads: bool, shapes: list[Shape]) -> list[Shape]:
        path, branches = schema.path, list(map(values_of, schema.keywords[keyword]))
        parts = [self._and(branch, shapes, leads) for branch in branches]
        if tag := schema.keywords.get("discriminator") or self._discriminator(parts):
            parts = [[_requiring(tag, shape) for shape in part] for part in parts]
        if sum(map(len, parts)) > 4 * MAX_SHAPES + len(shapes) + sum(len(self.shapes(branch)) for branch in branches):
            raise TooHardError
        if keyword == "oneOf" and not self._are_tagged(parts):
            for index, part in enumerate(parts):
                for rival in branches[:index] + branches[index + 1 :]:
                    try:
                        parts[index] = part = self._not(rival, part)
                    except TooHardError:
                        self._skip(keyword, path)
                        if self._work > MAX_WORK:
                            break
        return list(dict.fromkeys(shape for part in parts for shape in part))

    def _discriminator(self, parts: list[list[Shape]]) -> str | None:
        """A key that is another constant in each object. pydantic leaves it out of `required` if it has a default."""
        objects = [shape for part in parts for shape in part if isinstance(shape, Objects)]
        for key in (objects[0].declared or ()) if len(objects) > 1 else ():
            if all(key in (shape.declared or ()) and _is_constant(shape.value(key)) for shape in objects):
                tags = [tuple(self._tags(_requiring(key, shape), key)) for shape in objects]
                if all(tags) and len(set(tags)) == len(tags):
                    return key
        return None

    def _are_tagged(self, parts: list[list[Shape]]) -> bool:
        """Whether constants tell the branches apart, as in most unions. That spares comparing each pair."""
        shapes = [shape for part in parts for shape in part]
        first = shapes[0] if shapes else None
        for key in first.present if isinstance(first, Objects) else [None]:
            tags = [self._tags(shape, key) for shape in shapes]
            found = [tag for group in tags for tag in group]
            if all(tags) and len(set(found)) == len(found):
                return True
        return False

    def _tags(self, shape: Shape, key: str | None) -> list[tuple[str, Any]]:
        """All that `shape`, or its property `key`, can be; empty unless those are listed."""
        shapes = [shape]
        if key is not None:
            if not (isinstance(shape, Objects) and key in shape.present):
                return []
            try:
                shapes = self.shapes(shape.value(key))
            except _CircularError:
                return []
        listed = [each for each in shapes if isinstance(each, Constants)]
        return [(each.type, member) for each in listed for member in each.members] if listed == shapes else []

    def _conditional(self, condition: Values, then: Values, otherwise: Values, shapes: list[Shape]) -> list[Shape]:
        failing = self._and(otherwise, self._not(condition, shapes))
        passing = self._and(both(condition, then), shapes)
        return self._few(passing + failing, shapes)

    def _dependency(self, key: str, needs: Values, shapes: list[Shape]) -> list[Shape]:
        having = self._and(needs, self._product(shapes, [with_key(key)]))
        lacking = self._product(shapes, [without_key(key), *(shape for shape in _EVERYTHING if shape.type != "object")])
        return self._few(having + lacking, shapes)

    def _not(self, excluded: Values, shapes: list[Shape]) -> list[Shape]:
        if excluded.depth > MAX_NEGATIONS:
            raise TooHardError
        for rival in self.shapes(excluded):
            remaining: list[Shape] = []
            for shape in shapes:
                self._work += 1
                if self._work > MAX_WORK:
                    raise TooHardError
                if shape.type != rival.type or self._is_void(self._intersect(shape, rival)):
                    remaining.append(shape)
                elif excluded in self._too_wide:
                    raise TooHardError
                else:
                    remaining += subtract(shape, rival)
                    self._work += len(remaining)
            shapes = self._few(remaining, shapes) if remaining != shapes else shapes
        return shapes

    def _few(self, shapes: list[Shape], before: list[Shape]) -> list[Shape]:
        shapes = [shape for shape in shapes if not self._is_void(shape)]
        if len(shapes) > max(MAX_SHAPES, len(before)):
            raise TooHardError
        return shapes

    def _intersect(self, first: Shape, second: Shape) -> Shape:
        shape = intersect(first, second)
        self._work += 1 + (len(shape.named) if isinstance(shape, Objects) else 0)
        return shape

    def _is_void(self, shape: Shape) -> bool:
        """Like `_is_plainly_void`, with a look at the children that must be there."""
        needed: list[Values] = []
        if isinstance(shape, Objects):
            needed = [shape.value(key) for key in shape.present]
            if shape.witness and not shape.patterns:
                needed.append(both(shape.witness, shape.other_value(set())))
        elif isinstance(shape, Arrays):
            needed = [shape.item(index) for index in range(min(shape.low, len(shape.prefix) + 1))]
            needed += [both(shape.rest, each.values) for each in shape.contains if each.low and not shape.prefix]
        self._work += len(needed)
        return _is_plainly_void(shape) or any(map(self.is_empty, needed))


def _is_constant(values: Values) -> bool:
    return any("const" in schema.keywords or len(schema.keywords.get("enum", ())) == 1 for schema in values.schemas)


def _requiring(key: str, shape: Shape) -> Shape:
    lacks = isinstance(shape, Objects) and key in (shape.declared or ()) and key not in shape.present
    return intersect(shape, with_key(key)) if lacks else shape


def _is_plainly_void(shape: Shape) -> bool:
    match shape:
        case Constants(_, members):
            return not members
        case Numbers(low, high):
            return bool(low and high and (low.value, low.exclusive or high.exclusive) > (high.value, False))
        case Strings(language) if language is NOTHING:
            return True
        case Objects() if shape.high is not None and len(shape.present) > shape.high:
            return True
    return shape.high is not None and shape.low > shape.high


def _each(close: Callable[[Any, Values], Shape], values: Values, shapes: list[Shape]) -> list[Shape]:
    return [close(shape, values) for shape in shapes]


def _close_object(shape: Shape, values: Values) -> Shape:
    if not isinstance(shape, Objects) or shape.invites_others:
        return shape
    evaluated = [key for key in shape.named if any(re.search(pattern, key) for pattern in shape.patterns)]
    others = Others(tuple((pattern, ANYTHING) for pattern in shape.patterns), values)
    named = dict.fromkeys([*(shape.declared or ()), *evaluated], ANYTHING)
    return intersect(shape, Objects(named, others=(others,), invites_others=True))


def _close_array(shape: Shape, values: Values) -> Shape:
    if not isinstance(shape, Arrays) or shape.evaluated or shape.contains:
        return shape
    return replace(shape, rest=both(shape.rest, values), evaluated=True)
