"""A batch's output. Each row is written whole as soon as it is known, so the file is all that a later run needs."""

import fcntl
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any, BinaryIO

from bulkhead.batch.requests import ROW_PREFIX, BatchRequest
from bulkhead.errors import ConfigError
from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import shown

Json = dict[str, Any]

_ROW_START = b'{"id":"' + ROW_PREFIX.encode()


class Results:
    def __init__(self, path: Path, wanted: Set[str], retry_errors: bool) -> None:
        """`wanted` are the ids of the input's rows. Raises ConfigError rather than touch a file of another batch."""
        self.total = len(wanted)
        self.done: set[str] = set()
        self.outcomes: Counter[str] = Counter()
        """How many rows are "answered", "cut" at a limit of tokens, or "failed"."""
        self.first_error = ""
        self._path = path
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a file")
        self._file = _locked(path)
        kept_bytes = 0
        for line, row in self._rows():
            if row["id"] not in wanted and not row.get("error"):
                raise ConfigError(
                    f"{path} has an answer for {shown(row.get('custom_id'))}, but that request has since been changed "
                    "or removed; name another output file, or delete the rows of all such requests"
                )
            if row["id"] in wanted and row["id"] not in self.done and not (row.get("error") and retry_errors):
                self._count(row)
                kept_bytes += len(line)
        if kept_bytes != path.stat().st_size:
            self._drop_other_rows()

    @property
    def missing(self) -> int:
        return self.total - len(self.done)

    def write(self, request: BatchRequest, response: Json | None, error: Json | None) -> None:
        row = {"id": request.row_id, "custom_id": request.custom_id, "response": response, "error": error}
        self._file.write(encoded(row) + b"\n")
        self._file.flush()
        self._count(row)

    def close(self) -> None:
        self._file.close()

    def _rows(self) -> Iterator[tuple[bytes, Json]]:
        """Without a last one that an interruption cut short. A line is as it would have been written."""
        self._file.seek(0)
        for line in self._file:
            try:
                row = json.loads(line)
            except ValueError:
                if not line.strip() or (not line.endswith(b"\n") and line[: len(_ROW_START)] in _ROW_START):
                    continue
                row = None
            if not isinstance(row, dict) or not str(row.get("id")).startswith(ROW_PREFIX):
                raise ConfigError(f"{self._path} is not the output of a batch; name another output file")
            yield line.rstrip() + b"\n", row

    def _drop_other_rows(self) -> None:
        """Through a second file, so that an interruption meanwhile loses nothing."""
        path = self._path.resolve()
        replacement, unwritten = _locked(draft := path.with_name(f".{path.name}.new")), set(self.done)
        replacement.truncate(0)
        for line, row in self._rows():
            if row["id"] in unwritten:
                unwritten.remove(row["id"])
                replacement.write(line)
        replacement.flush()
        os.fsync(replacement)
        shutil.copymode(path, draft)
        draft.replace(path)
        self._file.close()
        self._file = replacement

    def _count(self, row: Json) -> None:
        self.done.add(row["id"])
        if error := row.get("error"):
            name = "" if row["custom_id"] is None else f"{shown(row['custom_id'])}: "
            self.first_error = self.first_error or f"{name}{error['message']}"
        self.outcomes["failed" if error else "cut" if _is_cut(row["response"]["body"]) else "answered"] += 1


def _locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ConfigError(f"another batch is writing {path}") from None
    return file


def _is_cut(body: Json) -> bool:
    by_choice = any(choice["finish_reason"] == "length" for choice in body.get("choices", ()))
    return by_choice or body.get("status") == "incomplete" or body.get("stop_reason") == "max_tokens"
