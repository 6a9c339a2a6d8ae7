"""Tool calls as formats of xgrammar's structural tags, in plain dicts."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bulkhead_render.errors import RequestError
from bulkhead_render.guide import ENDS_AT_REPEAT, MAY_BE_MALFORMED, NOTATION, OTHER_BEGINS, SUBJECT, Guide
from bulkhead_render.inputs import shown
from bulkhead_render.parsing.call_formats import CallFormat, always_triggered
from bulkhead_render.parsing.frames import Frame
from bulkhead_render.parsing.notations import JSON
from bulkhead_render.request.chat import ChatRequest
from bulkhead_render.request.guide_fields import guide_source
from bulkhead_render.request.tools import Tool

Format = dict[str, Any]

_ANNOTATIONS = {"title", "description", "$defs", "$schema"}
_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_ANNOTATIONS}


def literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Format) -> Format:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": list(elements)}


def tag(begin: str, content: Format, end: str | list[str]) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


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


def check_names(tools: tuple[Tool, ...], forbidden: Sequence[str]) -> None:
    """A name is spelt in the guide's literal text, where it must not be taken for the format's own punctuation."""
    for tool in tools:
        for text in forbidden:
            if text in tool.name:
                raise RequestError(f"the tool name {shown(tool.name)} cannot hold {text!r} in this model's call format")


def unambiguous(spelling: CallFormat, request: ChatRequest) -> CallFormat:
    """A spelling that the request's content cannot imitate: such content would be read as a call, unchecked."""
    guide = request.guide
    if guide is None or request.tool_choice.forced:
        return spelling
    schema = json.loads(guide.source) if guide.kind == "json_schema" and guide.disable_additional_properties else None
    lacks_parameters = (
        isinstance(schema, dict)
        and schema.keys() <= _PLAIN_OBJECT_KEYWORDS
        and bool(schema.get("properties"))
        and schema.get("additionalProperties", False) is False
        and '"parameters"' not in guide.source
    )
    return spelling if lacks_parameters else always_triggered(spelling)


def calls_guide(request: ChatRequest, spellings: Sequence[CallFormat]) -> Guide:
    """The guide of a request that may or must call a tool."""
    if request.guide is None and not request.tool_choice.forced:
        return tag_guide(_text_and_calls(request, spellings), request)
    calls = _any_calls(request, spellings)
    if request.guide is None or request.tool_choice.forced:
        return tag_guide(calls, request)
    guide = tag_guide(either(calls, content_format(request.guide)), request)
    if request.guide.is_json:  # JSON cannot start like a call: see `unambiguous`
        return guide
    starts = dict.fromkeys(each.open + head for each in spellings for head in each.heads)
    return replace(guide, reserved=(tuple(starts), tag_guide(calls, request).source))


def framed_guide(request: ChatRequest, spellings: Sequence[CallFormat], frame: Frame) -> Guide:
    """For a family whose turn is a series of messages, each with a header."""
    choice, header = request.tool_choice, either(*map(literal, frame.text_opens))
    text = {"type": "any_text", "excludes": [frame.header_marker, frame.text_close or frame.between]}
    headers = (*frame.text_opens, *(frame.think or ())[:1])
    for tool in choice.allowed:
        if any(opening.startswith(headers) for each in spellings for opening in each.openings(tool.name)):
            raise RequestError(f"the tool name {shown(tool.name)} is reserved in this model's call format")
    options = [_any_calls(request, spellings)] if choice.allowed else []
    if not choice.forced:
        content = content_format(request.guide) if request.guide else text
        closing = [literal(frame.text_close)] if frame.text_close else []
        options.append(sequence(header, content, *closing))
    if not choice.forced and not request.guide:
        remark = tag(frame.text_opens[0], text, frame.text_close + frame.between)
        options[0] = sequence(optional(remark | {OTHER_BEGINS: frame.text_opens[1:]}), options[0])
    answer = either(*options)
    return tag_guide(sequence(optional(literal(frame.lead)), answer) if frame.lead else answer, request)


def ends_at_repeat(request: ChatRequest) -> bool:
    return request.tool_choice.forced and request.tool_choice.parallel


def _tags(request: ChatRequest, spelling: CallFormat) -> list[Format]:
    notation = {} if spelling.arguments == JSON else {NOTATION: spelling.arguments.name}
    end = [spelling.tail, *spelling.other_tails] if spelling.other_tails else spelling.tail
    tags = []
    for tool in request.tool_choice.allowed:
        begin, *others = spelling.openings(tool.name)
        call = tag(begin, arguments_format(tool, request) | notation, end)
        tags.append(call | {OTHER_BEGINS: others} if others else call)
    return tags


def _one_call_only(request: ChatRequest, spelling: CallFormat) -> bool:
    return spelling.separator is None or not request.tool_choice.parallel


def _any_calls(request: ChatRequest, spellings: Sequence[CallFormat]) -> Format:
    return either(*(_calls(request, spelling) for spelling in spellings))


def _calls(request: ChatRequest, spelling: CallFormat) -> Format:
    tags = _tags(request, spelling)
    if _one_call_only(request, spelling):
        calls = either(*tags)
    else:
        calls = {"type": "tags_with_separator", "tags": tags, "separator": spelling.separator, "at_least_one": True}
        # Without prose to go on with, a model that does not want to end writes the same call again and again.
        calls |= {ENDS_AT_REPEAT: True} if ends_at_repeat(request) else {}
    if spelling.trailing_separator and spelling.separator:  # or the line's end would force one more call
        return sequence(calls, optional(literal(spelling.separator)))
    return tag(spelling.open, calls, spelling.close) if spelling.open else calls


def _text_and_calls(request: ChatRequest, spellings: Sequence[CallFormat]) -> Format:
    tags, triggers = list[Format](), list[str]()
    for spelling in spellings:
        tags += [_calls(request, spelling)] if spelling.open else _tags(request, spelling)
        begins = (spelling.open + each for tool in request.tool_choice.allowed for each in spelling.openings(tool.name))
        # Without its last space, a trigger also catches the model that would write none there.
        trigger = spelling.trigger
        triggers += [trigger if trigger and begin.startswith(trigger) else begin.rstrip() for begin in begins]
    last = all(_one_call_only(request, spelling) for spelling in spellings)
    return {"type": "triggered_tags", "triggers": list(dict.fromkeys(triggers)), "tags": tags, "stop_after_first": last}
