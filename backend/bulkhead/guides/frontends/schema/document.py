"""A schema, read once: each subschema that the root can reach is checked, and its references are resolved."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from jsonschema_specifications import REGISTRY as METASCHEMAS
from referencing.exceptions import Unresolvable

from bulkhead.guides.frontends.schema.dialects import GRAMMAR, QUOTE, dialect_of, grammar_language
from bulkhead.guides.frontends.schema.format_bounds import FORMAT_BOUNDS, bound_of
from bulkhead.guides.frontends.schema.misspellings import SCHEMA_LISTS, SCHEMA_MAPS, SCHEMAS, corrected
from bulkhead.guides.frontends.schema.pydantic_types import (
    DECIMAL,
    FORMATTED_NUMBER,
    decimal_branches,
    is_from_pydantic,
    is_http_url,
)
from bulkhead.guides.ir.regex import MAX_COUNT, python_pattern, translate
from bulkhead_render.errors import GuideError

MAX_DEPTH = 64
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_IN_PLACE = {*REFERENCES, "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependencies", "dependentSchemas"}


@dataclass(eq=False)
class Subschema:
    path: str
    keywords: dict[str, Any] = field(default_factory=dict)
    """Those that constrain a value in the schema's draft, with a `Subschema` in place of each nested schema."""


def shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_uri(value: object) -> bool:
    try:
        return isinstance(value, str) and bool(urlsplit(value))
    except ValueError:
        return False


def _is_types(value: object) -> bool:
    return value in TYPES or (isinstance(value, list) and all(name in TYPES for name in value))


def _is_grammar(value: object) -> bool:
    fields = value if isinstance(value, dict) else {}
    return fields.get("syntax") in ("lark", "regex") and isinstance(fields.get("definition"), str)


def _table(*rows: tuple[set[str], str, Callable[[Any], bool]]) -> dict[str, tuple[str, Callable[[Any], bool]]]:
    return {keyword: (expected, test) for keywords, expected, test in rows for keyword in keywords}


