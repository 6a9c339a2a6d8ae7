"""What an answer must satisfy. The renderer says which guide a request needs; `bulkhead.guides` builds it."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from bulkhead_render.keywords import keywords_like

GuideKind = Literal["json_schema", "json_object", "regex", "choice", "grammar", "structural_tag"]

# Keys of ours in the formats of a structural tag.
SUBJECT = "x-subject"
"""What to call a schema in an error."""
MAY_BE_MALFORMED = "x-may-be-malformed"
"""If this schema is refused, only an answer that uses it fails."""
ONE_LINE = "x-one-line"
"""The mask keeps this JSON on one line, since no text marks where it begins."""
NOTATION = "x-notation"
"""The name of the notation in which this schema's object is written, if that is not JSON."""
OTHER_BEGINS = "x-other-begins"
"""Other spellings of a tag's `begin`."""
ENDS_AT_REPEAT = "x-ends-at-repeat"
"""The answer ends when one of these separated tags equals an earlier one."""

_LIKE_QUOTE = re.compile(r'"([^"\\]{6,8})\\?"\s*:')
_GBNF_RULE = re.compile(r"^[ \t]*[\w.-]+(?:\[.*\])?\s*::=", re.MULTILINE)


@dataclass(frozen=True)
class Reasoning:
    """Free text that may come before the guided answer. The guide starts after `close`."""

    open: str
    close: str
    opened: bool
    """Whether the prompt already ends inside the block. If not, the model may open one or answer at once."""
    cutoff: str = ""
    """What ends a block that has used up its budget, if that is more than `close`."""
    lead: str = ""
    """One character of whitespace that may come before `open`."""


@dataclass(frozen=True)
class Guide:
    """A hashable description of a guide: equal values share one compiled grammar."""

    kind: GuideKind
    source: str = ""
    """JSON text for a schema, a choice list or a structural tag (xgrammar's format); else the regex, GBNF or Lark."""
    any_whitespace: bool = False
    """JSON reaches the client with the model's own whitespace, and not on one line with ", " and ": "."""
    disable_additional_properties: bool = True
    listed_keys: tuple[tuple[str, ...], ...] = ()
    """The required keys of each object of the schema, if the prompt lists them in the schema's order."""
    reasoning: Reasoning | None = None
    markers: tuple[str, ...] = ()
    """Special tokens that the structural tag or `reasoning` spells in its literal text, and may appear only there."""
    free_text: bool = False
    """The answer is free text that may hold guided parts (`tool_choice: "auto"`), so `stop` applies outside those."""
    reserved: tuple[str | tuple[str, ...], str] | None = None
    """Texts and a structural tag: an answer that starts with such a text is read as calls, so it must fit the tag."""
    closes: bool = False
    """As `max_tokens` nears, the answer is steered to a valid ending, if this kind of guide allows that."""

    scope: bytes = b""
    """Guides of different scopes share no compiled work, so that its speed tells one nothing of another.

    The one exception is xgrammar's rules for strings with a `maxLength`, which would cost each scope 250 ms.
    """

    # These concern one answer, and not the compiled grammar:
    must_close: bool = False
    """It is an error if the guide cannot close its answer."""
    prefill: str = ""
    """The start of the JSON, with which the prompt ends."""
    sources: tuple[str, ...] | None = None
    """The input, of which a string with `x-quote` must be a span."""
    locale: str | None = None
    """It decides how a number or a date is read that the model spells in its own way."""

    leading_space: bool = False
    """The answer to a regex, choice list or grammar follows one space, which is no part of it."""

    @property
    def is_json(self) -> bool:
        return self.kind in ("json_schema", "json_object")

    @property
    def is_lark(self) -> bool:
        return self.kind == "grammar" and not _GBNF_RULE.search(self.source)

    @property
    def has_quotations(self) -> bool:
        """Also under a misspelt keyword, and in a schema that a structural tag has as a string."""
        names = set(_LIKE_QUOTE.findall(self.source))
        return any(name == "x-quote" or "x-quote" in keywords_like(name) for name in names)

    def shared(self) -> "Guide":
        """The part that is compiled."""
        return replace(self, must_close=False, prefill="", sources=None, locale=None)

    def quoting(self, sources: tuple[str, ...]) -> "Guide":
        return replace(self, sources=sources) if self.has_quotations else self
