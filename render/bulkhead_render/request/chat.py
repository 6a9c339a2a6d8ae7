"""An OpenAI chat-completions body, parsed once."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from bulkhead_render.errors import RequestError, TemplateError
from bulkhead_render.guide import Guide
from bulkhead_render.inputs import as_bool, as_int, as_object, as_text, load_object, shown
from bulkhead_render.request.guide_fields import GuideOptions, request_guide
from bulkhead_render.request.images import ImagePart
from bulkhead_render.request.messages import Message, parse_messages
from bulkhead_render.request.tools import Tool, ToolChoice, parse_tools
from bulkhead_render.request.truncation import Truncation

MAX_TEMPLATE_LENGTH = 256 << 10
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THINKING_SWITCHES = ("enable_thinking", "thinking")
_TOP_LEVEL_SWITCHES = ("enable_thinking", "think")  # as DashScope's and Ollama's clients send them
_THINKING_TYPES = ("enabled", "disabled", "adaptive", "auto", "between_tools")

_RESERVED_KWARGS = ("chat_template", "messages", "tools", "tokenize", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class ChatRequest:
    body: Mapping[str, Any]
    """A read-only copy of the whole body, for the fields that rendering does not read."""
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    tool_choice: ToolChoice
    guide: Guide | None
    """What the content must satisfy. `Prompt.guide` adds the tools and the reasoning to it."""
    guide_options: GuideOptions
    chat_template: str | None
    template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    reasoning_effort: str | None
    truncation: Truncation | None = None

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]


def parse_request(body: Mapping[str, Any] | str | bytes) -> ChatRequest:
    """Check a body's shape and size. Nothing here depends on the model, and the caller's value is never changed."""
    fields = load_object(body, "the chat request")
    messages = parse_messages(fields.get("messages"))
    tools, tool_choice = parse_tools(fields)
    guide, guide_options = request_guide(fields)
    continuing = _flag(fields, "continue_final_message", default=False)
    add_generation_prompt = _flag(fields, "add_generation_prompt", default=not continuing)
    if continuing and add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    if continuing and messages[-1].tool_calls:
        raise RequestError(
            "continue_final_message cannot continue a tool call; leave the call out, and the model writes it anew"
        )
    fields |= _thinking_fields(fields)
    effort = fields.get("reasoning_effort")
    if effort is not None and effort not in EFFORTS:
        raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {shown(effort)}")
    return ChatRequest(
        body=MappingProxyType(fields),
        messages=messages,
        tools=tools,
        tool_choice=tool_choice,
        guide=guide,
        guide_options=guide_options,
        chat_template=_template(fields.get("chat_template")),
        template_kwargs=MappingProxyType(_template_kwargs(fields)),
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continuing,
        reasoning_effort=effort,
        truncation=Truncation.of(fields),
    )


def _flag(fields: dict[str, Any], name: str, default: bool) -> bool:
    return default if fields.get(name) is None else as_bool(fields[name], name)


def _thinking_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Our own fields for `thinking`, as Anthropic's, DeepSeek's and GLM's clients send it."""
    if (thinking := fields.get("thinking")) in (None, "", [], {}):
        return {}
    if not isinstance(thinking, dict):
        thinking = {"type": "enabled" if as_bool(thinking, "thinking") else "disabled"}
    if (kind := thinking.get("type", "enabled")) not in _THINKING_TYPES:
        raise RequestError(f"thinking.type must be one of {', '.join(_THINKING_TYPES)}, not {shown(kind)}")
    ours: dict[str, Any] = {"enable_thinking": kind != "disabled"}
    if thinking.get("budget_tokens") is not None:
        ours["thinking_token_budget"] = as_int(thinking["budget_tokens"], "thinking.budget_tokens")
    for name, value in ours.items():
        if fields.get(name) is not None and str(fields[name]).lower() != str(value).lower():
            raise RequestError(f"thinking contradicts {name}; give only one of them")
    return ours


def _template(value: Any) -> str | None:
    if value is None:
        return None
    if len(as_text(value, "chat_template")) > MAX_TEMPLATE_LENGTH:
        raise TemplateError(f"chat_template has {len(value)} characters; the limit is {MAX_TEMPLATE_LENGTH}")
    return value.removeprefix("\ufeff") or None


def _template_kwargs(fields: dict[str, Any]) -> dict[str, Any]:
    given = fields.get("chat_template_kwargs")
    kwargs = {} if given is None else dict(as_object(given, "chat_template_kwargs"))
    for name in _RESERVED_KWARGS:
        if name in kwargs:
            raise TemplateError(f"chat_template_kwargs cannot set {name}")
    for name in THINKING_SWITCHES:
        # To a template the text "false" is true, and null is neither true nor false.
        value = kwargs.pop(name, None)
        if isinstance(value, str) and value.lower() in ("true", "false"):
            value = as_bool(value, name)
        if value is not None:
            kwargs[name] = value
    for name in _TOP_LEVEL_SWITCHES:
        if fields.get(name) is not None:
            kwargs = dict.fromkeys(THINKING_SWITCHES, as_bool(fields[name], name)) | kwargs
    if fields.get("documents"):
        kwargs["documents"] = fields["documents"]
    return kwargs
