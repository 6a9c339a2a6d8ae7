"""Messages in the shape that a chat template expects."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bulkhead_render.encoder import Escaper
from bulkhead_render.inputs import map_strings
from bulkhead_render.parsing.call_formats import CallFormat
from bulkhead_render.request.messages import Message, ToolCall
from bulkhead_render.templates.template import TemplateFacts


def arguments_text(call: ToolCall) -> str:
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)


def escaped(message: Message, escape: Escaper) -> Message:
    return Message(
        message.role,
        escape(message.content) if isinstance(message.content, str) else tuple(escape.parts(message.content)),
        name=message.name and escape(message.name),
        reasoning=message.reasoning and escape(message.reasoning),
        tool_calls=tuple(
            ToolCall(call.id and escape(call.id), escape(call.name), map_strings(call.arguments, escape))
            for call in message.tool_calls
        ),
        tool_call_id=message.tool_call_id and escape(message.tool_call_id),
    )


def with_tools_as_text(
    messages: Sequence[Message], functions: list[dict[str, Any]], spelling: CallFormat
) -> list[Message]:
    """For a template that knows nothing of tools: their definitions, calls and results as ordinary turns."""
    turns: list[Message] = []
    results: list[str] = []
    for message in messages:
        if message.role == "tool":
            results.append(f"<tool_response>{message.text}</tool_response>")
            continue
        # Results join the user's next words in one turn, since many templates insist that the speakers alternate.
        if results and message.role == "user":
            message = replace(message, content=_lines(*results, message.text))
        elif results:
            turns.append(Message("user", _lines(*results)))
        results = []
        if message.tool_calls:
            calls = spelling.spell([(call.name, arguments_text(call)) for call in message.tool_calls])
            message = replace(message, content=_lines(message.text, calls), tool_calls=())
        turns.append(message)
    if results:
        turns.append(Message("user", _lines(*results)))
    if not functions:
        return turns
    # No system turn is added: some templates refuse one, and others would drop their default text for it.
    first, manual = turns[0], _manual(functions, spelling)
    if first.role == "assistant":
        return [Message("user", manual), *turns]
    content = f"{manual}\n\n{first.text}" if first.role == "user" else f"{first.text}\n\n{manual}"
    return [replace(first, content=content), *turns[1:]]


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _manual(functions: list[dict[str, Any]], spelling: CallFormat) -> str:
    return _lines(
        "You can call these tools:",
        *(json.dumps(function, ensure_ascii=False) for function in functions),
        "To call a tool, answer in this form:",
        spelling.spell([("tool_name", '{"parameter": "value"}')]),
    )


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
