"""A file of labelled documents, for `--examples` and `--labels`."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from bulkhead.batch.journal import Json
from bulkhead.documents.content import DocumentError
from bulkhead.errors import ConfigError
from bulkhead.extraction.pointers import leaves
from bulkhead.extraction.schemas import Shape
from bulkhead.extraction.tables import TABLE_SUFFIXES, Row, column_named, read_rows
from bulkhead.extraction.writers import OWN_COLUMNS, RECORD_PREFIX, without_guard
from bulkhead.guides.values.dates import read_date
from bulkhead.guides.values.evidence import Evidence
from bulkhead.guides.values.numbers import read_number
from bulkhead_render.inputs import shown
from bulkhead_render.request.locales import locale_tag

MAX_LABELS = 100_000
NOTHING = ("", "null", "none", "n/a")
_SOURCE = ("source", "file", "filename", "path")
_ANSWER = ("answer", "record")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EVIDENCE_LENGTH = 8000


@dataclass(frozen=True)
class Label:
    place: str
    """In its file, for messages."""
    source: str | None
    text: str | None
    record: Any
    unchecked: frozenset[str] = frozenset()
    """The pointers of the values and of the whole lists that are still the model's own."""

    def is_checked(self, pointer: str) -> bool:
        steps = pointer.split("/")
        return self.unchecked.isdisjoint("/".join(steps[:end]) for end in range(1, len(steps) + 1))


class LabelFile:
    def __init__(self, path: Path, shape: Shape, locale: str | None) -> None:
        """Each record is given the names and the types of `shape`."""
        self.unknown: dict[str, None] = {}
        """The names of the fields that `shape` lacks, which are left out."""
        self._shape = shape
        rows = list(_rows(path))
        short_texts = (value for row in rows for _, value in leaves(row.cells) if isinstance(value, str))
        spellings = " ; ".join(text for text in short_texts if len(text) < 40)[:_EVIDENCE_LENGTH]
        self._evidence = Evidence(locale, lambda: spellings)
        self.labels: list[Label] = []
        for label in filter(None, (self._label(row, f"{path}, row {row.number}") for row in rows)):
            is_same = self.labels and label.source and label.source == self.labels[-1].source
            if not is_same or not _add_items(self.labels[-1].record, label.record):
                self.labels.append(label)
        if not self.labels:
            raise ConfigError(f"{path} has no labelled document")

    def _label(self, row: Row, place: str) -> Label | None:
        """None for an output's row of a document that failed."""
        source_key, text_key = column_named(row.cells, _SOURCE), column_named(row.cells, ["text"])
        source, text = row.cells.get(source_key), row.cells.get(text_key)
        if row.fault or (source is None and text is None):
            raise ConfigError(f"{place}: {row.fault or 'it has neither the source nor the text of its document'}")
        if row.cells.get("error") and "error" not in self._shape.properties:
            return None
        answer_key = column_named(row.cells, _ANSWER)
        if answer_key and not (answer_key in self._shape.properties and not isinstance(row.cells[answer_key], dict)):
            record = row.cells[answer_key]
        else:
            others = {source_key, *OWN_COLUMNS, *([] if source and "text" in self._shape.properties else [text_key])}
            record = {key.removeprefix(RECORD_PREFIX): value for key, value in row.cells.items() if key not in others}
        try:
            record = self._conformed(record, self._shape)
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None
        if not isinstance(record, dict | list) or (not record and self.unknown):
            fields = ", ".join(self._shape.properties)
            raise ConfigError(f"{place}: it has none of the fields, which are {fields}")
        text = text and re.sub(r"\r\n?", "\n", str(text))
        return Label(
            place,
            source and without_guard(str(source).strip()),
            text,
            record,
            frozenset(map(str, unchecked))
            if isinstance(unchecked := row.cells.get("unchecked"), list)
            else frozenset(),
        )

    def _conformed(self, value: Any, shape: Shape) -> Any:
        types = shape.types - {"null"}
        if isinstance(value, str):
            value = self._from_text(without_guard(value), shape)
        elif isinstance(value, int | float) and shape.is_date():
            raise ValueError(f"{value} is not a date; in a spreadsheet, format its column as dates")
        if types == {"array"} and not isinstance(value, list) and not (value is None and "null" in shape.types):
            value = [value] if any(each is not None for _, each in leaves(value)) else []
        if isinstance(value, dict) and shape.properties:
            return self._fields(value, shape)
        if isinstance(value, list):
            return [self._conformed(item, shape.items) for item in value]
        return json.dumps(value) if types == {"string"} and isinstance(value, int | float) else value

    def _fields(self, given: Json, shape: Shape) -> Json:
        """In the schema's order. A column such as `seller.name` is a field of a field."""
        fields: Json = {}
        for key, value in given.items():
            outer, _, inner = key.partition(".")
            if name := column_named(shape.properties, [key]):
                fields[name] = value
            elif inner and (name := column_named(shape.properties, [outer])) and _has_fields(shape.properties[name]):
                fields[name] = (fields.get(name) or {}) | {inner: value}
            else:
                self.unknown[key] = None
        return {
            name: self._conformed(fields[name], inner) for name, inner in shape.properties.items() if name in fields
        }

    def _from_text(self, text: str, shape: Shape) -> Any:
        types, readings = shape.types - {"null"}, list[Any]()
        if text.lstrip()[:1] in ("{", "[") and (types & {"object", "array"} or shape.properties):
            return json.loads(text)
        is_number = bool(types & {"number", "integer"})
        if (is_number or shape.is_date() or "string" not in types) and text.strip().casefold() in NOTHING:
            return None
        if shape.is_date():
            readings = [moment.date().isoformat() for moment in read_date(text.strip(), self._evidence)]
        elif is_number and len(text) <= 80:
            numbers = read_number(text, self._evidence)
            readings = [int(number) if number == int(number) else float(number) for number in numbers]
        elif types == {"boolean"} and text.strip().casefold() in _TRUTH:
            return _TRUTH[text.strip().casefold()]
        if len(readings) > 1:
            raise ValueError(f"{shown(text)} may be {' or '.join(map(str, readings))}; say which with --locale")
        if not readings and (shape.is_date() or (types and types <= {"number", "integer", "boolean"})):
            raise ValueError(
                f"{shown(text)} is not a {'date' if shape.is_date() else 'number' if is_number else 'yes or no'}"
            )
        return readings[0] if readings else text


