"""What an answer must satisfy. The renderer says which guide a request needs; `bulkhead.guides` builds it."""

from dataclasses import dataclass
from typing import Literal

GuideKind = Literal["json_schema", "json_object", "regex", "choice", "grammar", "structural_tag"]


@dataclass(frozen=True)
class Reasoning:
    """Free text that may come before the guided answer. The guide starts after `close`."""

    open: str
    close: str
    opened: bool
    """Whether the prompt already ends inside the block. If not, the model may open one or answer at once."""


@dataclass(frozen=True)
class Guide:
    """A hashable description of a guide: equal values share one compiled grammar."""

    kind: GuideKind
    source: str = ""
    """JSON text for a schema, a choice list or a structural tag (xgrammar's format); else the regex or EBNF."""
    any_whitespace: bool = False
    """Allow bounded free whitespace in JSON, in place of one line with ", " and ": "."""
    disable_additional_properties: bool = True
    reasoning: Reasoning | None = None
    markers: tuple[str, ...] = ()
    """Special tokens that the structural tag or `reasoning` spells in its literal text, and may appear only there."""
    free_text: bool = False
    """The answer is free text that may hold guided parts (`tool_choice: "auto"`), so `stop` applies outside those."""
    reserved: tuple[str, str] | None = None
    """A text and a structural tag: an answer that starts with the text is read as calls, so it must fit the tag."""
