"""Where the values of a guide begin in its answer, and what its schemas expect there."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from bulkhead.guides.frontends.schema.document import read_schema
from bulkhead.guides.frontends.schema.evaluator import Evaluator
from bulkhead.guides.frontends.schema.shapes import Values, values_of
from bulkhead.guides.frontends.structural_tag import notation_of
from bulkhead.guides.frontends.text import read_choices
from bulkhead.guides.places.expected import Expected, expected_of
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import load_json
from bulkhead_render.parsing.notations import JSON, Notation
from bulkhead_render.parsing.stream import Literals
from bulkhead_render.translation.places import labelled_schemas
from bulkhead_render.translation.translator import START


def as_bytes(text: str) -> str:
    """One character for each byte, as in all texts of this package, since a token may end inside a character."""
    return text.encode().decode("latin-1")


class Root:
    """The outermost value at one place. Its schemas are read only once an answer gets there."""

    def __init__(self, schemas: Sequence[Any], notation: Notation | None) -> None:
        """Without a notation, it is one of a list of choices."""
        self.notation = notation
        self._schemas = schemas

    @cached_property
    def expected(self) -> Expected:
        return expected_of((Evaluator(), values) for schema in self._schemas for values in _read(schema))


def _read(schema: Any) -> list[Values]:
    try:
        return [values_of(read_schema(load_json(schema, "it", GuideError) if isinstance(schema, str) else schema))]
    except GuideError:  # a tool's, which matters only to the final check of a call to it
        return []


class Outline:
    def __init__(self, guide: Guide) -> None:
        self.guide = guide
        self.roots: dict[str, Root] = {}
        """By the text that comes right before each. That of `START` begins the answer."""
        if guide.is_json:
            self.roots[START] = Root([guide.source if guide.kind == "json_schema" else {"type": "object"}], JSON)
        elif guide.kind == "choice":
            self.roots[START] = Root([{"enum": read_choices(guide.source)}], None)
        elif guide.kind == "structural_tag":
            formats = defaultdict(list)
            for given, labels in labelled_schemas(json.loads(guide.source).get("format")):
                for label in labels:
                    formats[as_bytes(label)].append(given)
            for label, group in formats.items():
                self.roots[label] = Root([given.get("json_schema") for given in group], notation_of(group[0]))
        self.labels = Literals(self.roots)
