"""Writing results as JSON Lines, or as a table in which a document's text never becomes a formula."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bulkhead.batch.journal import Json
from bulkhead.errors import ConfigError
from bulkhead.extraction.pointers import child
from bulkhead.extraction.schemas import Shape

OUTPUT_SUFFIXES = (".jsonl", ".csv", ".xlsx")
OWN_COLUMNS = ("source", "lowest_confidence", "least_certain", "warnings", "error")
RECORD_PREFIX = "record."
"""It goes before the name of a field that has one of those."""

_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+@＝＋＠－-])")
"""With earlier apostrophes, so that `without_guard` can undo exactly one."""
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MAX_DEPTH = 4
_EXCEL_ROWS, _EXCEL_CELL, _EXCEL_DIGITS = 1_048_576, 32_767, 15

Steps = tuple[str, ...]


class Table:
    """A column for each field, and for each field of an object. Any other list or object is JSON in one cell."""

    def __init__(self, shape: Shape, list_name: str | None) -> None:
        """With `list_name`, each item of that list has a row."""
        places = dict(_columns(shape, ()))
        lists = {".".join(steps): steps for steps, inner in places.items() if "array" in inner.types}
        self._list = lists.get((list_name or "").strip("/").replace("/", "."))
        if list_name and self._list is None:
            raise ConfigError(f"--rows is {list_name!r}, but the schema's lists are: {', '.join(lists) or 'none'}")
        self._columns: list[tuple[Steps, Steps | None]] = []
        """The way to each from the record, and then from the item, if it is an item's."""
        for steps, inner in places.items():
            self._columns += (
                [(steps, below) for below, _ in _columns(inner.items, ())] if steps == self._list else [(steps, None)]
            )
        self._names = [".".join((*steps, *(below or ()))) or "item" for steps, below in self._columns]

    def rows(self, results: Iterable[Json]) -> Iterator[list[Any]]:
        names = [RECORD_PREFIX + name if name.casefold() in OWN_COLUMNS else name for name in self._names]
        yield [OWN_COLUMNS[0], *names, *OWN_COLUMNS[1:]]
        for result in results:
            lowest = _lowest_confidences(result["fields"])
            items = None if self._list is None else _at(result["record"], self._list)
            for index, item in enumerate(items or [None]):
                cells, confidences = [], {}
                for name, (steps, below) in zip(self._names, self._columns, strict=True):
                    value = _at(result["record"], steps) if below is None else _at(item, below)
                    cells.append(json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value)
                    way = steps if below is None or not items else (*steps, str(index), *below)
                    if (pointer := "".join(child("", step) for step in way)) in lowest:
                        confidences[name] = lowest[pointer]
                least = min(confidences, key=confidences.__getitem__, default=None)
                warnings = "; ".join(result["warnings"]) or None
                yield [result["source"], *cells, confidences.get(least or ""), least, warnings, result["error"]]


def _columns(shape: Shape, steps: Steps) -> Iterator[tuple[Steps, Shape]]:
    if shape.properties and shape.types <= {"object", "null"} and len(steps) < _MAX_DEPTH:
        for name, inner in shape.properties.items():
            yield from _columns(inner, (*steps, name))
    else:
        yield steps, shape


def _at(value: Any, steps: Steps) -> Any:
    for step in steps:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _lowest_confidences(fields: Json) -> dict[str, float]:
    """Of each value, and of each list and object above it."""
    lowest: dict[str, float] = {}
    for pointer, field in fields.items():
        for end in (*(found.start() for found in re.finditer("/", pointer)), len(pointer)):
            lowest[pointer[:end]] = min(field["confidence"], lowest.get(pointer[:end], 1))
    return lowest


def write_output(path: Path, results: Iterable[Json], table: Table) -> None:
    if path.suffix.lower() == ".xlsx":
        _write_workbook(path, table.rows(results))
    elif path.suffix.lower() == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the BOM, Excel misreads UTF-8
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_csv_cell, row) for row in table.rows(results))
    else:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(result, ensure_ascii=False).translate(_LINE_BREAKS) + "\n" for result in results)


_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
"""JSON allows them in a string, but many readers end a line there."""


def _csv_cell(value: Any) -> Any:
    """A spreadsheet reads what follows an apostrophe as text."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def without_guard(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _write_workbook(path: Path, rows: Iterable[list[Any]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any) -> Any:
        if type(value) is int and abs(value) >= 10**_EXCEL_DIGITS:
            value = str(value)
        if not isinstance(value, str):
            return value
        if len(value) > _EXCEL_CELL:
            raise ConfigError(f"a cell would have over Excel's {_EXCEL_CELL:,} characters; give --rows, or write .csv")
        text = WriteOnlyCell(sheet, _NOT_IN_XML.sub("\ufffd", value))
        text.data_type, text.quotePrefix = "s", bool(_FORMULA.match(value))
        return text

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Records")
    sheet.freeze_panes = "B2"
    try:
        for number, row in enumerate(rows):
            if number == _EXCEL_ROWS:
                raise ConfigError(f"the table has over Excel's {_EXCEL_ROWS:,} rows; write .csv")
            sheet.append([cell(value) for value in row])
    finally:
        workbook.save(path)
