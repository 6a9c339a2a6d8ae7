"""Messages in the shape that a chat template expects."""

from dataclasses import replace
from typing import Any

from bulkhead_render.encoder import Escaper, broken
from bulkhead_render.inputs import map_strings
from bulkhead_render.parsing.call_formats import CallFormat
from bulkhead_render.request.messages import Message, ToolCall
from bulkhead_render.templates.template import TemplateFacts


def escaped(message: Message, escape: Escaper, escape_data: Escaper) -> Message:
    return Message(
        message.role,
        escape(message.content) if isinstance(message.content, str) else tuple(escape.parts(message.content)),
        name=message.name and escape(message.name),
        reasoning=message.reasoning and escape(message.reasoning),
        tool_calls=tuple(
            ToolCall(call.id and escape(call.id), escape(call.name), map_strings(call.arguments, escape_data))
            for call in message.tool_calls
        ),
        tool_call_id=message.tool_call_id and escape(message.tool_call_id),
    )


def with_closings_as_text(message: Message, opening: str, closing: str) -> Message:
    """Templates drop all that an earlier answer says before `</think>`, even where the answer only speaks of it."""

    def kept(text: str) -> str:
        before, found, rest = text.partition(closing)
        opened_by_prompt = opening not in before and (rest.startswith("\n") or not rest)
        if before.lstrip().startswith(opening) or opened_by_prompt:
            return before + found + rest.replace(closing, broken(closing))
        return text.replace(closing, broken(closing))

    content = message.content
    return replace(message, content=kept(content) if isinstance(content, str) else tuple(map(kept, content)))


def template_message(
    message: Message, facts: TemplateFacts, spelling: CallFormat, always_parts: bool
) -> dict[str, Any]:
    role = "system" if message.role == "developer" and not facts.knows_developer else message.role
    fields: dict[str, Any] = {"role": role, "content": message.text}
    if message.role in facts.part_roles and (always_parts or not isinstance(message.content, str)):
        texts = (message.content,) if isinstance(message.content, str) else message.content
        fields["content"] = [{"type": "text", "text": text} for text in texts]
    if message.name is not None:
        fields["name"] = message.name
    if message.reasoning is not None:
        fields |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), message.reasoning)
    if message.tool_calls:
        fields["tool_calls"] = [_template_call(call, spelling) for call in message.tool_calls]
    if message.tool_call_id is not None:
        fields["tool_call_id"] = spelling.fitting_id(message.tool_call_id)
    return fields


def _template_call(call: ToolCall, spelling: CallFormat) -> dict[str, Any]:
    fields = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return fields if call.id is None else {"id": spelling.fitting_id(call.id), **fields}
