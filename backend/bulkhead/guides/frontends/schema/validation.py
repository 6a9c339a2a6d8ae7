"""The last word on a JSON answer: the `jsonschema` library, on the schema as it was sent, with formats asserted."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import best_match
from jsonschema.validators import extend
from referencing import Registry

from bulkhead.guides.frontends.schema.dialects import QUOTE, WrittenFloat, dialect_of, quote_check
from bulkhead.guides.frontends.schema.misspellings import corrected
from bulkhead_render.errors import GuideError

MAX_REPEATS = 32

FORMAT_CHECKER = FormatChecker(())
FORMAT_CHECKER.checkers.update(Draft202012Validator.FORMAT_CHECKER.checkers)


@FORMAT_CHECKER.checks("iri")
def _is_iri(value: object) -> bool:
    return FORMAT_CHECKER.conforms(_as_uri(value), "uri")


@FORMAT_CHECKER.checks("iri-reference")
def _is_iri_reference(value: object) -> bool:
    return FORMAT_CHECKER.conforms(_as_uri(value), "uri-reference")


def _as_uri(value: object) -> object:
    """RFC 3987, section 3.1: an IRI becomes a URI when its characters beyond ASCII are percent-encoded."""
    if not isinstance(value, str):
        return value
    return re.sub(r"[^\x00-\x9f\ud800-\udfff]+", lambda found: quote(found[0]), value)


class Validator:
    def __init__(self, schema: Any, subject: str = "the answer") -> None:
        self._subject = subject
        self._class = dialect_of(schema).validator
        self._schema = _without_drafts(corrected(schema))

    def check(self, text: str, sources: Sequence[str] | None = None) -> None:
        """`sources` are the texts that an `x-quote` string may come from."""
        kind = self._class if sources is None else extend(self._class, {QUOTE: quote_check(sources)})
        # Without a registry of our own, the library would fetch remote references.
        validator = kind(self._schema, registry=Registry(), format_checker=FORMAT_CHECKER)
        try:
            error = best_match(each for value in _readings(text) for each in validator.iter_errors(value))
        except Exception as failure:  # whatever the library trips over, the answer is not known to be valid
            raise GuideError(f"{self._subject} cannot be checked against its schema: {failure!s:.200}") from None
        if error:
            rule = "/".join(["#", *map(str, list(error.absolute_schema_path)[:-1])])
            raise GuideError(
                f'{self._subject} breaks the schema\'s "{error.validator or "false"}" at {rule}: '
                f"at {error.json_path}, {error.message:.300}"
            )


def _without_drafts(schema: Any) -> Any:
    """At a subschema that names its draft, the library would go on without our keywords."""
    if isinstance(schema, list):
        return list(map(_without_drafts, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key != "$schema" or not isinstance(value, str)}
    return {key: value if key in ("const", "enum") else _without_drafts(value) for key, value in kept.items()}


def _readings(text: str) -> Iterator[Any]:
    """Parsers disagree on which value of a repeated key counts, so each in turn must satisfy the schema."""
    turn, turns = 0, 1

    def read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal turns
        values: dict[str, list[Any]] = {}
        for key, value in pairs:
            values.setdefault(key, []).append(value)
            turns = max(turns, len(values[key]))
            if turns > MAX_REPEATS:
                raise ValueError(f"it repeats the key {key!r} more than {MAX_REPEATS} times")
        return {key: each[min(turn, len(each) - 1)] for key, each in values.items()}

    while turn < turns:
        yield json.loads(text, object_pairs_hook=read_object, parse_float=WrittenFloat)
        turn += 1
