"""Tool calls as formats of xgrammar's structural tags, in plain dicts."""

import json
import re
from dataclasses import replace
from typing import Any

from bulkhead_render.errors import RequestError
from bulkhead_render.guide import ENDS_AT_REPEAT, MAY_BE_MALFORMED, SUBJECT, Guide
from bulkhead_render.inputs import shown
from bulkhead_render.parsing.call_formats import LLAMA3, LLAMA3_TAGGED, CallFormat
from bulkhead_render.request.chat import ChatRequest
from bulkhead_render.request.guide_fields import guide_source
from bulkhead_render.request.tools import Tool

Format = dict[str, Any]

_PLAIN_OBJECT_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "title",
    "description",
    "$defs",
    "$schema",
}


def literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Format) -> Format:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": list(elements)}


def arguments_format(tool: Tool, request: ChatRequest) -> Format:
    """Each tool's schema is a root of its own, so its `$ref`s keep their meaning."""
    may_go_unused = not request.tool_choice.forced or len(request.tool_choice.allowed) > 1
    subject = f"the parameters of the tool {shown(tool.name)}"
    return {"type": "json_schema", "json_schema": tool.schema, SUBJECT: subject, MAY_BE_MALFORMED: may_go_unused}


def content_format(guide: Guide) -> Format:
    """A guide of any kind as one part of a larger tag."""
    match guide.kind:
        case "json_schema":
            return {"type": "json_schema", "json_schema": json.loads(guide.source)}
        case "json_object":
            return {"type": "json_schema", "json_schema": {"type": "object"}}
        case "regex":
            return {"type": "regex", "pattern": guide.source}
        case "grammar":
            return {"type": "grammar", "grammar": guide.source, "syntax": "lark" if guide.is_lark else "ebnf"}
        case "choice":
            # Not literals, in which a marker's spelling would stand for its token.
            return {"type": "regex", "pattern": "|".join(map(re.escape, json.loads(guide.source)))}
        case "structural_tag":
            return json.loads(guide.source)["format"]


def tag_guide(answer: Format, request: ChatRequest, markers: tuple[str, ...] = ()) -> Guide:
    source = guide_source({"type": "structural_tag", "format": answer}, "the guide for tools and response_format")
    free_text = request.guide is None and not request.tool_choice.forced
    return request.guide_options.applied_to(Guide("structural_tag", source, markers=markers, free_text=free_text))


def check_names(tools: tuple[Tool, ...], forbidden: tuple[str, ...]) -> None:
    """A name is spelt in the guide's literal text, where it must not be taken for the format's own punctuation."""
    for tool in tools:
        for text in forbidden:
            if text in tool.name:
                raise RequestError(f"the tool name {shown(tool.name)} cannot hold {text!r} in this model's call format")


def unambiguous(spelling: CallFormat, request: ChatRequest) -> CallFormat:
    """A spelling that the request's content cannot imitate: such content would be read as a call, unchecked."""
    guide = request.guide
    if spelling != LLAMA3 or guide is None or request.tool_choice.forced:
        return spelling
    schema = json.loads(guide.source) if guide.kind == "json_schema" and guide.disable_additional_properties else None
    lacks_parameters = (
        isinstance(schema, dict)
        and schema.keys() <= _PLAIN_OBJECT_KEYWORDS
        and bool(schema.get("properties"))
        and schema.get("additionalProperties", False) is False
        and '"parameters"' not in guide.source
    )
    return spelling if lacks_parameters else LLAMA3_TAGGED


def calls_guide(request: ChatRequest, spelling: CallFormat) -> Guide:
    """The guide of a request that may or must call a tool."""
    if request.tool_choice.forced:
        return tag_guide(_calls(request, spelling), request)
    if request.guide is not None:
        calls = _calls(request, spelling)
        guide = tag_guide(either(calls, content_format(request.guide)), request)
        if request.guide.is_json:  # JSON cannot start like a call: see `unambiguous`
            return guide
        return replace(guide, reserved=(spelling.open + spelling.head, tag_guide(calls, request).source))
    return tag_guide(_text_and_calls(request, spelling), request)


def _tags(request: ChatRequest, spelling: CallFormat) -> list[Format]:
    return [
        {
            "type": "tag",
            "begin": spelling.opening(tool.name),
            "content": arguments_format(tool, request),
            "end": spelling.tail,
        }
        for tool in request.tool_choice.allowed
    ]


def _one_call_only(request: ChatRequest, spelling: CallFormat) -> bool:
    return spelling.separator is None or not request.tool_choice.parallel


def ends_at_repeat(request: ChatRequest) -> bool:
    return request.tool_choice.forced and request.tool_choice.parallel


def _calls(request: ChatRequest, spelling: CallFormat) -> Format:
    tags = _tags(request, spelling)
    if _one_call_only(request, spelling):
        calls = either(*tags)
    else:
        calls = {"type": "tags_with_separator", "tags": tags, "separator": spelling.separator, "at_least_one": True}
        # Without prose to go on with, a model that does not want to end writes the same call again and again.
        calls |= {ENDS_AT_REPEAT: True} if ends_at_repeat(request) else {}
    return {"type": "tag", "begin": spelling.open, "content": calls, "end": spelling.close} if spelling.open else calls


def _text_and_calls(request: ChatRequest, spelling: CallFormat) -> Format:
    tags = [_calls(request, spelling)] if spelling.open else _tags(request, spelling)
    # Without its last space, a trigger also catches the model that would write none there.
    triggers = [spelling.trigger] if spelling.trigger else [tag["begin"].rstrip() for tag in tags]
    last = bool(spelling.open) or _one_call_only(request, spelling)
    return {"type": "triggered_tags", "triggers": triggers, "tags": tags, "stop_after_first": last}
