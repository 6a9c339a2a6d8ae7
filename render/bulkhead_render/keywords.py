"""The keywords of JSON Schema that constrain a value, and the one that a misspelt name stands for."""

from functools import lru_cache

KEYWORDS = (
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "nullable"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "x-quote", "x-grammar"),
    *("formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
)
_SHORTEST_WITH_SLIPS = 4
"""Too many words are one character away from "if" and "not"."""
_LONGEST = max(map(len, KEYWORDS)) + 1


def keywords_like(name: str) -> tuple[str, ...]:
    """Those from which it differs only by case or by one character. A leading underscore switches a keyword off."""
    return () if len(name) > _LONGEST or name.startswith("_") else _keywords_like(name)


@lru_cache(4096)
def _keywords_like(name: str) -> tuple[str, ...]:
    if name in KEYWORDS:
        return ()
    if same := tuple(keyword for keyword in KEYWORDS if keyword.lower() == name.lower()):
        return same
    long_enough = (keyword for keyword in KEYWORDS if len(keyword) >= _SHORTEST_WITH_SLIPS)
    return tuple(keyword for keyword in long_enough if _is_one_slip(name.lower(), keyword.lower()))


def _is_one_slip(first: str, second: str) -> bool:
    """One character more, fewer or other, or two in each other's place."""
    if abs(len(first) - len(second)) > 1:
        return False
    at = next((index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None)
    if at is None:
        return True
    first, second = first[at:], second[at:]
    return first[1:] in (second, second[1:]) or first == second[1:] or first[1::-1] + first[2:] == second
