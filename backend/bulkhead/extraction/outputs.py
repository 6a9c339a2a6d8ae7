"""Reading the results in an output of `extract`."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from bulkhead.batch.journal import Json
from bulkhead.errors import ConfigError
from bulkhead.extraction.store import Store, journal_path, output_id
from bulkhead.extraction.tables import JSON_SUFFIXES


def read_results(path: Path) -> list[Json]:
    """A table lacks the spans and the texts, so its results come from its journal."""
    if not path.is_file():
        raise ConfigError(f"{path} does not exist, or is not a file")
    if path.suffix.lower() in JSON_SUFFIXES:
        return list(_lines(path))
    if not journal_path(path).is_file():
        raise ConfigError(f"{path} needs {journal_path(path)} beside it, which extract wrote with it")
    with closing(Store(path)) as store:
        if not (written := store.get(output_id(path))):
            raise ConfigError(f"{path} has been changed since extract wrote it; a corrected copy can be the --labels")
        return list(store.results(written["documents"]))


def _lines(path: Path) -> Iterator[Json]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                result = json.loads(line) if line.strip(b"\xef\xbb\xbf \t\r\n") else None
            except (ValueError, RecursionError):
                result = {}
            if result is None:
                continue
            if not isinstance(result, dict) or not {"source", "record"} <= result.keys():
                raise ConfigError(f"{path}, line {number}: it is not a result of extract, with source and record")
            yield {"error": None, "warnings": [], "text": None} | result | {"fields": result.get("fields") or {}}