_COUNTS = {end + unit for end in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")}
_VALUES = _table(
    ({"type"}, f"one of {', '.join(TYPES)}, or a list of those", _is_types),
    (_COUNTS, "a whole number, 0 or more", lambda value: _is_number(value) and value >= 0 and value == int(value)),
    ({"minimum", "maximum"}, "a number", _is_number),
    ({"exclusiveMinimum", "exclusiveMaximum"}, "a number", lambda value: _is_number(value) or type(value) is bool),
    ({"multipleOf"}, "a number above 0", lambda value: _is_number(value) and value > 0),
    ({"pattern", "format", *REFERENCES}, "a string", lambda value: isinstance(value, str)),
    ({"uniqueItems", QUOTE}, "true or false", lambda value: isinstance(value, bool)),
    ({GRAMMAR}, 'an object with the "syntax" lark or regex, and a "definition"', _is_grammar),
    ({"required"}, "a list of property names", _is_names),
    ({"enum"}, "a list", lambda value: isinstance(value, list)),
    (SCHEMA_LISTS, "a list of schemas", lambda value: isinstance(value, list)),
    (SCHEMA_MAPS, "an object of schemas", lambda value: isinstance(value, dict)),
    (
        {"dependentRequired"},
        "an object of lists of property names",
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    ),
)


def read_schema(schema: object) -> Subschema:
    """Raises GuideError for a malformed keyword, a reference that leads outside or nowhere, or a cycle of them."""
    return _Reader(corrected(schema)).root


class _Reader:
    def __init__(self, schema: Any) -> None:
        self._dialect = dialect_of(schema)
        self._from_pydantic = is_from_pydantic(schema)
        self._read: dict[int, Subschema] = {}
        self._pending: list[tuple[Subschema, dict[str, Any], Any, int]] = []
        resolver = None
        if isinstance(schema, dict):
            resolver = METASCHEMAS.resolver_with_root(self._resource(schema, "#"))
        self.root = self._subschema(schema, "#", resolver, 0, entered=True)
        while self._pending:
            self._fill(*self._pending.pop())
        finished: set[Subschema] = set()
        for subschema in self._read.values():
            _refuse_cycles(subschema, [], finished)

    def _resource(self, schema: dict[str, Any], path: str) -> Any:
        keyword = self._dialect.id_keyword
        if not _is_uri(schema.get(keyword, "")):
            raise GuideError(f'invalid schema: "{keyword}" at {path} must be a URI, not {shown(schema[keyword])}')
        return self._dialect.specification.create_resource(schema)

    def _subschema(self, schema: Any, path: str, resolver: Any, depth: int, entered: bool = False) -> Subschema:
        if isinstance(schema, bool):
            return Subschema(path, {} if schema else {"enum": []})
        if not isinstance(schema, dict):
            raise GuideError(f"invalid schema: {path} must be an object, true or false, not {shown(schema)}")
        if depth > MAX_DEPTH:
            raise GuideError(f"the schema is nested more than {MAX_DEPTH} levels deep, at {path[:200]}...")
        if id(schema) not in self._read:
            if not entered and self._dialect.id_keyword in schema:
                resolver = resolver.in_subresource(self._resource(schema, path))
            self._read[id(schema)] = Subschema(path)
            self._pending.append((self._read[id(schema)], schema, resolver, depth))
        return self._read[id(schema)]

    def _fill(self, subschema: Subschema, schema: dict[str, Any], resolver: Any, depth: int) -> None:
        path = subschema.path

        def nested(value: Any, *steps: str | int) -> Subschema:
            pointer = "/".join(str(step).replace("~", "~0").replace("/", "~1") for step in steps)
            return self._subschema(value, f"{path}/{pointer}", resolver, depth + 1)

        alone = "$ref" in schema and self._dialect.ignores_ref_siblings
        for keyword, value in ({"$ref": schema["$ref"]} if alone else schema).items():
            if keyword not in self._dialect.keywords:
                continue
            if keyword in _VALUES and not _VALUES[keyword][1](value):
                expected, _ = _VALUES[keyword]
                raise GuideError(f'invalid schema: "{keyword}" at {path} must be {expected}, not {shown(value)}')
            if keyword == "pattern":
                _check_pattern(value, keyword, path)
            for pattern in value if keyword == "patternProperties" else ():
                _check_pattern(pattern, keyword, path)
            if keyword in FORMAT_BOUNDS and not bound_of(value, schema.get("format")):
                raise GuideError(
                    f'invalid schema: "{keyword}" at {path} must be a value of the "format" beside it, '
                    f"which must be date, time or date-time; it is {shown(value)}"
                )
            if keyword == GRAMMAR:
                _check_grammar(value, path)
            if keyword in REFERENCES:
                value = self._target(keyword, value, path, resolver)
            elif keyword in SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
                value = [nested(item, keyword, index) for index, item in enumerate(value)]
            elif keyword in SCHEMA_MAPS:
                value = {
                    key: item if keyword == "dependencies" and _is_names(item) else nested(item, keyword, key)
                    for key, item in value.items()
                }
            elif keyword in SCHEMAS:
                value = nested(value, keyword)
            elif keyword in _COUNTS:
                value = int(value)
                if value > MAX_COUNT and keyword.startswith("max"):
                    continue  # such as 2**53 for "no limit": no answer is that long, and the engines count in 32 bits
                if value > MAX_COUNT:
                    raise GuideError(f'the schema\'s "{keyword}" at {path} is {value}; the limit is {MAX_COUNT}')
            subschema.keywords[keyword] = value
        if schema.get(QUOTE) and (alone or "string" not in schema.get("type", "string")):
            raise GuideError(f'invalid schema: "{QUOTE}" at {path} must stand beside the "type" string')
        if self._from_pydantic:
            _add_pydantic_types(subschema, schema)
        _add_openapi_keywords(subschema, schema)

    def _target(self, keyword: str, reference: str, path: str, resolver: Any) -> Subschema:
        try:
            found = resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the last three: a pointer through a non-schema
            local = reference.startswith("#")
            fault = "points to nothing" if local else "is not in this schema, and remote references are never fetched"
            raise GuideError(f'invalid schema: "{keyword}" at {path}: {shown(reference)} {fault}') from None
        return self._subschema(found.contents, reference, found.resolver, 0, entered=True)


def _add_pydantic_types(subschema: Subschema, schema: dict[str, Any]) -> None:
    if "anyOf" in subschema.keywords and (found := decimal_branches(schema["anyOf"])):
        number, string = subschema.keywords["anyOf"][found[0] : found[0] + 2]
        if found[1] == {"type": "number", "pattern": ""}:
            string.keywords["not"] = Subschema(string.path, {"pattern": FORMATTED_NUMBER})
        else:
            number.keywords[DECIMAL] = string.keywords[DECIMAL] = found[1]
    if is_http_url(schema):
        subschema.keywords["format"] = "http-url"


def _add_openapi_keywords(subschema: Subschema, schema: dict[str, Any]) -> None:
    tag = schema.get("discriminator")
    if isinstance(name := tag.get("propertyName") if isinstance(tag, dict) else tag, str):
        subschema.keywords["discriminator"] = name
    if schema.get("nullable") is True:
        branches = [Subschema(subschema.path, keywords) for keywords in (subschema.keywords, {"type": "null"})]
        subschema.keywords = {"anyOf": branches}


def _check_pattern(pattern: str, keyword: str, path: str) -> None:
    try:
        # The validator looks up property names with `re` itself, in several places.
        translate(python_pattern(pattern) if keyword == "pattern" else pattern, in_schema=True)
    except re.error as error:
        raise GuideError(f'invalid schema: "{keyword}" at {path}: {shown(pattern)} is not a regex: {error}') from None


def _check_grammar(value: dict[str, str], path: str) -> None:
    try:
        grammar_language(value)
    except GuideError as error:
        raise GuideError(f"the grammar of the string at {path}: {error.reason}") from None


def _in_place(subschema: Subschema) -> Iterator[Subschema]:
    for keyword in _IN_PLACE.intersection(subschema.keywords):
        value = subschema.keywords[keyword]
        if isinstance(value, Subschema):
            yield value
        else:
            members = value.values() if isinstance(value, dict) else value
            yield from (member for member in members if isinstance(member, Subschema))


def _refuse_cycles(subschema: Subschema, trail: list[Subschema], finished: set[Subschema]) -> None:
    if subschema in finished:
        return
    if subschema in trail:
        cycle = " -> ".join(step.path for step in [*trail[trail.index(subschema) :], subschema])
        raise GuideError(f'invalid schema: a "$ref" cycle never reaches a value: {cycle[:300]}')
    for inner in _in_place(subschema):
        _refuse_cycles(inner, [*trail, subschema], finished)
    finished.add(subschema)
