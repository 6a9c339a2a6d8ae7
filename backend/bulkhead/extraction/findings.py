"""A record in which each value keeps its confidence and its place."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bulkhead.batch.journal import Json
from bulkhead.extraction.pointers import child, leaves


@dataclass(frozen=True)
class Finding:
    value: Any
    """A scalar or an empty container."""
    confidence: float
    span: range | None = None
    """In the document's text."""
    page: int | None = None
    adjusted: Json | None = None
    is_scanned: bool = False
    is_unplaced: bool = False
    """Whether it is a string or a number that the text lacks, and that the schema does not list."""

    @property
    def is_absent(self) -> bool:
        return self.value in (None, "", [], {})


Tree = Finding | dict[str, "Tree"] | list["Tree"]


def build_tree(record: Any, findings: dict[str, Finding], pointer: str = "") -> Tree:
    if pointer in findings:
        return findings[pointer]
    if isinstance(record, dict):
        return {key: build_tree(value, findings, child(pointer, key)) for key, value in record.items()}
    return [build_tree(item, findings, child(pointer, index)) for index, item in enumerate(record)]


def record_of(tree: Tree) -> Any:
    if isinstance(tree, Finding):
        return tree.value
    if isinstance(tree, dict):
        return {key: record_of(inner) for key, inner in tree.items()}
    return [record_of(item) for item in tree]


def findings_in(tree: Tree) -> Iterator[tuple[str, Finding]]:
    return ((pointer, leaf) for pointer, leaf in leaves(tree) if isinstance(leaf, Finding))


def unplaced_count(tree: Tree) -> int:
    return sum(finding.is_unplaced for _, finding in findings_in(tree))


def lowest_confidence(tree: Tree) -> float:
    return min((finding.confidence for _, finding in findings_in(tree)), default=0)


def is_better(tree: Tree, other: Tree) -> bool:
    return unplaced_count(tree) < unplaced_count(other) and lowest_confidence(tree) > lowest_confidence(other)


def fields_of(tree: Tree, text: str) -> Json:
    """As an output has them."""
    fields = {}
    for pointer, finding in findings_in(tree):
        place = finding.span
        span = place and {"start": place.start, "end": place.stop, "text": text[place.start : place.stop]}
        fields[pointer] = {"confidence": finding.confidence, "span": span, "page": finding.page}
        fields[pointer] |= {"adjusted": finding.adjusted} if finding.adjusted else {}
    return fields
