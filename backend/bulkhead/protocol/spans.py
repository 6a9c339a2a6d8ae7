"""Where in a request each value of its answer came from."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Span = dict[str, Any]
"""`message` or `document`, which is an index, and then `start`, `end` and `text`."""


class AnswerValue(NamedTuple):
    """A scalar or an empty container."""

    pointer: str
    value: Any
    written: str | None = None
    """The model's own spelling, if that was converted."""


Locate = Callable[[Sequence[AnswerValue]], dict[str, Span | None]]
