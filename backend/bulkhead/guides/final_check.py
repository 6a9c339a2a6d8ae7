"""Whether a finished answer satisfies the guide as it was sent, by means that share nothing with the masks."""

import json
import re
from collections.abc import Callable

from bulkhead.guides.frontends.text import read_choices
from bulkhead.guides.plan import GuidePlan
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import load_json, shown

Captures = list[tuple[str, bytes]]


def read_schema_source(guide: Guide) -> object:
    return {"type": "object"} if guide.kind == "json_object" else load_json(guide.source, "the schema", GuideError)


def final_check(plan: GuidePlan) -> Callable[[bytes], None]:
    """The check of the whole text. It raises GuideError."""
    guide = plan.guide
    if guide.kind in ("json_schema", "json_object"):
        # Imported here so that regexes and grammars work without the validator's packages.
        from bulkhead.guides.frontends.schema.validation import Validator

        return Validator(read_schema_source(guide)).check
    choices = set(read_choices(guide.source)) if guide.kind == "choice" else None

    def check(answer: bytes) -> None:
        try:
            text = answer.decode()
        except UnicodeDecodeError:
            raise GuideError(f"the answer to the {guide.kind} is not valid UTF-8") from None
        if guide.kind == "regex" and not re.fullmatch(guide.source, text):
            raise GuideError(f"the answer {shown(text)} does not match the regex {shown(guide.source)}")
        if choices and text not in choices:
            raise GuideError(f"the answer {shown(text)} is not one of the choices")

    return check


def check_parts(plan: GuidePlan, captures: Captures) -> None:
    """Validate each JSON part of a structural tag. Where several schemas can stand in one place, one must hold."""
    faults: dict[tuple[str, bytes], list[GuideError | None]] = {}
    for name, text in captures:
        if not (name.isdigit() and int(name) < len(plan.parts)):
            continue  # a capture in the client's own grammar
        from bulkhead.guides.frontends.schema.validation import Validator

        part, fault = plan.parts[int(name)], None
        subject = f"the JSON after {part.label!r:.200}" if part.label else "the JSON in the structural tag"
        try:
            Validator(json.loads(part.schema), subject).check(text)
        except GuideError as error:
            fault = error
        faults.setdefault((part.label, text), []).append(fault)
    for found in faults.values():
        if found[0] and all(found):
            raise found[0]
