"""What a guide did to a value that the model had written in a way that the schema does not allow."""

from typing import Literal, NamedTuple, get_args

Action = Literal["converted", "chosen", "nulled", "omitted", "rounded", "cut", "rewritten"]
ACTIONS: tuple[Action, ...] = get_args(Action)
CHANGES_OF_MEANING: tuple[Action, ...] = ("nulled", "rounded", "cut", "rewritten")
"""The value that the client gets is not the one that the model meant, so its confidence is 0."""


class Adjustment(NamedTuple):
    pointer: str
    """Within its JSON content, or within its call's arguments."""
    written: str
    action: Action
    position: int = 0
    """Where it ends, counted from the start of its `Output`'s text. That tells its call."""
