"""The record's schema: loading it, and what it says of each place in a record."""

import importlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import jsonschema
from pydantic import BaseModel, ValidationError
from referencing import Registry
from referencing.exceptions import Unresolvable

from bulkhead.batch.journal import Json
from bulkhead.errors import ConfigError, RenderError, first_line
from bulkhead_render.inputs import load_object, referred_schema
from bulkhead_render.request.guide_fields import MAX_GUIDE_LENGTH

_MAX_DEPTH = 12
"""A recursive schema has no bottom."""
_MAX_BRANCHES = 64
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class Shape:
    """One place of a schema, with its references and its combinations followed."""

    root: Json
    schemas: tuple[Any, ...]

    @classmethod
    def of(cls, root: Json) -> "Shape":
        return cls(root, (root,))

    @cached_property
    def branches(self) -> list[Json]:
        found: dict[int, Json] = {}
        pending = list(self.schemas)
        while pending and len(found) < _MAX_BRANCHES:
            if isinstance(schema := pending.pop(0), dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending.append(referred_schema(self.root, schema.get("$ref")))
                pending += [each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, ())]
        return list(found.values())

    @cached_property
    def types(self) -> set[str]:
        types = set()
        for branch in self.branches:
            given = branch.get("type", [])
            types |= set(given if isinstance(given, list) else [given])
            types |= {_TYPES.get(type(member), "null") for member in branch.get("enum", ())}
            types |= {"null"} if branch.get("nullable") else set()
        return types

    @cached_property
    def properties(self) -> dict[str, "Shape"]:
        declared = [branch["properties"] for branch in self.branches if "properties" in branch]
        names = dict.fromkeys(name for each in declared for name in each)
        return {name: Shape(self.root, tuple(each[name] for each in declared if name in each)) for name in names}

    @cached_property
    def items(self) -> "Shape":
        return Shape(self.root, tuple(branch["items"] for branch in self.branches if "items" in branch))

    def property(self, name: str) -> "Shape":
        others = tuple(branch.get("additionalProperties") for branch in self.branches)
        return self.properties.get(name) or Shape(self.root, others)

    def at(self, pointer: str) -> "Shape":
        shape = self
        for step in pointer.split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            shape = shape.items if step.isdecimal() and name not in shape.properties else shape.property(name)
        return shape

    def has(self, *keywords: str) -> bool:
        return any(keyword in branch for branch in self.branches for keyword in keywords)

    def requires(self, name: str) -> bool:
        return any(name in branch.get("required", ()) for branch in self.branches)

    def is_date(self) -> bool:
        return any(branch.get("format") == "date" for branch in self.branches)

    def is_union(self) -> bool:
        """Of several kinds of object, whose fields must not be mixed."""
        return self.has("anyOf", "oneOf") and sum("properties" in branch for branch in self.branches) > 1

    def has_lists(self, depth: int = 0) -> bool:
        inner = self.properties.values() if depth < 3 else ()
        return "array" in self.types or any(each.has_lists(depth + 1) for each in inner)


class Schema:
    def __init__(self, json_schema: Json, model: type[BaseModel] | None = None) -> None:
        self.json = json_schema
        self.shape = Shape.of(json_schema)
        self.file: Path | None = None
        self.has_descriptions = '"description": "' in json.dumps(json_schema)
        self._model = model
        kind = jsonschema.validators.validator_for(json_schema, jsonschema.Draft202012Validator)
        if error := jsonschema.exceptions.best_match(kind(kind.META_SCHEMA).iter_errors(json_schema)):
            raise ConfigError(f"the schema is not valid JSON Schema: at {error.json_path}, {error.message[:200]}")
        self._validator = kind(json_schema, registry=Registry())  # the default one would fetch a remote $ref
        if not self.shape.properties and not self.shape.items.branches:
            example = '{"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}'
            raise ConfigError(f"the schema declares no fields; it must be JSON Schema, such as {example}")

    def fault(self, record: Any) -> str | None:
        try:
            error = jsonschema.exceptions.best_match(self._validator.iter_errors(record))
        except (Unresolvable, re.error) as cause:
            raise ConfigError(f"the schema cannot be used: {first_line(cause)[:200]}") from None
        return error and f"at {error.json_path}, {error.message[:200]}"

    def objections(self, record: Any) -> list[str]:
        """Of a pydantic class's own validators, which its JSON Schema cannot say."""
        try:
            if self._model:
                self._model.model_validate_json(json.dumps(record))
        except ValidationError as error:
            name = error.title
            return [f"{'.'.join(map(str, (name, *each['loc'])))}: {each['msg']}" for each in error.errors()]
        return []

    def without_forbidden_nulls(self, value: Any, shape: Shape | None = None) -> Any:
        """In a label, null or an empty cell may stand for a field that is left out."""
        shape = shape or self.shape
        if isinstance(value, list):
            return [self.without_forbidden_nulls(item, shape.items) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            name: self.without_forbidden_nulls(inner, shape.property(name))
            for name, inner in value.items()
            if inner is not None or "null" in shape.property(name).types or shape.requires(name)
        }

    @cached_property
    def empty_record(self) -> Any:
        """The answer to `for_a_part` that has no value."""
        return _empty(self.for_a_part)

    @cached_property
    def for_a_part(self) -> Json:
        """A part of a document may lack any value."""
        definitions = {key: self.json[key] for key in ("$defs", "definitions", "$schema") if key in self.json}
        return _relaxed(self.shape, ()) | definitions


