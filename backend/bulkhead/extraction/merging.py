"""One record from those of a document's parts. What stands in the text goes before what does not."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bulkhead.extraction.findings import Finding, Tree, findings_in, lowest_confidence, record_of
from bulkhead.extraction.pointers import child
from bulkhead.extraction.schemas import Shape
from bulkhead.spans.likelihood import label_score
from bulkhead.spans.words import word_key

_LABEL_WEIGHT = 4
"""A value that follows its field's name, as in "Total: 8.50", counts up to this many times more."""
_LONGEST_ITEM = 400


class _Item(NamedTuple):
    part: int
    tree: Tree
    spans: list[range]
    """Of its values, the longest first, without those that other items of its part share, such as a heading's."""


class Merger:
    def __init__(self, text: str) -> None:
        self.dropped: list[Any] = []
        """The items that were taken to be invented."""
        self.settled: list[range] = []
        """The places of the items that have a span for every value that usually has one."""
        self._text = text

    def merge(self, trees: Sequence[Tree], shape: Shape, pointer: str = "") -> Tree:
        """`trees` are in the order of their parts."""
        if lists := [tree for tree in trees if isinstance(tree, list)]:
            return self._items(lists, shape.items, pointer) or Finding([], 0)
        if objects := [tree for tree in trees if isinstance(tree, dict)]:
            if shape.is_union():
                return max(objects, key=lambda tree: sum(_support(each) for _, each in findings_in(tree)))
            fields = self._fields(objects, shape, pointer)
            is_empty = all(finding.is_absent for _, finding in findings_in(fields))
            return Finding(None, lowest_confidence(fields)) if is_empty and "null" in shape.types else fields
        return self._value([tree for tree in trees if isinstance(tree, Finding)], shape, pointer)

    def _fields(self, objects: list[dict[str, Tree]], shape: Shape, pointer: str) -> dict[str, Tree]:
        fields = {}
        for name in dict.fromkeys([*shape.properties, *(name for each in objects for name in each)]):
            inner, trees = shape.property(name), [each[name] for each in objects if name in each]
            if trees:
                merged = self.merge(trees, inner, child(pointer, name))
                if shape.requires(name) or "null" in inner.types or record_of(merged) is not None:
                    fields[name] = merged
        return fields

    def _value(self, findings: list[Finding], shape: Shape, pointer: str) -> Finding:
        """Its confidence is lowered by the support for other values."""
        given, absent = [each for each in findings if not each.is_absent], [each for each in findings if each.is_absent]
        is_listed = shape.has("enum", "const") or "boolean" in shape.types
        supported = given if is_listed else [each for each in given if each.span or each.is_scanned]
        if not supported and absent and (not given or "null" in shape.types):
            doubt = max((each.confidence for each in given), default=0)
            return replace(absent[0], confidence=round(min(each.confidence for each in absent) * (1 - doubt), 4))

        def weight(finding: Finding) -> float:
            label = label_score(self._text, finding.span.start, pointer) if finding.span else 0
            return (finding.confidence + 0.01) * (1 + _LABEL_WEIGHT * label)

        by_value: dict[str, list[Finding]] = defaultdict(list)
        for finding in supported or given:
            by_value[_key(finding)].append(finding)
        # Agreement counts for little: a heading that every page repeats is no likelier than the one total.
        weights = {key: max(map(weight, same)) * len(same) ** 0.25 for key, same in by_value.items()}
        best = max(by_value[max(weights, key=weights.__getitem__)], key=weight)
        share = max(weights.values()) / sum(sorted(weights.values())[-2:])
        return replace(best, confidence=round(best.confidence * share, 4))

    def _items(self, lists: list[list[Tree]], shape: Shape, pointer: str) -> list[Tree]:
        """If items stand in the text, one is left out that does not, or that only half does and was seen once."""
        items = [item for part, trees in enumerate(lists) for item in _items_of(part, trees)]
        is_quoted = not shape.has("enum", "const") and any(_is_grounded(item.tree) for item in items)
        if is_quoted:
            self.dropped += [record_of(item.tree) for item in items if not _is_grounded(item.tree)]
            items = [item for item in items if _is_grounded(item.tree)]
        usual, trees = _usually_placed([item.tree for item in items]), []
        for group in _grouped(items, by_place=is_quoted):
            tree = self.merge([item.tree for item in group], shape, pointer) if len(group) > 1 else group[0].tree
            placed = [bool(each.span) for at, each in findings_in(tree) if at in usual and _needs_place(each)]
            if is_quoted and len(group) == 1 and placed and 2 * sum(placed) <= len(placed):
                self.dropped.append(record_of(tree))
                continue
            trees.append(tree)
            if all(placed):
                self.settled += _extent([span for item in group for span in item.spans])
        return trees


