"""One run of `extract`: every document to its result, and then the output."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from bulkhead.batch.client import Gateway, connected, first_error
from bulkhead.batch.journal import Json
from bulkhead.batch.progress import show_progress
from bulkhead.documents.content import Content, DocumentError
from bulkhead.documents.helper import DocumentReader
from bulkhead.errors import ConfigError
from bulkhead.extraction.corrections import Corrections
from bulkhead.extraction.examples import load_examples
from bulkhead.extraction.extractor import Extractor
from bulkhead.extraction.inputs import Document, documents_in, find_files
from bulkhead.extraction.labels import checked_locale
from bulkhead.extraction.model import Model
from bulkhead.extraction.prompts import Task
from bulkhead.extraction.schemas import load_schema
from bulkhead.extraction.store import Store, output_id, replacing, row_id
from bulkhead.extraction.writers import OUTPUT_SUFFIXES, Table, write_output

_READERS = 2
_OPEN_CHARACTERS = 64 << 20
"""No further document is read while those that are open have this many, their scans counted."""


@dataclass(frozen=True)
class Options:
    """Each is named after its flag."""

    paths: Sequence[Path]
    schema: "str | PathLike[str] | Mapping[str, Any] | type"
    output: Path
    instructions: str | None = None
    examples: Path | None = None
    corrections: Path | None = None
    locale: str | None = None
    column: str | None = None
    id_column: str | None = None
    rows: str | None = None
    part_tokens: int | None = None
    concurrency: int = 32


@dataclass
class Summary:
    documents: int = 0
    requests: int = 0
    """That were sent. The others' answers were in the journal."""
    notes: list[str] = field(default_factory=list)
    warned: int = 0
    errors: list[str] = field(default_factory=list)
    """Each with its document's name."""
    is_finished: bool = False


