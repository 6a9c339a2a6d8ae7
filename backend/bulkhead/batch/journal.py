"""A file of JSON rows that survives a kill. Each begins with its id, and is written whole once it is known."""

import fcntl
import json
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from bulkhead.errors import ConfigError
from bulkhead.protocol.json_text import encoded

Json = dict[str, Any]


class Journal:
    """A row's place is its bytes in the file, without the end of its line."""

    def __init__(self, path: Path, mode: int, id_prefix: str, command: str) -> None:
        """`mode` is for a new file. Read `rows`, and then call `keep_only`, before the first `append`."""
        self.path = path
        self._id_prefix = id_prefix
        self._command = command
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a file")
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, mode), "r+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ConfigError(f"another {command} is writing {path}") from None

    def rows(self) -> Iterator[tuple[Json, range]]:
        end = 0
        for line in self._file:
            start, end = end, end + len(line)
            if row := self._parsed(line):
                yield row, range(start, start + len(line.removesuffix(b"\n")))

    def read(self, place: range) -> bytes:
        return os.pread(self._file.fileno(), len(place), place.start)

    def append(self, row: Json) -> range:
        start, line = self._file.tell(), encoded(row)
        self._file.write(line + b"\n")
        self._file.flush()
        return range(start, start + len(line))

    def keep_only(self, rows: list[range]) -> None:
        """In place, since the disk may be full. What is dropped becomes spaces, which JSON allows around a row."""
        file = self._file
        if rows and rows[0].start:
            os.pwrite(file.fileno(), b" " * rows[0].start, 0)
        for row, following in pairwise(rows):
            if gap := following.start - row.stop - 1:
                os.pwrite(file.fileno(), b" " * gap + b"\n", row.stop)
        end = rows[-1].stop + 1 if rows else 0
        if rows and os.pread(file.fileno(), 1, end - 1) != b"\n":
            os.pwrite(file.fileno(), b"\n", end - 1)
        if file.seek(0, os.SEEK_END) > end:
            file.truncate(end)
        file.seek(end)

    def close(self) -> None:
        self._file.close()

    def _parsed(self, line: bytes) -> Json | None:
        """None for a blank line, and for a last one that an interruption cut short."""
        row_start = b'{"id":"' + self._id_prefix.encode()
        try:
            row = json.loads(line)
        except ValueError:
            if not line.strip() or (not line.endswith(b"\n") and line.lstrip()[: len(row_start)] in row_start):
                return None
            row = None
        if not isinstance(row, dict) or not str(row.get("id")).startswith(self._id_prefix):
            raise ConfigError(f"{self.path} is not the output of a {self._command}; name another output file")
        return row
