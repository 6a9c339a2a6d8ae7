"""Reading the arguments of a call that `max_tokens` may have cut."""

from typing import Any

from pydantic_core import from_json

from bulkhead_render.request.custom_tools import CUSTOM_INPUT


def written_arguments(text: str) -> Any:
    """As far as they go, with the end of an open string. Raises ValueError for text that no JSON begins with."""
    return from_json(text.strip() or "{}", allow_partial="trailing-strings")


def custom_input(arguments: str) -> str:
    """Of a call of a custom tool."""
    return str(written_arguments(arguments).get(CUSTOM_INPUT, ""))
