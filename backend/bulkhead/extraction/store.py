"""The journal beside an output. It has each answer and each document's result, under a digest of its causes."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from bulkhead.batch.journal import Journal, Json
from bulkhead.errors import ConfigError
from bulkhead.extraction.inputs import JOURNAL_SUFFIX
from bulkhead.protocol.json_text import encoded

Kind = Literal["answer", "document", "output"]
_PREFIX = "extract_"


def row_id(kind: Kind, *causes: Any) -> str:
    return f"{_PREFIX}{kind}_{hashlib.blake2b(encoded(causes), digest_size=16).hexdigest()}"


def output_id(path: Path) -> str:
    with path.open("rb") as file:
        return row_id("output", hashlib.file_digest(file, "sha256").hexdigest())


def journal_path(output: Path) -> Path:
    """Outputs that differ only in their format share it."""
    return output.with_suffix(JOURNAL_SUFFIX)


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Gives a new file, which takes the place of `path` if the block succeeds. An old file's permissions are kept."""
    path = path.resolve()
    descriptor, name = tempfile.mkstemp(path.suffix, ".", path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield Path(name)
            os.fsync(file)
        os.chmod(name, path.stat().st_mode if path.exists() else mode)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


class Store:
    def __init__(self, output: Path, mode: int = 0o600) -> None:
        self._journal = Journal(journal_path(output), mode, _PREFIX, "run of extract")
        try:
            self._places = {row["id"]: place for row, place in self._journal.rows()}
            self._journal.keep_only(sorted(self._places.values(), key=lambda place: place.start))
        except BaseException:
            self._journal.close()
            raise

    def get(self, id: str) -> Json | None:
        return json.loads(self._journal.read(self._places[id]))["value"] if id in self._places else None

    def put(self, id: str, value: Json) -> None:
        self._places[id] = self._journal.append({"id": id, "value": value})

    def results(self, ids: Sequence[str]) -> Iterator[Json]:
        for id in ids:
            if not (result := self.get(id)):
                raise ConfigError(f"a later run has changed {self._journal.path}; run extract again for this output")
            yield result

    def compact(self, documents: Sequence[str]) -> None:
        """The last step. Other documents' results go, with their texts. Answers are small and dear, so all stay."""
        wanted, places = set(documents), []
        for id, place in self._places.items():
            if id in wanted or not id.startswith(f"{_PREFIX}document"):
                places.append(place)
        if sum(len(place) + 1 for place in places) < self._journal.path.stat().st_size:
            with replacing(self._journal.path) as new, new.open("wb") as file:
                file.writelines(self._journal.read(place) + b"\n" for place in places)

    def close(self) -> None:
        self._journal.close()
