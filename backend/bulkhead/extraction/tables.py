"""Reading the rows of a CSV, Excel or JSON Lines file, as people save them."""

import csv
import datetime
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from bulkhead.batch.journal import Json
from bulkhead.batch.requests import bounded_lines
from bulkhead.documents.content import DocumentError
from bulkhead.errors import RequestError, first_line
from bulkhead.spans.words import word_key
from bulkhead_render.inputs import MAX_JSON_LENGTH, as_object, shown

JSON_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", *JSON_SUFFIXES)
MAX_WORKBOOK_BYTES = 256 << 20
"""Unpacked."""
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
"""How many may stand above the header."""


class Row(NamedTuple):
    number: int
    """Of its line in JSON Lines, and otherwise as a spreadsheet shows it."""
    cells: Json
    fault: str = ""

    def get(self, *names: str) -> Any:
        """The first of these columns that it has, in any case."""
        return self.cells.get(column_named(self.cells, names))


def column_named(columns: Collection[Any], names: Sequence[str]) -> Any:
    by_key = {word_key(column): column for column in columns if isinstance(column, str)}
    return next(filter(None, (name if name in columns else by_key.get(word_key(name)) for name in names)), None)


def read_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """A header is known by having one of `columns`. Blank rows are left out. Raises DocumentError."""
    try:
        if path.suffix.lower() in JSON_SUFFIXES:
            yield from _json_rows(path)
        else:
            grid = _sheet(path, columns) if path.suffix.lower() == ".xlsx" else _csv(path, _separator(path, columns))
            yield from _named_rows(grid, columns)
    except UnicodeDecodeError:
        raise DocumentError('it is not UTF-8; save it in that encoding, which Excel calls "CSV UTF-8"') from None
    except csv.Error as error:
        raise DocumentError(f"it is not valid CSV ({error}); look for a quotation mark that is not closed") from None
    except OSError as error:
        raise DocumentError(error.strerror or first_line(error)) from None


def _json_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        for number, line in enumerate(bounded_lines(file), 1):
            try:
                if line:
                    yield Row(number, as_object(line, "the line"))
            except RequestError as error:
                yield Row(number, {}, error.reason)


def _csv(path: Path, separator: str, strict: bool = True) -> Iterator[Sequence[Any]]:
    csv.field_size_limit(MAX_JSON_LENGTH)
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)


def _separator(path: Path, columns: Sequence[str]) -> str:
    """The one that gives the widest header. A file of one column has none, so its commas are text."""
    widths = {}
    for separator in ("\x1f", *_SEPARATORS):
        top = list(islice(_csv(path, separator, strict=False), _TITLE_ROWS + 1))
        header = next((cells for cells in top if column_named(cells, columns)), ())
        widths[separator] = len(header), 0 if header else max(map(len, top[:1]), default=0)
    return max(widths, key=widths.__getitem__)


def _sheet(path: Path, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
    """The first that has such a header."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise DocumentError(f"unpacked, it is over the limit of {MAX_WORKBOOK_BYTES >> 20} MiB; save it as CSV")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            tops = {sheet: sheet.iter_rows(max_row=_TITLE_ROWS + 1, values_only=True) for sheet in workbook.worksheets}
            suitable = (sheet for sheet, top in tops.items() if any(column_named(cells, columns) for cells in top))
            sheet = next(suitable, workbook.worksheets[0])
            sheet.reset_dimensions()  # some writers give wrong ones
            yield from ([_plain(cell) for cell in cells] for cells in sheet.iter_rows(values_only=True))
    except (DocumentError, OSError):
        raise
    except Exception as error:  # openpyxl passes on those of zipfile, of the XML parser and of its own checks
        raise DocumentError(f"it is encrypted or damaged, or is not an .xlsx file ({first_line(error)})") from None


def _plain(cell: Any) -> Any:
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat().removesuffix("T00:00:00")
    return str(cell) if isinstance(cell, datetime.timedelta) else cell


def _named_rows(grid: Iterator[Sequence[Any]], columns: Sequence[str]) -> Iterator[Row]:
    rows = ((number, cells) for number, cells in enumerate(grid, 1) if any(map(_is_filled, cells)))
    above: list[Sequence[Any]] = []
    for _, cells in islice(rows, _TITLE_ROWS + 1):
        if column_named(cells, columns):
            header = [str(cell).strip() if _is_filled(cell) else "" for cell in cells]
            break
        above.append(cells)
    else:
        found = f"; it begins with {shown(list(above[0]))}" if above else ""
        raise DocumentError(f"it has no column {' or '.join(map(repr, columns))}{found}")
    if twice := [name for index, name in enumerate(header) if name and name in header[:index]]:
        raise DocumentError(f"it has two columns named {shown(twice[0])}")
    for number, cells in rows:
        if any(map(_is_filled, cells[len(header) :])):
            yield Row(number, {}, "it has more cells than the header; put a text that has the separator in quotes")
        else:
            padded = [*cells, *[None] * (len(header) - len(cells))]
            yield Row(
                number,
                {name: cell if _is_filled(cell) else None for name, cell in zip(header, padded, strict=False) if name},
            )


def _is_filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())
