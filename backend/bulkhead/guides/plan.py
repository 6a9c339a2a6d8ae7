"""How a guide will be enforced: plain data that passes between processes."""

from dataclasses import dataclass
from typing import Literal

from bulkhead_render.guide import Guide

Engine = Literal["xgrammar", "llguidance"]


@dataclass(frozen=True)
class GuidePlan:
    guide: Guide
    engine: Engine
    grammar: str
    """EBNF or a structural tag for xgrammar; Lark for llguidance."""
    checked_at_end: tuple[str, ...] = ()
    """What the masks do not fully enforce, as "keyword at path". The final validation does."""
    special_ids: tuple[int, ...] = ()
    """The special tokens that a structural tag spells."""
    parts: tuple["Part", ...] = ()
    """The schemas in a structural tag. Its grammar captures the text for each under its index."""
    parsed: bool = False
    """Our own parser follows the answer too: the engine's grammar allows too much, or the answer may need an ending."""


@dataclass(frozen=True)
class Part:
    label: str
    """The literal text in front of it."""
    schema: str
    subject: str
    """What to call it in an error."""
    fault: str | None = None
    """Why its schema was refused, which matters only to an answer that has this part."""
