"""A keyword that is nearly a real one was meant to constrain the answer, so it is not ignored as unknown ones are."""

from typing import Any

from bulkhead_render.errors import GuideError
from bulkhead_render.inputs import shown
from bulkhead_render.keywords import keywords_like

SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
SCHEMAS = {"not", "if", "then", "else", "items", "additionalItems", "unevaluatedItems", "contains"}
SCHEMAS |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_DEFINITIONS = {"definitions", "$defs"}
_SHORTEST_CERTAIN = 6
"""A slip in a shorter keyword may be another word, as "cost" is beside "const"."""


def corrected(schema: Any, path: str = "#") -> Any:
    """With each misspelt keyword as the one that it stands for. Raises GuideError where that is in doubt."""
    if isinstance(schema, list):
        return [corrected(item, f"{path}/{index}") for index, item in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for name, value in schema.items():
        keyword = _meant(name, schema, path)
        if keyword in SCHEMA_MAPS | _DEFINITIONS and isinstance(value, dict):
            value = {key: corrected(item, f"{path}/{name}/{key}") for key, item in value.items()}
        elif keyword in SCHEMA_LISTS or keyword in SCHEMAS:
            value = corrected(value, f"{path}/{name}")
        result[keyword] = value
    return result


def _meant(name: str, schema: dict[str, Any], path: str) -> str:
    if not (keywords := keywords_like(name)):
        return name
    keyword = keywords[0]
    is_certain = len(keywords) == 1 and (len(keyword) >= _SHORTEST_CERTAIN or keyword.lower() == name.lower())
    is_certain |= keyword == "$ref" and str(schema[name]).startswith("#")
    if is_certain and schema.get(keyword, schema[name]) == schema[name]:
        return keyword
    raise GuideError(
        f'invalid schema: {shown(name)} at {path[:200]} is no keyword, but nearly "{keyword}". '
        'Correct it, or begin it with "_" to have it ignored'
    )
