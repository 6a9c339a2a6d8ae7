"""Labelled documents, of which the nearest few become each document's worked examples."""

import json
import logging
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from bulkhead.documents.content import DocumentError
from bulkhead.documents.helper import DocumentReader
from bulkhead.errors import ConfigError
from bulkhead.extraction.inputs import documents_in
from bulkhead.extraction.labels import Label, LabelFile
from bulkhead.extraction.pointers import leaves
from bulkhead.extraction.schemas import Schema, Shape
from bulkhead.gateway.labels.nearest import WordIndex
from bulkhead.spans.dates import DateIndex
from bulkhead.spans.locator import Source

log = logging.getLogger(__name__)


class Example(NamedTuple):
    text: str
    answer: str
    """JSON."""

    def quotes(self, name: str) -> bool:
        """Whether the strings and numbers of this field stand in its text."""
        source, values = (
            Source("message", 0, self.text),
            leaves(json.loads(self.answer, parse_float=Decimal, parse_int=Decimal).get(name)),
        )
        return all(any(source.find(value)) for _, value in values if isinstance(value, str | Decimal))

    def answer_as_spelt(self, shape: Shape) -> str:
        """With its dates as the text spells them. A model copies far better than it converts, which the guide does."""
        record, index = json.loads(self.answer), DateIndex(self.text)

        def spelt(value: Any, shape: Shape) -> Any:
            if isinstance(value, dict):
                return {name: spelt(each, shape.property(name)) for name, each in value.items()}
            if isinstance(value, list):
                return [spelt(item, shape.items) for item in value]
            place = next(index.find(value), None) if shape.is_date() and isinstance(value, str) else None
            return self.text[place.start : place.stop] if place else value

        return json.dumps(spelt(record, shape), ensure_ascii=False)


class Examples:
    def __init__(self, examples: Sequence[Example] = ()) -> None:
        self.all = list({_single_spaced(example.text): example for example in examples}.values())
        self._index = WordIndex([example.text for example in self.all])

    def nearest(self, text: str, document: str, count: int) -> list[Example]:
        """The nearest first. Never the document itself, or `evaluate` would count copying as extracting."""
        found = [self.all[number] for number in self._index.nearest(text, count + 1)]
        own = (
            _single_spaced(document) if len(document) < 2 * max((len(each.text) for each in found), default=0) else None
        )
        return [example for example in found if _single_spaced(example.text) != own][:count]


def load_examples(path: Path, schema: Schema, locale: str | None, reader: DocumentReader) -> list[Example]:
    file, examples, faults = LabelFile(path, schema.shape, locale), [], []
    for label in file.labels:
        record = schema.without_forbidden_nulls(label.record)
        try:
            if fault := schema.fault(record):
                raise DocumentError(f"its answer breaks the schema: {fault}")
            examples.append(
                Example(label.text or _source_text(label, path, reader), json.dumps(record, ensure_ascii=False))
            )
        except DocumentError as error:
            faults.append(f"{label.place}: {error}")
    if not examples:
        raise ConfigError(f"no example can be used. {faults[0]}")
    if faults:
        log.warning("Examples left out: %d of %d. %s", len(faults), len(file.labels), faults[0])
    if file.unknown:
        log.warning("The schema lacks these fields of the examples: %s", ", ".join(map(repr, file.unknown)))
    return examples


def _source_text(label: Label, labels_path: Path, reader: DocumentReader) -> str:
    """A source is looked for beside the file of labels, and then in the current folder."""
    beside = labels_path.parent / (source := label.source or "")
    (document,) = documents_in([beside if beside.is_file() else Path(source)], None, None)
    try:
        return document.read(reader, takes_images=False).text
    except DocumentError as error:
        raise DocumentError(f"it has no text, and {source} gives none: {error}") from None


def _single_spaced(text: str) -> str:
    return " ".join(text.split())
