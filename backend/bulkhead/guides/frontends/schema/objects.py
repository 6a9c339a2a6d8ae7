"""The rules for an object: its named properties in their order, each at most once.

Other keys may come wherever nothing more is required. Any earlier, a model could write them for ever.
"""

from typing import NamedTuple

from bulkhead.guides.frontends.schema.builder import Builder
from bulkhead.guides.frontends.schema.shapes import ANYTHING, Constants, Objects, Strings, Values, both
from bulkhead.guides.ir import automata
from bulkhead.guides.ir.expressions import (
    EMPTY,
    MAX_SHUFFLED,
    NOTHING,
    Expr,
    Quoted,
    Text,
    alt,
    every,
    negate,
    seq,
    shuffle,
    words,
)
from bulkhead.guides.ir.quoting import content, dumps
from bulkhead.guides.ir.regex import translate

MAX_STATES = 4096
MAX_KEY_CLASSES = 32
"""Keys are grouped by the patterns that they match. Beyond this many groups, a key may not match one more pattern."""


class _Place(NamedTuple):
    next_key: int
    written: int
    """How many properties there are so far, as far as that matters."""
    witnessed: bool


class ObjectRules:
    def __init__(self, builder: Builder, shape: Objects, path: str) -> None:
        self._builder, self._shape, self._path = builder, shape, path
        self._open = not builder.layout.closed or shape.invites_others or shape.declared is None
        self._names = self._allowed_names()
        wanted = [*(shape.declared or ()), *shape.listed]
        if self._open or shape.patterns:
            wanted += [*shape.present, *shape.named]
        self._keys = [key for key in dict.fromkeys(wanted) if self._may_name(key)]
        self._present = set(shape.present)
        self._last_required = max((index for index, key in enumerate(self._keys) if key in self._present), default=-1)
        classes = self._key_classes()
        self._other = self._others(classes, ANYTHING)
        self._witness = self._others(classes, shape.witness) if shape.witness else NOTHING

        self._low = shape.low if shape.low > len(shape.present) else 0
        unreachable = self._other is NOTHING and len(self._keys) <= (shape.high or 0)
        self._high = None if unreachable else shape.high
        for keyword, count in (("minProperties", self._low), ("maxProperties", self._high or 0)):
            if count * (len(self._keys) + 1) > MAX_STATES:
                builder.leave_to_validator(keyword, path)
                self._low, self._high = (0, self._high) if keyword == "minProperties" else (self._low, None)
        if self._low > 1 and self._other is not NOTHING:  # a key may come twice, and then counts once
            builder.leave_to_validator("minProperties", path)

    def write(self) -> Expr:
        if not self._present <= set(self._keys):
            return NOTHING
        marks, optional = self._builder.marks, [key for key in self._keys if key not in self._present]
        counts = self._low or self._high is not None or self._shape.witness
        if self._builder.layout.shuffled and optional and 1 < len(self._keys) <= MAX_SHUFFLED and not counts:
            required = [key for key in self._keys if key in self._present]
            members = shuffle(map(self._member, required), map(self._member, optional), self._other, marks.comma)
            return seq(marks.braces[0], members if required else alt(members, EMPTY), marks.braces[1])
        return seq(marks.braces[0], self._at(_Place(0, 0, not self._shape.witness)))

    def _member(self, key: str) -> Expr:
        return seq(Text(dumps(key)), self._builder.marks.colon, self._builder.value(self._shape.value(key)))

    def _at(self, place: _Place) -> Expr:
        """The rest of the object."""

        def write() -> Expr:
            index, count, witnessed = place
            marks = self._builder.marks
            comma = marks.comma if count else EMPTY
            if index <= self._last_required:
                return NOTHING if count == self._high else seq(comma, self._named(place))
            closing = marks.braces[1] if witnessed and count >= self._low else NOTHING
            if count == self._high:
                return closing
            members = [self._named(place)]
            if self._other is not NOTHING:
                members.append(seq(self._other, self._at(_Place(index, self._more(count), witnessed))))
                if not witnessed:
                    members.append(seq(self._witness, self._at(_Place(index, self._more(count), True))))
            return alt(closing, *(seq(comma, member) for member in members))

        return self._builder.rule((self._shape, place), write)

    def _named(self, place: _Place) -> Expr:
        """The rest of the object from a named key on: the next one, or a later one if that is optional."""
        index, count, witnessed = place
        if index == len(self._keys):
            return NOTHING
        builder, key = self._builder, self._keys[index]

        def member() -> Expr:
            return seq(self._member(key), self._at(_Place(index + 1, self._more(count), witnessed)))

        if key in self._present:
            return member()
        later = _Place(index + 1, count, witnessed)
        return builder.rule(
            (self._shape, index, self._more(count), witnessed), lambda: alt(member(), self._named(later))
        )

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
            kept = [(keys, matched) for keys, matched in inside if not automata.is_empty(keys)]
            # A class that the pattern does not touch needs no complement.
            touched = {frozenset(matched - {pattern}) for _, matched in kept}
            classes = kept + [
                split if frozenset(whole[1]) in touched or not roomy else whole
                for whole, split in zip(classes, outside, strict=True)
            ]
        unnamed = negate(words([*shape.named, *self._keys]))
        found = [
            (every(keys, unnamed), shape.other_value(matched)) for keys, matched in classes if matched or self._open
        ]
        return [(keys, values) for keys, values in found if not evaluator.is_empty(values)]

    def _others(self, classes: list[tuple[Expr, Values]], condition: Values) -> Expr:
        builder, origin = self._builder, f"additionalProperties at {self._path}"
        members = alt(
            *(
                seq(builder.string(Strings(keys), origin), builder.marks.colon, builder.value(both(values, condition)))
                for keys, values in classes
            )
        )
        return NOTHING if members is NOTHING else builder.rule(members, lambda: members)
