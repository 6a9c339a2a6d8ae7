"""Reading what people send: JSON, loosely typed values, and text that may be broken."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from bulkhead_render.errors import RenderError, RequestError

MAX_JSON_LENGTH = 32 << 20
MAX_JSON_DEPTH = 128

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SHOWN_LENGTH = 80


def shown(value: Any) -> str:
    """A short, one-line spelling of a user's value, for an error message or a log."""
    text = repr(value[: _SHOWN_LENGTH + 1] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= _SHOWN_LENGTH else text[: _SHOWN_LENGTH - 3] + "..."


def clean_text(text: str) -> str:
    """Replace lone surrogates, which neither UTF-8 nor a tokenizer can hold, with U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with `change` applied to every string, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return value


def strings_in(value: Any) -> list[str]:
    """Every string of a JSON value, keys included."""
    if isinstance(value, dict):
        return [*value, *strings_in(list(value.values()))]
    if isinstance(value, list):
        return [text for item in value for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def referred_schema(root: Any, reference: Any) -> Any:
    """Follow a `$ref` that is a JSON pointer into `root`. None for any other, and where it leads nowhere."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        children = {str(index): item for index, item in enumerate(target)} if isinstance(target, list) else target
        target = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
    return target


def nests_deeper(value: Any, limit: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        if not level:
            return False
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{shown(text)} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def load_json(text: str | bytes, name: str, error: type[RenderError] = RequestError) -> Any:
    """Parse the JSON text of the field `name`. No string in the result holds a lone surrogate."""
    if len(text) > MAX_JSON_LENGTH:
        raise error(f"{name} is larger than {MAX_JSON_LENGTH >> 20} MiB")
    try:
        text = clean_text(text) if isinstance(text, str) else text.decode()
        value = _DECODER.decode(text.removeprefix("\ufeff"))
    except RecursionError:
        raise error(f"{name} nests deeper than {MAX_JSON_DEPTH} levels") from None
    except ValueError as cause:
        raise error(f"{name} is not valid JSON: {cause}") from None
    if text.count("{") + text.count("[") > MAX_JSON_DEPTH and nests_deeper(value, MAX_JSON_DEPTH):
        raise error(f"{name} nests deeper than {MAX_JSON_DEPTH} levels")
    return map_strings(value, clean_text) if _ESCAPED_SURROGATE.search(text) else value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):  # a message that the OpenAI client returned, sent back as it came
        return value.model_dump()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def load_object(value: Any, name: str, error: type[RenderError] = RequestError) -> dict[str, Any]:
    """A private copy of a JSON object that came as text or as Python values, under the same limits either way."""
    if isinstance(value, Mapping):
        try:
            value = json.dumps(value, ensure_ascii=False, default=_plain)
        except RecursionError:
            raise error(f"{name} nests deeper than {MAX_JSON_DEPTH} levels") from None
        except (TypeError, ValueError) as cause:
            raise error(f"{name} is not valid JSON: {cause}") from None
    return as_object(value, name, error)


def as_object(value: Any, name: str, error: type[RenderError] = RequestError) -> dict[str, Any]:
    """A field that holds an object, or the JSON text of one."""
    loaded = load_json(value, name, error) if isinstance(value, str | bytes) else value
    if not isinstance(loaded, dict):
        raise error(f"{name} must be a JSON object, not {shown(loaded)}")
    return loaded


def as_list(value: Any, name: str, limit: int) -> list[Any]:
    """A field that holds a list. Null is the empty list."""
    if value is None:
        return []
    if not isinstance(value, list):
        raise RequestError(f"{name} must be a list, not {shown(value)}")
    if len(value) > limit:
        raise RequestError(f"{name} has {len(value)} items; the limit is {limit}")
    return value


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {shown(value)}")
    return value


def as_bool(value: Any, name: str) -> bool:
    word = str(value).strip().lower() if isinstance(value, str | int) else None
    if word not in ("true", "false", "1", "0"):
        raise RequestError(f"{name} must be true or false, not {shown(value)}")
    return word in ("true", "1")


def as_float(value: Any, name: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise RequestError(f"{name} must be a finite number, not {shown(value)}")


def as_int(value: Any, name: str) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,100}\s*", value):
        return int(value)  # not through a float, which would round a 64-bit seed
    try:
        if (number := as_float(value, name)).is_integer():
            return int(number)
    except RequestError:
        pass
    raise RequestError(f"{name} must be an integer, not {shown(value)}")