def as_second_reading(tree: Tree, text: str, pointer: str = "", in_list: bool = False) -> Tree:
    """Only its lists, and the values that follow their field's name. All have half their confidence."""
    if isinstance(tree, list):
        return [as_second_reading(item, text, pointer, in_list=True) for item in tree]
    if isinstance(tree, Finding):
        return replace(tree, confidence=round(tree.confidence / 2, 4))
    kept = {}
    for name, inner in tree.items():
        below = child(pointer, name)
        if (
            in_list
            or not isinstance(inner, Finding)
            or (inner.span and label_score(text, inner.span.start, below) > 0.5)
        ):
            kept[name] = as_second_reading(inner, text, below, in_list)
    return kept


def _grouped(items: list[_Item], by_place: bool) -> list[list[_Item]]:
    """Each group is one item, as several parts saw it."""
    groups: list[list[_Item]] = []
    places, by_identity = _Places(), dict[str, int]()
    for item in items:
        number = by_identity.get(identity := _identity(item.tree, by_place))
        if number is None and by_place:
            number = places.group_at(item, groups)
        if number is None:
            number = len(groups)
            groups.append([])
        groups[number].append(item)
        by_identity[identity] = number
        places.add(item.spans, number)
    return sorted(groups, key=_start) if all(_start(group) is not None for group in groups) else groups


def _start(group: list[_Item]) -> Any:
    return next((item.spans[0].start for item in group if item.spans), None)


class _Places:
    """Which group of items each span so far belongs to."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, int, bool]] = []
        """The start, the end, the group, and whether it is an item's longest."""

    def add(self, spans: list[range], group: int) -> None:
        for rank, span in enumerate(spans):
            insort(self._spans, (span.start, span.stop, group, rank == 0))

    def group_at(self, item: _Item, groups: list[list[_Item]]) -> int | None:
        """Items of two parts are one if the longest span of either overlaps a span of the other."""
        for rank, span in enumerate(item.spans):
            at = bisect_left(self._spans, (span.stop,))
            for start, end, group, is_longest in reversed(self._spans[max(0, at - 8) : at]):
                overlaps = start < span.stop and span.start < end
                if overlaps and (rank == 0 or is_longest) and groups[group][-1].part != item.part:
                    return group
        return None


def _items_of(part: int, trees: list[Tree]) -> list[_Item]:
    """Without the repeats of a model that loops."""
    trees = list({_identity(tree, with_places=True): tree for tree in trees}.values())
    spans = [{finding.span for _, finding in findings_in(tree) if finding.span} for tree in trees]
    users = Counter(span for own in spans for span in own)
    return [
        _Item(part, tree, sorted([span for span in own if users[span] == 1], key=lambda span: (-len(span), span.start)))
        for tree, own in zip(trees, spans, strict=True)
    ]


def _needs_place(finding: Finding) -> bool:
    return not finding.is_absent and not finding.is_scanned


def _usually_placed(items: list[Tree]) -> set[str]:
    """The pointers, within an item, of the values that have a span in most items."""
    balance: Counter[str] = Counter()
    for pointer, finding in (pair for item in items for pair in findings_in(item) if _needs_place(pair[1])):
        balance[pointer] += 1 if finding.span else -1
    return {pointer for pointer in balance if balance[pointer] > 0}


def _extent(spans: list[range]) -> list[range]:
    """From an item's first value to its last, unless those lie far apart."""
    whole = range(min((span.start for span in spans), default=0), max((span.stop for span in spans), default=0))
    return [whole] if 0 < len(whole) <= _LONGEST_ITEM else spans


def _is_grounded(item: Tree) -> bool:
    """By its strings if it has any, since a small number stands in nearly every text."""
    findings = [finding for _, finding in findings_in(item) if not finding.is_absent]
    strings = [finding for finding in findings if isinstance(finding.value, str)]
    return any(finding.span or finding.is_scanned for finding in strings or findings)


def _identity(tree: Tree, with_places: bool) -> str:
    places = {pointer: (each.span, each.page) for pointer, each in findings_in(tree)} if with_places else {}
    return repr(sorted((pointer, _key(each), places.get(pointer)) for pointer, each in findings_in(tree)))


def _key(finding: Finding) -> str:
    value = finding.value
    return word_key(value) if isinstance(value, str) else repr(float(value) if type(value) is int else value)


def _support(finding: Finding) -> float:
    return finding.confidence + 1 if finding.span or (finding.is_scanned and not finding.is_absent) else 0
