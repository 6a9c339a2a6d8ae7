"""A guide in words, for the model: a mask tells it which tokens it may write, but not what a field means."""

import json
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import unquote

from bulkhead_render.guide import Guide
from bulkhead_render.request.messages import Message

MAX_AUTO_LENGTH = 6000
_MAX_DEPTH = 24
_MAX_SHOWN_MEMBERS = 40
_HEADING = "Answer in JSON with these fields:"
_KINDS = {
    "json_object": "Answer with a JSON object.",
    "choice": "Answer with one of these: {}",
    "regex": "The answer must match this regular expression: {}",
    "grammar": "The answer must follow this grammar:\n{}",
    "structural_tag": "The answer must have this structure: {}",
}


class _Line(NamedTuple):
    depth: int
    text: str
    descriptions: tuple[str, ...]


def full_listing(guide: Guide) -> str:
    if guide.kind != "json_schema":
        return _KINDS[guide.kind].format(guide.source)
    return _text(_Lister(json.loads(guide.source)).lines)


def missing_listing(guide: Guide, prompt: str, limit: int) -> str:
    """The fields, as deep as fits `limit` characters, if they have a description that the prompt lacks."""
    if guide.kind != "json_schema" or '"description"' not in guide.source:
        return ""
    kept, length = set(), 0
    lines = _Lister(json.loads(guide.source)).lines
    for index in sorted(range(len(lines)), key=lambda index: lines[index].depth):
        if (length := length + 2 * lines[index].depth + len(lines[index].text) + 1) > limit:
            break
        kept.add(index)
    lines = [line for index, line in enumerate(lines) if index in kept]
    said = _single_spaced(prompt)
    for description in (each for line in lines for each in line.descriptions):
        spellings = (description, json.dumps(description)[1:-1], json.dumps(description, ensure_ascii=False)[1:-1])
        if not any(_single_spaced(spelling) in said for spelling in spellings):
            return _text(lines)
    return ""


def with_listing(messages: tuple[Message, ...], listing: str) -> tuple[Message, ...]:
    """No system turn is added: some templates refuse one, and others would drop their default text for it."""
    first = messages[0]
    if first.role in ("system", "developer"):
        return replace(first, content=f"{first.text}\n\n{listing}"), *messages[1:]
    if first.role == "user":
        return replace(first, content=f"{first.text}\n\n{listing}"), *messages[1:]
    return Message("user", listing), *messages


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _text(lines: list[_Line]) -> str:
    return "\n".join("  " * max(line.depth - 1, 0) + line.text for line in lines)


class _Lister:
    """A schema may be malformed here, since the guide's compiler has not seen it yet. What is odd is passed over."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._listed: dict[int, str] = {}
        """The field under which each object's own fields were first listed."""
        self.lines: list[_Line] = []
        self._add("the answer", root, 0, optional=False)

    def _add(self, name: str, schema: Any, depth: int, optional: bool) -> None:
        parts = self._parts(schema)
        items = [part for each in parts if "items" in each for part in self._parts(each["items"])]
        kinds = [_kind(part, items) for part in parts]
        notes = [" or ".join(dict.fromkeys(filter(None, kinds))), *(note for part in parts for note in _notes(part))]
        objects = [part for part in parts + items if isinstance(part.get("properties"), dict)]
        notes += [f"like {self._listed[id(part)]}" for part in objects if id(part) in self._listed]
        said = ", ".join(dict.fromkeys(filter(None, [*notes, "optional" * optional])))
        descriptions = tuple(dict.fromkeys(text for part in parts + items if (text := _description(part))))
        explained = " ".join(map(_single_spaced, descriptions))
        if depth:
            text = f"- {name}" + (f" ({said})" if said else "") + (f": {explained}" if explained else "")
        else:
            heading = _HEADING if objects and not items else f"Answer in JSON ({said})" + (":" if objects else ".")
            text = f"{explained}\n{heading}".lstrip()
        self.lines.append(_Line(depth, text, descriptions))
        for part in objects:
            if depth < _MAX_DEPTH and id(part) not in self._listed:
                self._listed[id(part)] = name
                required = part.get("required")
                needed = set(map(str, required)) if isinstance(required, list) else set()
                for key, field in part["properties"].items():
                    self._add(_single_spaced(key), field, depth + 1, key not in needed)

    def _parts(self, schema: Any) -> list[dict[str, Any]]:
        """The schema, and those that its references and combinations lead to."""
        parts, seen = [schema], {id(schema)}
        for part in parts:
            if isinstance(part, dict) and len(parts) < _MAX_SHOWN_MEMBERS:
                groups = (part.get(keyword) for keyword in ("allOf", "anyOf", "oneOf"))
                branches = [each for group in groups if isinstance(group, list) for each in group[:_MAX_SHOWN_MEMBERS]]
                parts += [each for each in (self._target(part.get("$ref")), *branches) if id(each) not in seen]
                seen.update(map(id, parts))
        return [part for part in parts if isinstance(part, dict)]

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


def _description(schema: dict[str, Any]) -> str:
    return text.strip() if isinstance(text := schema.get("description"), str) else ""


def _kind(schema: dict[str, Any], items: list[dict[str, Any]]) -> str:
    members = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(members, list) and len(members) <= _MAX_SHOWN_MEMBERS:
        return " or ".join(json.dumps(member, ensure_ascii=False) for member in members)
    if "items" in schema and (kinds := dict.fromkeys(filter(None, (_kind(item, []) for item in items)))):
        return f"list of {' or '.join(kinds)}"
    if isinstance(schema.get("format"), str):
        return schema["format"]
    types = schema.get("type", [])
    return " or ".join(map(str, types if isinstance(types, list) else [types]))


def _notes(schema: dict[str, Any]) -> list[str]:
    flags = {"x-quote": "copied exactly from the text", "uniqueItems": "no repeats", "nullable": "or null"}
    return [note for keyword, note in flags.items() if schema.get(keyword) is True]
