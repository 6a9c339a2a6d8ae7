"""Types whose schema, as pydantic writes it, admits values that pydantic then refuses. The masks leave those out."""

from itertools import pairwise
from typing import Any

DECIMAL = "decimal"
"""A keyword of ours on both branches of a `Decimal`: the number's own keywords, and a `pattern` for its digits."""
FORMATTED_NUMBER = (
    r"^-?(?:[$€£¥₹] ?-?[0-9][0-9.,]*|[0-9][0-9.,]* ?[$€£¥₹]|[0-9]+(?:[.,][0-9]+)*,[0-9]+(?:\.[0-9]+)?"
    r"|[A-Z]{2,3} ?[0-9][0-9.,]*[.,][0-9]{2}|[0-9][0-9.,]*[.,][0-9]{2} ?[A-Z]{3})$"
)
"""A `Decimal` without bounds has the schema of `float | str`. Any string will do, but these become numbers."""
_NUMBER_KEYWORDS = {"type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_DECIMAL_PATTERN = "^(?!^[-+.]*$)"
"""How some releases begin the pattern that holds `max_digits` and `decimal_places`. Its end is not always anchored."""
_HTTP_URL = {"format": "uri", "minLength": 1, "maxLength": 2083}


def is_from_pydantic(root: Any) -> bool:
    """It gives every model and field a title, and names no draft."""
    if not isinstance(root, dict) or "$schema" in root:
        return False
    fields = root["properties"].values() if isinstance(root.get("properties"), dict) else ()
    return any(isinstance(part, dict) and "title" in part for part in (root, *fields)) or "$defs" in root


def decimal_branches(branches: list[Any]) -> tuple[int, dict[str, Any]] | None:
    """Where an `anyOf` has a number and then a bare string, and the value of DECIMAL for those two."""
    for index, (number, string) in enumerate(pairwise(branches)):
        if not (isinstance(number, dict) and isinstance(string, dict)):
            continue
        pattern = string.get("pattern", _DECIMAL_PATTERN + ".*")
        if (
            (number.get("type"), string.get("type")) == ("number", "string")
            and number.keys() <= _NUMBER_KEYWORDS
            and string.keys() <= {"type", "pattern"}
            and str(pattern).startswith(_DECIMAL_PATTERN)
        ):
            return index, number | {"pattern": f"^(?:{pattern})$" if "pattern" in string else ""}
    return None


def is_http_url(schema: dict[str, Any]) -> bool:
    return all(schema.get(keyword) == value for keyword, value in _HTTP_URL.items())
