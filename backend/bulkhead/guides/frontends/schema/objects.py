"""The rules for an object: its properties in the model's order, each at most once.

The required ones keep the schema's order if they are too many for a `Shuffle`, or their number is limited, or the
prompt lists them so and each has a type of its own.
Other keys may come wherever nothing more is required, and one may come earlier. With more, a model might never go on.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from bulkhead.guides.frontends.schema.builder import Builder, JsonSyntax, as_lexeme
from bulkhead.guides.frontends.schema.shapes import ANYTHING, Constants, Objects, Strings, Values, both
from bulkhead.guides.ir import automata
from bulkhead.guides.ir.expressions import (
    EMPTY,
    MAX_SHUFFLED,
    NOTHING,
    Expr,
    Lexeme,
    Quoted,
    Scope,
    alt,
    every,
    in_any_order,
    negate,
    seq,
    shuffle,
    words,
)
from bulkhead.guides.ir.quoting import content
from bulkhead.guides.ir.regex import translate
from bulkhead.guides.ir.shortest import is_empty

MAX_STATES = 4096
MAX_KEY_CLASSES = 32
"""Keys are grouped by the patterns that they match. Beyond this many groups, a key may not match one more pattern."""


class _Place(NamedTuple):
    next_required: int
    written: int
    """How many properties there are so far, as far as that matters."""
    witnessed: bool


class ObjectRules:
    def __init__(self, builder: Builder, shape: Objects, path: str, syntax: JsonSyntax) -> None:
        self._builder, self._shape, self._path, self._syntax = builder, shape, path, syntax
        names_none = shape.declared is None or not (shape.declared or shape.patterns)
        self._open = not builder.layout.closed or shape.invites_others or names_none
        self._names = self._allowed_names()
        wanted = [*(shape.declared or ()), *shape.listed]
        if self._open or shape.patterns:
            wanted += [*shape.present, *shape.named]
        self._keys = [key for key in dict.fromkeys(wanted) if self._may_name(key)]
        present = set(shape.present)
        self._required = [key for key in self._keys if key in present]
        possible = (key for key in self._keys if not builder.evaluator.is_empty(shape.value(key)))
        self._optional = [key for key in possible if key not in present]
        classes = self._key_classes()
        self._other = self._others(classes, ANYTHING)
        self._witness = self._others(classes, shape.witness) if shape.witness else NOTHING

        self._most = len(self._required) + len(self._optional) if self._other is NOTHING else math.inf
        self._low = shape.low if shape.low > len(shape.present) else 0
        self._high = shape.high if shape.high is not None and shape.high < self._most else None
        for keyword, count in (("minProperties", self._low), ("maxProperties", self._high or 0)):
            if count * (len(self._required) + 1) > MAX_STATES:
                builder.leave_to_validator(keyword, path)
                self._low, self._high = (0, self._high) if keyword == "minProperties" else (self._low, None)

    def write(self) -> Expr:
        if len(self._required) < len(self._shape.present) or self._shape.low > self._most:
            return NOTHING
        opening, closing = self._syntax.marks.braces
        if self._low or self._high is not None or self._shape.witness:
            return Scope(seq(opening, self._at(_Place(0, 0, witnessed=not self._shape.witness))))
        members = self._members()
        whole = seq(opening, members if self._required else alt(members, EMPTY), closing)
        return Scope(whole) if whole is not NOTHING and (self._optional or self._other is not NOTHING) else whole

    def _members(self) -> Expr:
        """One or more. It is one flat rule, since llguidance recurses along a chain of rules and would crash."""
        comma = self._syntax.marks.comma
        required = list(map(self._member, self._required))
        if self._most == 1 and self._optional:
            return self._member(self._optional[0])
        order_varies = self._optional or len(required) > 1 or (required and self._other is not NOTHING)
        if order_varies and len(required) + len(self._optional) <= MAX_SHUFFLED and not self._keeps_listed_order():
            has_room = required and len(required) + len(self._optional) < MAX_SHUFFLED
            optional = [*map(self._member, self._optional), self._other if has_room else NOTHING]
            return shuffle(required, optional, self._other, comma)
        return in_any_order(required, self._any_optional(), self._other, comma)

    def _keeps_listed_order(self) -> bool:
        """Not if two keys take the same type. A model that is refused its own order would swap their values."""
        if tuple(self._required) not in self._builder.layout.listed_keys:
            return False
        shapes_of = self._builder.evaluator.shapes
        types = [{shape.type for shape in shapes_of(self._shape.value(key))} for key in self._required]
        return sum(map(len, types)) == len(set().union(*types))

    def _member(self, key: str) -> Expr:
        spellings = self._syntax.around_key(words(self._syntax.key(key)))
        return seq(as_lexeme(spellings), self._after_key(self._shape.value(key)))

    def _after_key(self, values: Values) -> Expr:
        return self._syntax.after_key(self._builder, values)

    def _any_optional(self) -> Expr:
        builder = self._builder

        def write() -> Expr:
            keys: dict[Expr, list[str]] = defaultdict(list)
            for key in self._optional:
                keys[self._after_key(self._shape.value(key))] += self._syntax.key(key)
            around = self._syntax.around_key
            return alt(*(self._once(Lexeme(around(words(group))), value) for value, group in keys.items()))

        return builder.rule((self._shape, self._syntax, "optional"), write) if self._optional else NOTHING

    def _once(self, keys: Expr, value: Expr) -> Expr:
        return seq(self._builder.distinct(keys, f"repeated keys at {self._path}"), value)

    def _at(self, place: _Place) -> Expr:
        """The rest of an object whose properties are counted."""

        def write() -> Expr:
            index, count, witnessed = place
            marks, more = self._syntax.marks, self._more(count)
            complete = index == len(self._required)
            closing = marks.braces[1] if complete and witnessed and count >= self._low else NOTHING
            if count == self._high:
                return closing
            members = [(self._any_optional(), _Place(index, more, witnessed))]
            if not complete:
                members.append((self._member(self._required[index]), _Place(index + 1, more, witnessed)))
            else:
                members.append((self._other, _Place(index, more, witnessed)))
                members.append((NOTHING if witnessed else self._witness, _Place(index, more, witnessed=True)))
            rests = (seq(member, self._at(after)) for member, after in members if member is not NOTHING)
            return alt(closing, seq(marks.comma if count else EMPTY, alt(*rests)))

        return self._builder.rule((self._shape, self._syntax, place), write)

    def _more(self, count: int) -> int:
        return min(count + 1, max(self._low, self._high or 0, 1))

    def _allowed_names(self) -> Expr | None:
        if self._shape.names == ANYTHING:
            return None
        options = []
        for shape in self._builder.evaluator.shapes(self._shape.names):
            if isinstance(shape, Strings):
                options.append(content(Quoted(shape.language, shape.low, shape.high)))
            elif isinstance(shape, Constants) and shape.type == "string":
                options.append(words(shape.members))
        return alt(*options)

    def _may_name(self, key: str) -> bool:
        return self._names is None or automata.matches(self._names, key)

    def _key_classes(self) -> list[tuple[Expr, Values]]:
        """The keys that are not named, in groups that share a value."""
        shape, evaluator = self._shape, self._builder.evaluator
        if not shape.patterns and (not self._open or evaluator.is_empty(shape.other_value(set()))):
            return []
        classes: list[tuple[Expr, set[str]]] = [(every(*filter(None, [self._names])), set())]
        for pattern in shape.patterns:
            language = translate(pattern, in_schema=True).expr
            roomy = len(classes) < MAX_KEY_CLASSES
            inside = [(every(keys, language), {*matched, pattern}) for keys, matched in classes if roomy or not matched]
            outside = [(every(keys, negate(language)), matched) for keys, matched in classes]
            kept = [(keys, matched) for keys, matched in inside if not is_empty(keys)]
            # A class that the pattern does not touch needs no complement.
            touched = {frozenset(matched - {pattern}) for _, matched in kept}
            classes = kept + [
                split if frozenset(whole[1]) in touched or not roomy else whole
                for whole, split in zip(classes, outside, strict=True)
            ]
        unnamed = negate(words([*shape.named, *self._keys]))
        found = [(keys, shape.other_value(matched)) for keys, matched in classes if matched or self._open]
        return [(every(keys, unnamed), values) for keys, values in found if not evaluator.is_empty(values)]

    def _others(self, classes: list[tuple[Expr, Values]], condition: Values) -> Expr:
        builder, origin = self._builder, f"additionalProperties at {self._path}"
        pairs = ((self._syntax.other_key(builder, keys, origin), both(values, condition)) for keys, values in classes)
        members = alt(*(self._once(key, self._after_key(values)) for key, values in pairs))
        return NOTHING if members is NOTHING else builder.rule(members, lambda: members)
