"""Putting a person's values in the place of the model's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bulkhead.batch.journal import Json
from bulkhead.extraction.labels import Label, LabelFile, LabelIndex
from bulkhead.extraction.pointers import child, leaves
from bulkhead.extraction.schemas import Schema


class Corrections:
    def __init__(self, path: Path, schema: Schema, locale: str | None) -> None:
        self._schema = schema
        self._file = LabelFile(path, schema.shape, locale)
        self._labels = LabelIndex(self._file.labels)
        self._used: set[str] = set()

    def notes(self) -> Iterator[str]:
        """Once every result has been corrected."""
        yield f"Corrections applied: {len(self._used)} of {len(self._file.labels)}"
        if unused := [label.place for label in self._file.labels if label.place not in self._used]:
            yield f"The others match no document's source, or its text has changed. The first is {unused[0]}"
        if self._file.unknown:
            yield f"The schema lacks these fields of the corrections: {', '.join(self._file.unknown)}"

    def applied_to(self, result: Json) -> Json:
        """A checked value has the confidence 1. It keeps its span only if it is unchanged."""
        if not (label := self._labels.find(result["source"], result["text"])):
            return result
        self._used.add(label.place)
        record = self._schema.without_forbidden_nulls(_corrected(result["record"], label.record, label, ""))
        if fault := self._schema.fault(record) or next(iter(self._schema.objections(record)), None):
            error = f"its correction in {label.place} breaks the schema: {fault}"
            return result | {"record": None, "fields": {}, "error": error}
        before, labelled, fields = dict(leaves(result["record"])), dict(leaves(label.record)), {}
        for pointer, value in leaves(record):
            is_same = pointer in result["fields"] and before.get(pointer) == value
            fields[pointer] = result["fields"][pointer] if is_same else {"confidence": 0, "span": None, "page": None}
            if pointer in labelled and label.is_checked(pointer):
                fields[pointer] = fields[pointer] | {"confidence": 1, "checked": True}
        return result | {"record": record, "fields": fields, "error": None}


def _corrected(found: Any, labelled: Any, label: Label, pointer: str) -> Any:
    """What is unchecked stays the model's, which may have improved. A list that was touched is the person's."""
    if isinstance(found, dict) and isinstance(labelled, dict):
        inner = {name: _corrected(found.get(name), labelled[name], label, child(pointer, name)) for name in labelled}
        return found | inner
    return labelled if label.is_checked(pointer) else found
