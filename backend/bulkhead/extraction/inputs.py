"""The documents that a run's paths stand for: files, the files in folders, and the rows of tables."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bulkhead.documents.content import SUFFIXES, Content, DocumentError, Limits
from bulkhead.documents.helper import DocumentReader
from bulkhead.errors import ConfigError
from bulkhead.extraction.tables import TABLE_SUFFIXES, Row, column_named, read_rows
from bulkhead_render.inputs import clean_text, shown

MAX_FILE_BYTES = 128 << 20
LIMITS = Limits(pages=5000, characters=16 << 20, scans=200, seconds=60)
JOURNAL_SUFFIX = ".journal"


@dataclass(frozen=True)
class Document:
    """It is a file, or a row's text, or has failed already."""

    source: str
    path: Path | None = None
    text: str = ""
    fault: str = ""

    def digest(self) -> str:
        """Of its content. This and `read` raise DocumentError."""
        return hashlib.sha256(self._data()).hexdigest()

    def read(self, reader: DocumentReader, takes_images: bool) -> Content:
        data, limits = self._data(), LIMITS if takes_images else LIMITS._replace(scans=0)
        if self.path:
            return reader.read(data, self.path.suffix.lower(), limits)
        limits.check(len(self.text), 0)
        return Content(self.text)

    def _data(self) -> bytes:
        if self.fault:
            raise DocumentError(self.fault)
        if not self.path:
            return self.text.encode()
        try:
            if (size := self.path.stat().st_size) > MAX_FILE_BYTES:
                raise DocumentError(f"it has {size >> 20:,} MiB; the limit is {MAX_FILE_BYTES >> 20}")
            if not self.path.is_file():
                raise DocumentError("it is not a regular file")
            if not size:
                raise DocumentError("it is empty")
            return self.path.read_bytes()
        except OSError as error:
            raise DocumentError(error.strerror or "it cannot be read") from None


def find_files(paths: Sequence[Path], own_files: Collection[Path]) -> list[Path]:
    """In a folder, hidden files and the run's `own_files` are passed over."""
    skipped, found = {path.resolve() for path in own_files}, dict[Path, Path]()
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist")
        for file in _files_in(path, set()) if path.is_dir() else [path]:
            if file is path or Path(os.path.realpath(file)) not in skipped:
                found.setdefault(Path(os.path.abspath(file)), file)
    if not found:
        raise ConfigError(f"there are no documents in {', '.join(map(str, paths))}")
    return list(found.values())


def _files_in(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())
    for entry in sorted(folder.iterdir(), key=lambda entry: _natural_order(entry.name)):
        is_litter = entry.name in ("Thumbs.db", "desktop.ini", "__pycache__", "__MACOSX")
        if is_litter or entry.name.startswith((".", "~$")) or entry.suffix == JOURNAL_SUFFIX:
            continue
        if not entry.is_dir() or not os.access(entry, os.R_OK | os.X_OK):
            yield entry
        elif entry.resolve() not in visited:
            yield from _files_in(entry, visited)


def _natural_order(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


def documents_in(files: Sequence[Path], column: str | None, id_column: str | None) -> Iterator[Document]:
    for path in files:
        source, suffix = clean_text(str(path)), path.suffix.lower()
        if suffix in SUFFIXES:
            yield Document(source, path)
        elif suffix not in TABLE_SUFFIXES:
            yield Document(source, fault=f"its type is not read; the known ones are {' '.join(SUFFIXES)}")
        elif not column:
            yield Document(source, fault="it is a table; name the column that has the texts with --column")
        else:
            try:
                yield from _row_documents(path, source, column, id_column)
            except DocumentError as error:
                yield Document(source, fault=str(error))


def _row_documents(path: Path, table: str, column: str, id_column: str | None) -> Iterator[Document]:
    seen: set[str] = set()
    for row in read_rows(path, [column]):
        if (document := _row_document(table, row, column, id_column)).source in seen:
            yield Document(f"{document.source} (row {row.number})", fault=f"an earlier row has the same {id_column!r}")
        else:
            seen.add(document.source)
            yield document


def _row_document(table: str, row: Row, column: str, id_column: str | None) -> Document:
    name = row.get(id_column) if id_column else None
    source = f"{table}#{row.number if name is None else str(name).strip()}"
    for wanted in filter(None, (column, id_column)):
        if row.fault or not column_named(row.cells, [wanted]):
            return Document(source, fault=row.fault or f"it has no {wanted!r}, only {shown(list(row.cells))}")
    if isinstance(text := row.get(column), dict | list):
        return Document(source, fault=f"its {column!r} is not a text")
    if text is None or not str(text).strip():
        return Document(source, fault=f"its {column!r} is empty")
    return Document(source, text=re.sub(r"\r\n?", "\n", str(text)).strip())