def _empty(relaxed: Json) -> Any:
    if relaxed.get("type") == "object":
        return {name: _empty(inner) for name, inner in relaxed["properties"].items()}
    return [] if relaxed.get("type") == "array" else None


def _relaxed(shape: Shape, owners: tuple[int, ...]) -> Json:
    """`owners` identify the objects above this place."""
    (first, *others), null = shape.schemas, {"type": "null"}
    schema = {"allOf": list(shape.schemas)} if others or not isinstance(first, dict) else first
    description = next(({"description": each["description"]} for each in shape.branches if "description" in each), {})
    if shape.types - {"null"} == {"array"} and shape.items.schemas and not shape.has("prefixItems"):
        return {"type": "array", "items": shape.items.schemas[0], **description}
    if shape.properties and not shape.is_union():
        identity = id(next(branch for branch in shape.branches if "properties" in branch))
        if identity not in owners and len(owners) < _MAX_DEPTH:
            properties = {name: _relaxed(inner, (*owners, identity)) for name, inner in shape.properties.items()}
            kind = ["object", "null"] if "null" in shape.types else "object"
            return {
                "type": kind,
                "properties": properties,
                "required": list(filter(shape.requires, properties)),
            } | description
    return schema if "null" in shape.types else {"anyOf": [schema, null]}


def load_schema(given: "str | PathLike[str] | Mapping[str, Any] | type[BaseModel]") -> Schema:
    if isinstance(given, type):
        if not issubclass(given, BaseModel):
            raise ConfigError(f"{given.__name__} is not a pydantic model")
        return Schema(given.model_json_schema(), given)
    if isinstance(given, Mapping):
        return _from_json(given, "the schema")
    module, colon, name = str(given).rpartition(":")
    if colon and name.isidentifier() and not Path(given).exists():
        schema = load_schema(_imported_class(module, name))
        schema.file = Path(module)
        return schema
    if (path := Path(given)).suffix == ".py":
        raise ConfigError(f"name the class too, as in --schema {path}:Invoice")
    with path.open("rb") as file:
        if len(data := file.read(MAX_GUIDE_LENGTH + 1)) > MAX_GUIDE_LENGTH:
            raise ConfigError(f"{path} is over {MAX_GUIDE_LENGTH >> 20} MiB, the limit for a schema")
    schema = _from_json(data, str(path))
    schema.file = path
    return schema


def _from_json(value: Any, name: str) -> Schema:
    try:
        fields = load_object(value, name)
    except RenderError as error:
        raise ConfigError(error.reason) from None
    fields = fields.get("json_schema", fields)  # as OpenAI's `response_format` wraps it
    is_wrapped = isinstance(fields.get("schema"), dict) and "properties" not in fields
    return Schema(fields["schema"] if is_wrapped else fields)


def _imported_class(module: str, name: str) -> type:
    path = Path(module)
    sys.path.insert(0, folder := str(path.parent.resolve()))
    try:
        if path.suffix == ".py" and (spec := importlib.util.spec_from_file_location("_record_schema", path)):
            assert spec.loader
            sys.modules[spec.name] = loaded = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(loaded)
        else:
            loaded = importlib.import_module(module)
    except Exception as error:
        raise ConfigError(f"{module} cannot be imported: {type(error).__name__}: {first_line(error)}") from None
    finally:
        sys.path.remove(folder)
    if not isinstance(found := getattr(loaded, name, None), type):
        raise ConfigError(f"{module} has no class {name}")
    return found


def inferred_schema(values: Iterable[Any]) -> Json:
    """One that these values satisfy, for the commands that have an output but not its schema."""
    values = list(values)
    schema: Json = {"type": sorted({_TYPES.get(type(value), "null") for value in values})}
    objects = [value for value in values if isinstance(value, dict)]
    if names := dict.fromkeys(name for each in objects for name in each):
        schema["properties"] = {name: inferred_schema(each[name] for each in objects if name in each) for name in names}
    if items := [item for value in values if isinstance(value, list) for item in value]:
        schema["items"] = inferred_schema(items)
    if (strings := [value for value in values if isinstance(value, str)]) and all(map(_ISO_DATE.fullmatch, strings)):
        schema["format"] = "date"
    return schema
