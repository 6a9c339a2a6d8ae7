"""What a schema expects at one place in an answer.

Where a union leaves the branch open, it is what any branch expects. So it only proposes, and the matcher decides.
"""

import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from bulkhead.guides.frontends.schema.evaluator import Evaluator
from bulkhead.guides.frontends.schema.shapes import Arrays, Constants, Numbers, Objects, Shape, Strings, Values
from bulkhead.guides.ir.expressions import ANY_TEXT

LONG_TEXT = 100
"""A string whose `maxLength` is above this is streamed, and so can only be cut."""
_MAX_SHAPES = 256
_MAX_CHILDREN = 1024
_DECORATION = re.compile(r"""[\s_]+|(?<=[^\W\d])-(?=\w)|^[\s*"'`]+|[\s*"'`.!]+$""")


def label_key(text: str) -> str:
    """Equal for one label in another case, with other gaps between its words, or with emphasis."""
    return _DECORATION.sub("", unicodedata.normalize("NFKC", text).casefold())


class Expected:
    def __init__(
        self, shapes: Iterable[tuple[Evaluator, Shape]], is_optional: bool = False, is_unique: bool = False
    ) -> None:
        self.is_optional = is_optional
        """Whether the property or the item may be left out."""
        self._is_unique = is_unique
        self._shapes = list(dict.fromkeys(shapes))[:_MAX_SHAPES]
        self._children: dict[str | int, Expected] = {}
        shapes_only = [shape for _, shape in self._shapes]
        self.objects = [shape for shape in shapes_only if isinstance(shape, Objects)]
        self.arrays = [shape for shape in shapes_only if isinstance(shape, Arrays)]
        self.strings = [shape for shape in shapes_only if isinstance(shape, Strings)]
        self.numbers = [shape for shape in shapes_only if isinstance(shape, Numbers)]
        self.constants = [member for shape in shapes_only if isinstance(shape, Constants) for member in shape.members]
        self._longest_prefix = max((len(shape.prefix) for shape in self.arrays), default=0)

    def child(self, step: str | int) -> "Expected":
        """By a key or an index."""
        step = min(step, self._longest_prefix) if isinstance(step, int) else step
        if step not in self._children:
            if len(self._children) >= _MAX_CHILDREN:
                self._children.clear()
            self._children[step] = self._item(step) if isinstance(step, int) else self._property(step)
        return self._children[step]

    @cached_property
    def is_nullable(self) -> bool:
        return None in self.constants

    @cached_property
    def has_scalars(self) -> bool:
        """Other than null."""
        return bool(self.strings or self.numbers) or any(member is not None for member in self.constants)

    @cached_property
    def has_choice(self) -> bool:
        """Whether the model has anything to say by a scalar here. The value of a `const` is only structure."""
        return bool(self.is_optional or self.strings or self.numbers or len(self.constants) > 1)

    @cached_property
    def has_optional_members(self) -> bool:
        return any(shape.declared is None or set(shape.declared) - set(shape.present) for shape in self.objects)

    @cached_property
    def is_text(self) -> bool:
        """Whether a string here is streamed: any text will do, unless it is very short or very long."""
        return bool(self.strings) and not self._is_unique and not self._labels and all(map(_is_text, self.strings))

    @cached_property
    def min_length(self) -> int:
        return max((shape.low for shape in self.strings), default=0)

    @cached_property
    def max_length(self) -> int | None:
        """Of the strings that have no pattern or format."""
        limits = [shape.high for shape in self.strings if shape.language == ANY_TEXT and shape.high is not None]
        return max(limits, default=None)

    @cached_property
    def has_only_labels(self) -> bool:
        return bool(self._labels) and not (self.strings or self.numbers)

    @cached_property
    def keys(self) -> list[str]:
        """In the schema's order."""
        return list(dict.fromkeys(key for shape in self.objects for key in (*(shape.declared or ()), *shape.listed)))

    @cached_property
    def key_positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def label_like(self, written: str) -> str | None:
        labels = self._labels.get(label_key(written), [])
        if len(labels) > 1:
            labels = [label for label in labels if label.casefold() == written.strip().casefold()]
        return labels[0] if len(labels) == 1 else None

    def may_become_label(self, written: str) -> bool:
        """Whether a label begins like it."""
        key = label_key(written.rstrip("-"))
        index = bisect_left(self._label_keys, key)
        return index < len(self._label_keys) and self._label_keys[index].startswith(key)

    @cached_property
    def _labels(self) -> dict[str, list[str]]:
        """By `label_key`."""
        labels = defaultdict(list)
        for member in dict.fromkeys(member for member in self.constants if isinstance(member, str)):
            labels[label_key(member)].append(member)
        return dict(labels)

    @cached_property
    def _label_keys(self) -> list[str]:
        return sorted(self._labels)

    def _property(self, key: str) -> "Expected":
        owners = [(evaluator, shape) for evaluator, shape in self._shapes if isinstance(shape, Objects)]
        owners = [(evaluator, shape) for evaluator, shape in owners if key in shape.named] or owners
        is_optional = not any(key in shape.present or shape.low or shape.witness for _, shape in owners)
        return expected_of([(evaluator, shape.value(key)) for evaluator, shape in owners], is_optional and bool(owners))

    def _item(self, index: int) -> "Expected":
        owners = [(evaluator, shape) for evaluator, shape in self._shapes if isinstance(shape, Arrays)]
        is_optional = bool(owners) and not any(shape.prefix or shape.low or shape.contains for _, shape in owners)
        items = [(evaluator, shape.item(index)) for evaluator, shape in owners]
        return expected_of(items, is_optional, any(shape.unique for _, shape in owners))


def expected_of(
    values: Iterable[tuple[Evaluator, Values]], is_optional: bool = False, is_unique: bool = False
) -> Expected:
    shapes = ((evaluator, shape) for evaluator, each in values for shape in evaluator.shapes(each))
    return Expected(shapes, is_optional, is_unique)


def _is_text(shape: Strings) -> bool:
    return shape.language == ANY_TEXT and not shape.from_input and (shape.high is None or shape.high > LONG_TEXT)
