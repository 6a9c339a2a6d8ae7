"""Whether a finished answer satisfies the guide as it was sent, by means that share nothing with the masks."""

import json
import re
from collections.abc import Callable, Sequence

from bulkhead.guides.frontends.schema.validation import Validator
from bulkhead.guides.frontends.text import read_choices
from bulkhead.guides.matcher import Captures
from bulkhead.guides.plan import GuidePlan
from bulkhead_render.errors import GuideError
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import load_json, shown, strings_in
from bulkhead_render.translation.translator import json_translator

Check = Callable[[bytes, Sequence[str] | None], None]
"""Of an answer, and the texts that it may quote."""


def read_schema_source(guide: Guide) -> object:
    return {"type": "object"} if guide.kind == "json_object" else load_json(guide.source, "the schema", GuideError)


def final_check(plan: GuidePlan) -> Check:
    """The check of the whole text. It raises GuideError."""
    guide = plan.guide
    validator = Validator(read_schema_source(guide)) if guide.is_json else None
    choices = set(read_choices(guide.source)) if guide.kind == "choice" else None

    def check(answer: bytes, sources: Sequence[str] | None) -> None:
        try:
            text = answer.decode().removeprefix(" " if guide.leading_space else "")
        except UnicodeDecodeError:
            raise GuideError("the answer is not valid UTF-8") from None
        if validator:
            validator.check(json_translator().feed(text), sources)
        if guide.kind == "regex" and not re.fullmatch(guide.source, text):
            raise GuideError(f"the answer {shown(text)} does not match the regex {shown(guide.source)}")
        if choices and text not in choices:
            raise GuideError(f"the answer {shown(text)} is not one of the choices")

    return check


def check_parts(
    plan: GuidePlan, captures: Captures, sources: Sequence[str] | None, unmarked: Callable[[str], str]
) -> None:
    """Validate each JSON part of a structural tag. Where several schemas can stand in one place, one must hold."""
    faults: dict[tuple[str, bytes], list[GuideError | None]] = {}
    for name, text in captures:
        if not (name.isdigit() and int(name) < len(plan.parts)):
            continue  # a capture in the client's own grammar
        part, fault = plan.parts[int(name)], None
        try:
            if part.fault:
                raise GuideError(f"the answer has {part.subject}, but: {part.fault}")
            if (value := part.as_json(unmarked(text.decode()))) is None:
                raise GuideError(f"{part.subject} cannot be read from {shown(text.decode())}")
            Validator(json.loads(part.schema), part.subject).check(value, sources)
            strings = strings_in(json.loads(value)) if part.excludes else []
            if held := next((each for each in part.excludes if any(each in string for string in strings)), None):
                raise GuideError(f"{part.subject} holds {shown(held)}, which the tag excludes")
        except GuideError as error:
            fault = error
        faults.setdefault((part.label, text), []).append(fault)
    for found in faults.values():
        if found[0] and all(found):
            raise found[0]