def _has_fields(shape: Shape) -> bool:
    return bool(shape.properties or shape.items.properties)


def _add_items(record: Any, row: Any) -> bool:
    """In a table with a row for each item, a document's rows differ only in that list. False for any other rows."""
    if isinstance(record, list) and isinstance(row, list):
        record += row
        return True
    if not isinstance(record, dict) or not isinstance(row, dict) or record.keys() != row.keys():
        return False
    differing = [name for name in record if record[name] != row[name]]
    names = differing or [name for name in record if isinstance(record[name], list) and len(record[name]) == 1]
    return len(names) == 1 and _add_items(record[names[0]], row[names[0]])


def checked_locale(given: str | None) -> str | None:
    try:
        return locale_tag(given) if given else None
    except ValueError as error:
        raise ConfigError(f"--locale is {given!r}, but {error}") from None


class LabelIndex:
    """Finds a document's label by its source, by its text, or by the end of its source, such as its file's name."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._by_source: dict[tuple[str, ...], Label] = {}
        self._by_text = {" ".join(label.text.split()): label for label in labels if label.text}
        for label in labels:
            if label.source and (first := self._by_source.setdefault(_steps(label.source), label)) is not label:
                raise ConfigError(f"{first.place} and {label.place} both label {label.source}")

    def find(self, source: str, text: str | None) -> Label | None:
        """A label that has a text holds only for that text, since a file may have changed or a row moved."""
        spaced, steps = " ".join((text or "").split()), _steps(source)
        endings = [steps[start:] for start in range(len(steps))]
        endings += [(PurePosixPath(source).stem,), (source.rpartition("#")[2],)]
        named = next(filter(None, map(self._by_source.get, endings)), None)
        if named and (not named.text or not spaced or " ".join(named.text.split()) == spaced):
            return named
        return self._by_text.get(spaced)


def _steps(source: str) -> tuple[str, ...]:
    return PurePosixPath(source.replace("\\", "/")).parts


def _rows(path: Path) -> Iterator[Row]:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ConfigError(f"{path}: a file of labels must end in one of {' '.join(TABLE_SUFFIXES)}")
    try:
        for count, row in enumerate(read_rows(path, [*_SOURCE, "text"])):
            if count == MAX_LABELS:
                raise ConfigError(f"{path} has over {MAX_LABELS:,} rows, which is the limit")
            yield row
    except DocumentError as error:
        raise ConfigError(f"{path}: {error}") from None
