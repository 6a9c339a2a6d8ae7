"""The shapes that one subschema's own keywords describe, before it is combined with others."""

import math
import re
from typing import Any

from bulkhead.guides.frontends.schema.algebra import intersect
from bulkhead.guides.frontends.schema.dialects import GRAMMAR, QUOTE, grammar_language
from bulkhead.guides.frontends.schema.document import Subschema
from bulkhead.guides.frontends.schema.format_bounds import FORMAT_BOUNDS, bounded_texts
from bulkhead.guides.frontends.schema.formats import FORMATS, FORMATS_CHECKED_AT_END
from bulkhead.guides.frontends.schema.numbers import number_texts
from bulkhead.guides.frontends.schema.pydantic_types import DECIMAL
from bulkhead.guides.frontends.schema.shapes import (
    EVERY_TYPE,
    Arrays,
    Bound,
    Constants,
    Contains,
    Numbers,
    Objects,
    Others,
    Shape,
    Strings,
    both,
    exact,
    values_of,
)
from bulkhead.guides.ir.expressions import ANY_TEXT, every
from bulkhead.guides.ir.regex import python_pattern, translate

_SCALAR_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
_KEYWORDS = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", DECIMAL},
    "string": {"minLength", "maxLength", "pattern", "format", GRAMMAR, QUOTE, DECIMAL},
    "array": {"items", "prefixItems", "minItems", "maxItems", "contains", "uniqueItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "required", "propertyNames"}
    | {"minProperties", "maxProperties"},
}
_INTEGERS = Numbers(whole=True)


def own_shapes(keywords: dict[str, Any]) -> list[Shape]:
    declared = keywords.get("type", list(EVERY_TYPE))
    types = [declared] if isinstance(declared, str) else declared
    shapes = [shape for name, shape in EVERY_TYPE.items() if name in types]
    if "integer" in types and "number" not in types:
        shapes.append(_INTEGERS)
    readers = {"number": _numbers, "string": _strings, "array": _arrays, "object": _objects}
    narrowed = {name for name, own in _KEYWORDS.items() if not own.isdisjoint(keywords)}
    return [intersect(shape, readers[shape.type](keywords)) if shape.type in narrowed else shape for shape in shapes]


def unenforced(keywords: dict[str, Any]) -> list[str]:
    """The keywords of which the shapes may enforce only a part."""
    patterns = [("patternProperties", pattern) for pattern in keywords.get("patternProperties", ())]
    patterns += [("pattern", python_pattern(keywords["pattern"]))] if "pattern" in keywords else []
    found = [keyword for keyword, pattern in patterns if translate(pattern, in_schema=True).relaxed]
    # A dynamic reference is followed like a plain one, and branches do not tell each other what they have evaluated.
    found += [keyword for keyword in ("$dynamicRef", "$recursiveRef") if keyword in keywords]
    if not {"anyOf", "oneOf", "if", "not", "contains"}.isdisjoint(keywords):
        found += [keyword for keyword in ("unevaluatedItems", "unevaluatedProperties") if keyword in keywords]
    return [*found, "format"] if keywords.get("format") in FORMATS_CHECKED_AT_END else found


def constant_shapes(members: list[Any], path: str) -> list[Shape]:
    def only(value: object) -> Any:
        return values_of(Subschema(path, {"const": value}))

    scalars: dict[str, list[Any]] = {}
    shapes: list[Shape] = []
    for member in members:
        if isinstance(member, list):
            shapes.append(Arrays(tuple(map(only, member)), low=len(member), high=len(member)))
        elif isinstance(member, dict):
            keys, closed = tuple(member), Others((), values_of(Subschema(path, {"enum": []})))
            shapes.append(Objects({key: only(member[key]) for key in keys}, keys, keys, keys, (closed,)))
        elif not isinstance(member, float) or math.isfinite(member):
            scalars.setdefault(_SCALAR_TYPES[type(member)], []).append(member)
    return shapes + [Constants(name, tuple(group)) for name, group in scalars.items()]


def _numbers(keywords: dict[str, Any]) -> Any:
    digits: Any = ANY_TEXT
    if DECIMAL in keywords:
        digits = translate(python_pattern(keywords[DECIMAL]["pattern"]), in_schema=True).expr
    shape: Shape = Numbers(steps=(keywords["multipleOf"],) if "multipleOf" in keywords else (), texts=digits)
    for end, keyword in (("low", "minimum"), ("high", "maximum")):
        exclusive = keywords.get("exclusive" + keyword.title(), False)
        bounds = [] if isinstance(exclusive, bool) else [Bound(exact(exclusive), True)]
        bounds += [Bound(exact(keywords[keyword]), exclusive is True)] if keyword in keywords else []
        for bound in bounds:
            shape = intersect(shape, Numbers(low=bound) if end == "low" else Numbers(high=bound))
    return shape


def _strings(keywords: dict[str, Any]) -> Shape:
    language: Any = ANY_TEXT
    if keywords.get("format") in FORMATS:
        language = translate(f"^(?:{FORMATS[keywords['format']]})$", in_schema=True).expr
    for keyword in filter(keywords.__contains__, FORMAT_BOUNDS):
        language = every(language, bounded_texts(keyword, keywords[keyword], keywords["format"]))
    if "pattern" in keywords:
        language = every(language, translate(python_pattern(keywords["pattern"]), in_schema=True).expr)
    if GRAMMAR in keywords:
        language = every(language, grammar_language(keywords[GRAMMAR]))
    if DECIMAL in keywords:
        language = number_texts(_numbers(keywords[DECIMAL] | keywords))
    return Strings(language, keywords.get("minLength", 0), keywords.get("maxLength"), keywords.get(QUOTE, False))


def _arrays(keywords: dict[str, Any]) -> Shape:
    prefix, rest = keywords.get("prefixItems", ()), keywords.get("items")
    if isinstance(rest, list):
        prefix, rest = rest, keywords.get("additionalItems")
    wanted = values_of(keywords.get("contains"))
    contains = Contains(wanted, keywords.get("minContains", 1), keywords.get("maxContains"))
    return Arrays(
        prefix=tuple(map(values_of, prefix)),
        rest=values_of(rest),
        low=keywords.get("minItems", 0),
        high=keywords.get("maxItems"),
        contains=(contains,) if "contains" in keywords else (),
        unique=keywords.get("uniqueItems", False),
        evaluated=rest is not None,
    )


def _objects(keywords: dict[str, Any]) -> Shape:
    patterns = tuple((pattern, values_of(item)) for pattern, item in keywords.get("patternProperties", {}).items())
    others = Others(patterns, values_of(keywords.get("additionalProperties")))
    named = {key: values_of(item) for key, item in keywords.get("properties", {}).items()}
    for pattern, values in patterns:
        named |= {key: both(own, values) for key, own in named.items() if re.search(pattern, key)}
    required = tuple(dict.fromkeys(keywords.get("required", ())))
    return Objects(
        named,
        tuple(named) if "properties" in keywords else None,
        listed=required,
        present=required,
        others=(others,) if patterns or others.additional.schemas else (),
        invites_others="additionalProperties" in keywords,
        names=values_of(keywords.get("propertyNames")),
        low=keywords.get("minProperties", 0),
        high=keywords.get("maxProperties"),
    )
