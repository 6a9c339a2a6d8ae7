"""A guide in words, for the model: a mask tells it which tokens it may write, but not what a field means."""

import json
from collections import deque
from dataclasses import replace
from itertools import count, pairwise
from typing import Any, NamedTuple

from bulkhead_render.errors import RequestError
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import referred_schema
from bulkhead_render.request.messages import Message

MAX_AUTO_LENGTH = 6000
MAX_LENGTH = 1 << 18
_MAX_WORK = 500_000
"""References let a small schema lead to the same large union from every field."""
_MAX_DEPTH = 24
_MAX_SHOWN_MEMBERS = 40
_TYPES = ("string", "number", "integer", "boolean", "object", "array")
_HEADING = "Answer in JSON with these fields:"
_KINDS = {
    "json_object": "Answer with a JSON object.",
    "choice": "Answer with one of these: {}",
    "regex": "The answer must match this regular expression: {}",
    "grammar": "The answer must follow this grammar:\n{}",
    "structural_tag": "The answer must have this structure: {}",
}


class _Field(NamedTuple):
    place: tuple[int, ...]
    """Its index at each level, which orders the lines."""
    name: str
    schema: Any
    optional: bool


def full_listing(guide: Guide) -> str:
    if guide.kind != "json_schema":
        return _KINDS[guide.kind].format(guide.source)
    listing = _Listing(json.loads(guide.source), MAX_LENGTH)
    if not listing.complete:
        raise RequestError(f"show_schema is always, but the list of fields has over {MAX_LENGTH} characters")
    return listing.text


def missing_listing(guide: Guide, prompt: str) -> str:
    """The fields, if they have a description that the prompt lacks."""
    if guide.kind != "json_schema" or '"description"' not in guide.source:
        return ""
    listing, said = _Listing(json.loads(guide.source), MAX_AUTO_LENGTH), _single_spaced(prompt)
    for description in listing.descriptions:
        spellings = (description, json.dumps(description)[1:-1], json.dumps(description, ensure_ascii=False)[1:-1])
        if not any(_single_spaced(spelling) in said for spelling in spellings):
            return listing.text
    return ""


def with_listing(messages: tuple[Message, ...], listing: str) -> tuple[Message, ...]:
    """No system turn is added: some templates refuse one, and others would drop their default text for it."""
    first = messages[0]
    if first.role in ("system", "developer", "user"):
        return replace(first, content=f"{first.text}\n\n{listing}"), *messages[1:]
    return Message("user", listing), *messages


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


class _Listing:
    """A schema may be malformed here, since the guide's compiler has not seen it yet. What is odd is passed over."""

    def __init__(self, root: Any, limit: int) -> None:
        """Level by level, for as long as the text has at most `limit` characters."""
        self._root = root
        self._listed: dict[int, str] = {}
        """The field under which each object's own fields are listed."""
        self._fields = deque([_Field((), "the answer", root, optional=False)])
        self._work = 0
        self.descriptions: set[str] = set()
        self.complete = False
        lines, length = {}, 0
        while self._fields:
            line, descriptions = self._line(field := self._fields.popleft())
            if (length := length + len(line) + 1) > limit or self._work > _MAX_WORK:
                break
            lines[field.place] = line
            self.descriptions.update(descriptions)
            self.complete = not self._fields
        self.text = "\n".join(lines[place] for place in sorted(lines))

    def _line(self, field: _Field) -> tuple[str, list[str]]:
        parts = self._parts([field.schema])
        items = self._parts([part["items"] for part in parts if "items" in part])
        kinds = [_kind(part, items if "items" in part else []) for part in parts]
        if ("number", "string") in pairwise(kinds) and "$schema" not in self._root:
            kinds.remove("string")  # pydantic's Decimal, which a model that is offered a string writes less well
        notes = [" or ".join(dict.fromkeys(filter(None, kinds))), *(note for part in parts for note in _notes(part))]
        objects = [part for part in parts + items if isinstance(part.get("properties"), dict)]
        notes += [f"like {self._listed[id(part)]}" for part in objects if id(part) in self._listed]
        said = ", ".join(dict.fromkeys(filter(None, [*notes, "optional" if field.optional else ""])))
        descriptions = list(dict.fromkeys(text for part in parts + items if (text := _description(part))))
        explained = " ".join(map(_single_spaced, descriptions))
        self._queue_fields(field, objects)
        if not field.place:
            heading = _HEADING if objects and not items else f"Answer in JSON ({said})" + (":" if objects else ".")
            return f"{explained}\n{heading}".lstrip(), descriptions
        line = "  " * (len(field.place) - 1) + f"- {field.name}" + (f" ({said})" if said else "")
        return line + (f": {explained}" if explained else ""), descriptions

    def _queue_fields(self, owner: _Field, objects: list[dict[str, Any]]) -> None:
        indices = count()
        for part in objects:
            if len(owner.place) < _MAX_DEPTH and id(part) not in self._listed:
                self._listed[id(part)] = owner.name
                needed = set(map(str, part["required"])) if isinstance(part.get("required"), list) else set()
                self._fields += (
                    _Field((*owner.place, next(indices)), _single_spaced(key), schema, optional=key not in needed)
                    for key, schema in part["properties"].items()
                )

    def _parts(self, schemas: list[Any]) -> list[dict[str, Any]]:
        """The schemas, and those that their references and combinations lead to."""
        parts: dict[int, dict[str, Any]] = {}
        pending = deque(schemas)
        while pending and len(parts) < _MAX_SHOWN_MEMBERS:
            self._work += 1 + len(parts)
            if isinstance(part := pending.popleft(), dict) and id(part) not in parts:
                parts[id(part)] = part
                groups = (part.get(keyword) for keyword in ("allOf", "anyOf", "oneOf"))
                pending.append(referred_schema(self._root, part.get("$ref")))
                pending += (each for group in groups if isinstance(group, list) for each in group[:_MAX_SHOWN_MEMBERS])
        return list(parts.values())


def _description(schema: dict[str, Any]) -> str:
    return text.strip() if isinstance(text := schema.get("description"), str) else ""


def _kind(schema: dict[str, Any], items: list[dict[str, Any]]) -> str:
    members = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(members, list) and len(members) <= _MAX_SHOWN_MEMBERS:
        return " or ".join(json.dumps(member, ensure_ascii=False) for member in members)
    if kinds := dict.fromkeys(filter(None, (_kind(item, []) for item in items))):
        return "list of " + " or ".join(kind + "s" if kind in _TYPES else kind for kind in kinds)
    if isinstance(schema.get("format"), str):
        return schema["format"]
    types = schema.get("type", [])
    return " or ".join(map(str, types if isinstance(types, list) else [types]))


def _notes(schema: dict[str, Any]) -> list[str]:
    flags = {"x-quote": "copied exactly from the text", "uniqueItems": "no repeats", "nullable": "or null"}
    return [note for keyword, note in flags.items() if schema.get(keyword) is True]
