"""A request's messages as typed values."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bulkhead_render.errors import RequestError
from bulkhead_render.inputs import as_list, as_object, as_text, load_json, shown
from bulkhead_render.request.custom_tools import CUSTOM_INPUT
from bulkhead_render.request.images import IMAGE_TYPES, ImagePart

MAX_MESSAGES = 10_000
MAX_PARTS = 1_000
ROLES = ("system", "developer", "user", "assistant", "tool")

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_OTHER_MEDIA = ("images", "image", "image_url", "attachments", "experimental_attachments")
"""Where Ollama and others have them."""
_THINKING_TYPES = ("thinking", "reasoning", "redacted_thinking")


@dataclass(frozen=True)
class ToolCall:
    id: str | None
    name: str
    arguments: dict[str, Any] | str
    """Text only where they are not a JSON object, which few families allow."""

    @property
    def arguments_text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Message:
    role: str
    content: str | tuple[str, ...]
    """A tuple where the text came as parts."""
    media: tuple[str, ...] = ()
    """The types of the parts that are not text."""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    images: tuple[ImagePart, ...] = ()

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(self.content)


def parse_messages(value: Any) -> tuple[Message, ...]:
    messages = as_list(value, "messages", MAX_MESSAGES)
    if not messages:
        raise RequestError("messages must hold at least one message")
    return tuple(_message(message, f"messages[{index}]") for index, message in enumerate(messages))


def check_results_have_calls(messages: Sequence[Message]) -> None:
    """Most templates write no ids, so the model would take a stray result for that of another call."""
    ids: set[str | None] = set()
    for index, message in enumerate(messages):
        ids.update(call.id or None for call in message.tool_calls)
        if message.role != "tool":
            continue
        if message.tool_call_id and ids.isdisjoint((message.tool_call_id, None)):
            raise RequestError(
                f"a tool result has the call id {shown(message.tool_call_id)}, which no earlier call has"
            )
        if not ids:
            raise RequestError(f"messages[{index}] is a tool result, but no tool call comes before it")


def _message(fields: Any, path: str) -> Message:
    if not isinstance(fields, dict):
        raise RequestError(f"{path} must be an object with a role and content, not {shown(fields)}")
    if (role := fields.get("role")) not in ROLES:
        raise RequestError(f"{path}.role must be one of {', '.join(ROLES)}, not {shown(role)}")
    if fields.get("function_call") is not None:
        raise RequestError(f"{path}.function_call is not supported; use tool_calls")
    for name in _OTHER_MEDIA:
        if fields.get(name):
            raise RequestError(
                f"{path}.{name} is not supported; put each image in content, as a part of type image_url"
            )
    content, media, images = _content(fields.get("content"), f"{path}.content", role)
    reasoning = _label(fields, "reasoning", path) or _label(fields, "reasoning_content", path)
    if role == "assistant" and not reasoning and isinstance(fields.get("content"), list):
        reasoning = _reasoning(fields["content"], f"{path}.content") or reasoning
    calls = as_list(fields.get("tool_calls"), f"{path}.tool_calls", MAX_PARTS)
    if calls and role != "assistant":
        raise RequestError(f"{path}.tool_calls belongs in an assistant message, not in a {role} message")
    return Message(
        role,
        content,
        media,
        name=_label(fields, "name", path),
        reasoning=reasoning,
        tool_calls=tuple(_tool_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(calls)),
        tool_call_id=_label(fields, "tool_call_id", path),
        images=images,
    )


def _label(fields: dict[str, Any], key: str, path: str) -> str | None:
    value = fields.get(key)
    if value is None:
        return None
    return str(value) if type(value) is int else as_text(value, f"{path}.{key}")


def _content(value: Any, path: str, role: str) -> tuple[str | tuple[str, ...], tuple[str, ...], tuple[ImagePart, ...]]:
    if value is None or isinstance(value, str):
        return value or "", (), ()
    if not isinstance(value, list):
        raise RequestError(f"{path} must be a string or a list of parts, not {shown(value)}")
    texts: list[str] = []
    media, images = [], []
    for index, part in enumerate(as_list(value, path, MAX_PARTS)):
        if isinstance(part, str):
            texts.append(part)
            continue
        kind = part.get("type", next(iter(part), None)) if isinstance(part, dict) else None
        if not isinstance(kind, str):
            raise RequestError(f"{path}[{index}] must be an object with a type, not {shown(part)}")
        if key := _TEXT_KEYS.get(kind):
            texts.append(as_text(part.get(key), f"{path}[{index}].{key}"))
        elif role != "assistant" or kind not in _THINKING_TYPES:
            media.append(kind)
        if kind in IMAGE_TYPES:
            images.append(ImagePart(f"{path}[{index}]", part, len(texts)))
    return tuple(texts) or "", tuple(media), tuple(images)


def _reasoning(parts: list[Any], path: str) -> str:
    """The reasoning that Anthropic, Mistral, LangChain and Vercel's AI SDK put among an assistant's parts."""
    texts = []
    for index, part in enumerate(parts):
        if isinstance(part, dict) and (kind := part.get("type", next(iter(part), None))) in _THINKING_TYPES:
            value = part.get(kind) or part.get("text") or part.get("content") or part.get("summary") or []
            for piece in value if isinstance(value, list) else [value]:
                text = piece.get("text") if isinstance(piece, dict) else piece
                texts.append(as_text(text, f"{path}[{index}].{kind}"))
    return "".join(texts)


def _tool_call(value: Any, path: str) -> ToolCall:
    call = as_object(value, path)
    if call.get("custom") is not None:
        custom = as_object(call["custom"], f"{path}.custom")
        name, text = (as_text(custom.get(key), f"{path}.custom.{key}") for key in ("name", "input"))
        return ToolCall(_label(call, "id", path), name, {CUSTOM_INPUT: text})
    function = as_object(call.get("function"), f"{path}.function")
    name = as_text(function.get("name"), f"{path}.function.name")
    return ToolCall(_label(call, "id", path), name, _arguments(function.get("arguments")))


def _arguments(value: Any) -> dict[str, Any] | str:
    loaded = value
    if isinstance(value, str):
        try:
            loaded = load_json(value, "arguments") if value.strip() else None
        except RequestError:
            return value
    if loaded is None or isinstance(loaded, dict):
        return loaded or {}
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
