"""What a tool's schema says of the type of one argument, for notations in which a string has no quotes.

This only chooses between two readings of a text. The final validation judges the reading that was chosen.
"""

from collections.abc import Callable
from typing import Any

import regex

from bulkhead_render.inputs import referred_schema

Verdict = bool | None
"""None where the schema has nothing to say."""
_Test = Callable[[dict[str, Any]], Verdict]

_MAX_DEPTH = 40
_PATTERN_SECONDS = 0.05
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class PropertyTypes:
    def __init__(self, schema: Any) -> None:
        self._root = schema

    def admits(self, key: str, value: Any) -> bool:
        """By `type`, `enum` and `const` alone."""
        whole = isinstance(value, float) and value.is_integer()
        name = "integer" if whole else _TYPES.get(type(value), "string")

        def equals(member: Any) -> bool:
            return member == value and isinstance(member, bool) == isinstance(value, bool)

        return self._allows(key, lambda kind: kind == name or (kind, name) == ("number", "integer"), equals)

    def admits_strings(self, key: str) -> bool:
        return self._allows(key, lambda kind: kind == "string", lambda member: isinstance(member, str))

    def admits_others(self, key: str) -> bool:
        return self._allows(key, lambda kind: kind != "string", lambda member: not isinstance(member, str))

    def _allows(self, key: str, fits_type: Callable[[Any], bool], fits_member: Callable[[Any], bool]) -> bool:
        def of_value(keywords: dict[str, Any]) -> Verdict:
            kinds = keywords.get("type")
            kinds = [kinds] if isinstance(kinds, str) else _listed(kinds)
            kinds = [*kinds, "null"] if kinds and keywords.get("nullable") is True else kinds
            members = [keywords["const"]] if "const" in keywords else _listed(keywords.get("enum"))
            return _all([_any(list(map(fits_type, kinds))), _any(list(map(fits_member, members)))])

        value_walk = _Walk(self._root, of_value)
        object_walk = _Walk(self._root, lambda keywords: _all(list(map(value_walk.judge, _applied(keywords, key)))))
        return object_walk.judge(self._root) is not False


class _Walk:
    """Applies a test to a schema and to those that it refers to or combines, each of them once."""

    def __init__(self, root: Any, test: _Test) -> None:
        self._root, self._test = root, test
        self._verdicts: dict[int, Verdict] = {}

    def judge(self, schema: Any, depth: int = 0) -> Verdict:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return None
        if id(schema) not in self._verdicts:
            self._verdicts[id(schema)] = None  # for a reference that leads back here

            def each(schemas: Any) -> list[Verdict]:
                return [self.judge(inner, depth + 1) for inner in _listed(schemas)]

            required = each([referred_schema(self._root, schema.get("$ref")), *_listed(schema.get("allOf"))])
            unions = [_any(each(schema.get(keyword))) for keyword in ("anyOf", "oneOf")]
            own = _all([self._test(schema), *required, *unions])
            self._verdicts[id(schema)] = _any(each([schema.get("then"), schema.get("else")])) if own is None else own
        return self._verdicts[id(schema)]


def _applied(keywords: dict[str, Any], key: str) -> list[Any]:
    """The subschemas that one schema gives to a property."""
    properties, patterns = keywords.get("properties"), keywords.get("patternProperties")
    found = [properties[key]] if isinstance(properties, dict) and key in properties else []
    if isinstance(patterns, dict):
        found += [schema for pattern, schema in patterns.items() if _matches(pattern, key)]
    return found or [keywords.get("additionalProperties")]


def _matches(pattern: str, key: str) -> bool:
    try:
        return bool(regex.search(pattern, key, timeout=_PATTERN_SECONDS))
    except (regex.error, TimeoutError):
        return False


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _all(verdicts: list[Verdict]) -> Verdict:
    known = [verdict for verdict in verdicts if verdict is not None]
    return all(known) if known else None


def _any(verdicts: list[Verdict]) -> Verdict:
    known = [verdict for verdict in verdicts if verdict is not None]
    return any(known) if known else None