class Run:
    def __init__(self, options: Options) -> None:
        """It checks all that it can without a server. Raises ConfigError or OSError."""
        self.summary = Summary()
        self._options, output = options, options.output
        _check(options)
        self._schema = schema = load_schema(options.schema)
        self._table = Table(schema.shape, options.rows)
        own_files = [*map(output.with_suffix, (*OUTPUT_SUFFIXES, ".review.html", ".labels.jsonl"))]
        own_files += filter(None, (schema.file, options.examples, options.corrections))
        self._files = find_files(options.paths, own_files)
        self._reader = DocumentReader()
        locale = checked_locale(options.locale)
        examples = load_examples(options.examples, schema, locale, self._reader) if options.examples else []
        self._corrections = Corrections(options.corrections, schema, locale) if options.corrections else None
        self._task = Task(schema, (options.instructions or "").strip(), examples, locale, options.part_tokens)
        self._mode = _strictest_mode(self._files)
        self._store = Store(output, self._mode)
        self._ids: dict[int, str] = {}
        self._done, self._failed, self._open_characters = 0.0, 0, 0
        self._reading = asyncio.Semaphore(_READERS)
        try:
            self._check_output()
        except ConfigError:
            self.close()
            raise

    def close(self) -> None:
        self._store.close()
        self._reader.close()

    async def extract_all(self, gateway: Gateway, model_name: str | None) -> None:
        async with connected(gateway) as client:
            model = await Model.named(model_name, client, self._store, self._options.concurrency)
            extractor = await Extractor.sized(self._task, model)
            causes = row_id("document", self._task.causes(), model.fingerprint, model.context)
            self.summary.documents = await asyncio.to_thread(lambda: sum(1 for _ in self._documents()))
            numbered = enumerate(self._documents())

            async def work() -> None:
                for number, document in numbered:
                    self._ids[number] = await self._extract(document, causes, model, extractor)

            counts = show_progress("documents", self.summary.documents, lambda: (self._done, self._failed))
            with first_error():
                async with asyncio.TaskGroup() as group:
                    progress = group.create_task(counts)
                    await asyncio.wait([group.create_task(work()) for _ in range(self._options.concurrency)])
                    progress.cancel()
            self.summary.requests = model.answered
        self._write()

    def results(self) -> Iterator[Json]:
        for result in self._store.results([self._ids[number] for number in sorted(self._ids)]):
            result = self._corrections.applied_to(result) if self._corrections else result
            if not result["error"]:
                result["warnings"] += self._schema.objections(result["record"])
            yield result

    def _documents(self) -> Iterator[Document]:
        return documents_in(self._files, self._options.column, self._options.id_column)

    async def _extract(self, document: Document, causes: str, model: Model, extractor: Extractor) -> str:
        """Returns the id of its result. One that failed is tried again in each run."""
        id, content, progress = row_id("document", causes, document.source, document.fault), Content(""), [0.0]

        def advance(share: float) -> None:
            self._done += share
            progress.append(share)

        try:
            async with self._reading:
                while self._open_characters > _OPEN_CHARACTERS:
                    await asyncio.sleep(0.1)
                id = row_id("document", id, await asyncio.to_thread(document.digest))
                if (known := self._store.get(id)) and not known["error"]:
                    self._done += 1
                    return id
                content = await asyncio.to_thread(partial(document.read, self._reader, model.takes_images))
            self._open_characters += (size := len(content.text) + sum(len(scan.url) for scan in content.scans))
            try:
                outcome = await extractor.extract(content, advance) | {"error": None}
            finally:
                self._open_characters -= size
        except DocumentError as error:
            outcome = {"record": None, "fields": {}, "warnings": [], "error": str(error)}
            self._failed += 1
        self._store.put(id, {"source": document.source, **outcome, "scans": len(content.scans), "text": content.text})
        self._done = min(self._done + 1 - sum(progress), self.summary.documents)
        return id

    def _check_output(self) -> None:
        output = self._options.output
        if output.exists() and output.stat().st_size and not self._store.get(output_id(output)):
            raise ConfigError(f"{output} has been edited, or is not from extract; move it away, or name another output")

    def _write(self) -> None:
        def counted(results: Iterator[Json]) -> Iterator[Json]:
            for result in results:
                if result["warnings"]:
                    self.summary.warned += 1
                if result["error"]:
                    self.summary.errors.append(f"{result['source']}: {result['error']}")
                yield result

        ids = [self._ids[number] for number in sorted(self._ids)]
        self._check_output()
        with replacing(self._options.output, self._mode) as new:
            write_output(new, counted(self.results()), self._table)
            self._store.put(output_id(new), {"documents": ids})
        self._store.compact(ids)
        self.summary.notes += self._corrections.notes() if self._corrections else ()
        self.summary.is_finished = True


def _check(options: Options) -> None:
    suffix = options.output.suffix.lower()
    if suffix not in OUTPUT_SUFFIXES:
        raise ConfigError(f"--output must end in one of {' '.join(OUTPUT_SUFFIXES)}, not be {options.output}")
    if not options.output.parent.is_dir():
        raise ConfigError(f"the folder of --output, {options.output.parent}, does not exist")
    if options.output.resolve() in (path.resolve() for path in options.paths):
        raise ConfigError(f"{options.output} is both an input and the --output; name another output")
    if options.rows and suffix == ".jsonl":
        raise ConfigError("--rows is for a table; give an --output that ends in .csv or .xlsx")
    if options.id_column and not options.column:
        raise ConfigError("--id-column needs --column")
    if options.part_tokens is not None and options.part_tokens < 64:
        raise ConfigError(f"--part-tokens must be at least 64, not {options.part_tokens}")


def _strictest_mode(files: Sequence[Path]) -> int:
    """An output quotes its documents, so no one may read it who may not read them all."""
    mode = 0o666
    for file in files:
        mode &= file.stat().st_mode if file.exists() else mode
    return mode & 0o644 | 0o600
