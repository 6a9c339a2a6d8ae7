"""JSON pointers to the values of a record."""

from collections.abc import Iterator
from typing import Any


def child(pointer: str, step: str | int) -> str:
    return f"{pointer}/{str(step).replace('~', '~0').replace('/', '~1')}"


def leaves(value: Any, pointer: str = "") -> Iterator[tuple[str, Any]]:
    """Each scalar and each empty container."""
    if not value or not isinstance(value, dict | list):
        yield pointer, value
        return
    for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(inner, child(pointer, step))
