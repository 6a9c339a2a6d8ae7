"""What a run asks for, and the request for one text or scan."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bulkhead.batch.journal import Json
from bulkhead.documents.content import Scan
from bulkhead.extraction.examples import Example
from bulkhead.extraction.schemas import Schema

Style = Literal["brief", "listed", "part"]
"""A whole document is asked for in a sentence after it, or by a list of the fields before it.

The first needs examples. With them it was as right on receipts as the second, and it makes other mistakes.
"""

_INSTRUCTIONS = "Extract a record from the user's document. Copy each value from it, and invent nothing."
_FOR_A_PART = "This is one part of the document. Use null, or an empty list, for what this part does not give."
_NOTHING = "This section only explains how the document is arranged. It has 3 headings, and continues on page 2."
"""The example of a part that lacks every value. Without one, a small model fills each list with something."""
_MOST_NAMED = 12
_PIPELINE_VERSION = 1
"""Raise it with any change to how a document is read, prompted or merged, so that journals give no old result."""


@dataclass(frozen=True)
class Task:
    schema: Schema
    instructions: str
    examples: Sequence[Example]
    locale: str | None
    part_tokens: int | None

    def causes(self) -> list[Any]:
        """All that decides a record, beside the document and the model."""
        return [_PIPELINE_VERSION, self.schema.json, self.instructions, self.examples, self.locale, self.part_tokens]

    def request(self, content: str | Scan, examples: Sequence[Example], style: Style, for_adapter: bool) -> Json:
        """An adapter was trained on bare texts, so it is told only what the user says."""
        schema, is_part = self.schema, style == "part"
        is_brief = style == "brief" and bool(examples)
        said = [] if for_adapter or (is_brief and not schema.has_descriptions) else [_INSTRUCTIONS]
        said += [_FOR_A_PART] if is_part and not for_adapter else []
        system = "\n".join(filter(None, [*said, self.instructions]))
        if isinstance(content, Scan):  # a small vision model heeds only what follows the image
            image = {"type": "image_url", "image_url": {"url": content.url}}
            messages = [user_message([image, {"type": "text", "text": system}])]
        else:
            messages = [{"role": "system", "content": system}] if system else []
            ending = _sentence_for(list(schema.shape.properties)) if is_brief and not for_adapter else ""
            turns = [(_NOTHING, json.dumps(schema.empty_record))] if is_part and not for_adapter else []
            turns += [(each.text, each.answer_as_spelt(schema.shape)) for each in reversed(examples)]
            for text, answer in turns:
                messages += [user_message(text + ending), {"role": "assistant", "content": answer}]
            messages.append(user_message(content + ending))
        options = {
            "json": schema.for_a_part if is_part else schema.json,
            "show_schema": "auto" if for_adapter or is_brief else "always",
            "locale": self.locale,
            "confidence": True,
            "spans": True,
        }
        return {"messages": messages, "temperature": 0, "structured_outputs": options}


def user_message(content: str | list[Json]) -> Json:
    return {"role": "user", "content": content}


def _sentence_for(names: list[str]) -> str:
    *others, last = names if 0 < len(names) <= _MOST_NAMED else ["record"]
    return f"\n\nExtract the {', '.join(others)}{' and ' if others else ''}{last}. Answer in JSON."
