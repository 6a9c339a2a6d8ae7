"""Finds the objects of a schema whose keys a chat lists in the schema's order, as in "Give name, age and city"."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from bulkhead_render.request.chat import ChatRequest

_MOST_OBJECTS = 256
_BETWEEN_NAMES = re.compile(r"[\W_]+(?:(?:and|then|the)[\W_]+)*")


def listed_keys(request: ChatRequest) -> tuple[tuple[str, ...], ...]:
    """The required keys of each such object. The list may name its optional ones too."""
    if not request.guide or request.guide.kind != "json_schema":
        return ()
    said = "|".join(_words(each.text) for each in request.messages if each.role not in ("assistant", "tool"))
    found = []
    for properties, required in islice(_objects(json.loads(request.guide.source)), _MOST_OBJECTS):
        keys = tuple(filter(required.__contains__, properties))
        if len(keys) > 1 and any(_words(" ".join(names)) in said for names in {keys, tuple(properties)}):
            found.append(keys)
    return tuple(found)


def _words(text: str) -> str:
    return _BETWEEN_NAMES.sub(" ", f" {text} ".lower())


def _objects(schema: Any) -> Iterator[tuple[list[str], set[str]]]:
    """The properties and the required keys of each. The schema has not been checked yet."""
    pending = [schema]
    for value in pending:
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            properties, required = value.get("properties"), value.get("required")
            if isinstance(properties, dict) and isinstance(required, list):
                yield list(properties), {key for key in required if isinstance(key, str)}
