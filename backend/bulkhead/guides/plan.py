"""How a guide will be enforced: plain data that passes between processes."""

import json
from dataclasses import dataclass
from typing import Literal

from bulkhead_render.guide import Guide
from bulkhead_render.parsing.arguments import arguments_json
from bulkhead_render.parsing.notations import JSON, Notation
from bulkhead_render.translation.translator import json_translator

GrammarEngine = Literal["xgrammar", "llguidance"]


@dataclass(frozen=True)
class GuidePlan:
    guide: Guide
    engine: GrammarEngine
    grammar: str
    """EBNF or a structural tag for xgrammar; Lark for llguidance."""
    checked_at_end: tuple[str, ...] = ()
    """What the masks do not fully enforce, as "keyword at path". The final validation does."""
    special_ids: tuple[int, ...] = ()
    """The special tokens that a structural tag spells."""
    parts: tuple["Part", ...] = ()
    """The schemas in a structural tag. Its grammar captures the text for each under its index."""
    needs_parser: bool = False
    """Our own parser follows the answer too, since `grammar` allows too much or the answer may need an ending."""


@dataclass(frozen=True)
class Part:
    label: str
    """The literal text in front of it."""
    schema: str
    subject: str
    """What to call it in an error."""
    fault: str | None = None
    """Why its schema was refused, which matters only to an answer that has this part."""
    notation: Notation = JSON
    excludes: tuple[str, ...] = ()
    """Texts that none of its keys and strings may hold."""

    def as_json(self, text: str) -> str | None:
        """What the client is given for `text`. None if it cannot be read."""
        arguments = text if self.notation == JSON else arguments_json(text, self.notation, json.loads(self.schema))
        return arguments and json_translator().feed(arguments)
