"""An Anthropic Messages request, said again as the OpenAI chat body that the renderer and the worker read."""

from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.context import flag
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead.protocol.sampling_params import within
from bulkhead_render.inputs import as_int, as_list, as_object, as_text, shown
from bulkhead_render.request.guide_fields import GUIDE_FIELDS
from bulkhead_render.request.messages import MAX_MESSAGES, MAX_PARTS
from bulkhead_render.request.tools import MAX_TOOLS

_AS_THEY_ARE = (
    *("max_tokens", "temperature", "top_p", "top_k", "stream"),
    # Not Anthropic's, but as useful here as on the chat route.
    *("seed", "min_p", "min_tokens", "ignore_eos", "repetition_penalty", "logit_bias"),
    *GUIDE_FIELDS,
    *("chat_template", "chat_template_kwargs", "priority", "cache_salt"),
    "thinking_token_budget",
)
_ROLES = ("user", "assistant", "system")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def chat_body(fields: Json, takes_images: bool = False, counting: bool = False) -> Json:
    """When `counting`, other media is left for the renderer to skip."""
    if fields.get("thread"):  # given these details, Anthropic's SDK sends the whole conversation each turn
        details = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
        raise HttpError(
            400, "invalid_request", f"{RequestError.prefix}thread is not supported: nothing is stored", details
        )
    if not counting and fields.get("max_tokens") is None:
        raise RequestError("max_tokens is required")
    body = {key: fields[key] for key in _AS_THEY_ARE if fields.get(key) is not None}
    body["messages"] = messages = _Conversation(takes_images, counting).read(fields)
    body["stop"] = fields.get("stop_sequences")
    if messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:  # a prefill
        if messages[-1]["content"]:
            body["continue_final_message"] = True
        elif len(messages) > 1:
            messages.pop()
    if fields.get("thinking") is not None:
        thinking = as_object(fields["thinking"], "thinking")
        if thinking.get("budget_tokens") is not None:
            budget = as_int(thinking["budget_tokens"], "thinking.budget_tokens")
            body["thinking_token_budget"] = within(budget, "thinking.budget_tokens", 0, 2**31 - 1)
        switch = {"enable_thinking": thinking.get("type") != "disabled"}
        body["chat_template_kwargs"] = switch | as_object(body.get("chat_template_kwargs", {}), "chat_template_kwargs")
    return body | _tools(fields) | _output(fields)


class _Conversation:
    def __init__(self, takes_images: bool, counting: bool) -> None:
        self._takes_images = takes_images
        self._counting = counting
        self._messages: list[Json] = []

    def read(self, fields: Json) -> list[Json]:
        turns = as_list(fields.get("messages"), "messages", MAX_MESSAGES)
        if not turns:
            raise RequestError("messages must hold at least one message")
        if fields.get("system"):
            self._add("system", fields["system"], "system")
        for index, turn in enumerate(turns):
            role = as_object(turn, path := f"messages[{index}]").get("role")
            if role not in _ROLES:
                raise RequestError(f"{path}.role must be one of {', '.join(_ROLES)}, not {shown(role)}")
            self._add(role, as_object(turn, path).get("content"), f"{path}.content")
        for message in self._messages:
            if [part["type"] for part in message["content"]] == ["text"]:
                message["content"] = message["content"][0]["text"]
        return self._messages

    def _add(self, role: str, content: Any, path: str) -> None:
        blocks = _blocks(content, path)
        if not blocks:
            self._turn(role)
        for where, block in blocks:
            kind = block["type"]
            if kind in ("tool_use", "thinking", "tool_result") and role != (owner := _owner(kind)):
                raise RequestError(f"{where} is a {kind} block, which belongs in a message of the {owner}")
            if kind == "tool_result":
                self._messages.append(self._result(block, where))
            elif kind == "tool_use":
                function = {
                    "name": as_text(block.get("name"), f"{where}.name"),
                    "arguments": as_object(block.get("input") or {}, f"{where}.input"),
                }
                self._turn(role)["tool_calls"].append({"id": block.get("id"), "type": "function", "function": function})
            elif kind == "thinking":
                self._turn(role)["reasoning"] += as_text(block.get("thinking"), f"{where}.thinking")
            elif kind == "redacted_thinking":
                self._turn(role)
            else:
                self._turn(role)["content"].append(self._part(block, where))

    def _turn(self, role: str) -> Json:
        """Messages of one role in a row are one turn."""
        if not self._messages or self._messages[-1]["role"] != role:
            extras = {"tool_calls": [], "reasoning": ""} if role == "assistant" else {}
            self._messages.append({"role": role, "content": [], **extras})
        return self._messages[-1]

    def _result(self, block: Json, path: str) -> Json:
        parts = [self._part(inner, where) for where, inner in _blocks(block.get("content"), f"{path}.content")]
        if flag(block, "is_error"):  # chat templates have no field for it
            parts.insert(0, {"type": "text", "text": "Error:"})
        return {
            "role": "tool",
            "tool_call_id": as_text(block.get("tool_use_id"), f"{path}.tool_use_id"),
            "content": parts,
        }

    def _part(self, block: Json, path: str) -> Json:
        if block["type"] == "text":
            return {"type": "text", "text": as_text(block.get("text"), f"{path}.text")}
        if block["type"] == "image" and self._takes_images:
            return {"type": "image", "source": block.get("source"), "position": path}
        if not self._counting:  # said here, where the path is still the client's own
            takes = "text and images" if self._takes_images else "text"
            raise RequestError(f"{path} is a block of type {shown(block['type'])}; this model takes only {takes}")
        return {"type": "media"}


def _owner(kind: str) -> str:
    return "user" if kind == "tool_result" else "assistant"


def _blocks(content: Any, path: str) -> list[tuple[str, Json]]:
    if isinstance(content, str):
        return [(path, {"type": "text", "text": content})] if content else []
    blocks = [(f"{path}[{index}]", block) for index, block in enumerate(as_list(content, path, MAX_PARTS))]
    for where, block in blocks:
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            raise RequestError(f"{where} must be an object with a type, not {shown(block)}")
    return blocks


def _tools(fields: Json) -> Json:
    tools = []
    for index, value in enumerate(as_list(fields.get("tools"), "tools", MAX_TOOLS)):
        tool = as_object(value, path := f"tools[{index}]")
        if tool.get("type") not in (None, "custom"):
            raise RequestError(f"{path}.type is {shown(tool['type'])}; only tools with an input_schema are supported")
        function = {
            "name": as_text(tool.get("name"), f"{path}.name"),
            "description": tool.get("description"),
            "parameters": as_object(tool.get("input_schema"), f"{path}.input_schema"),
        }
        tools.append({"type": "function", "function": function})
    given = fields.get("tool_choice") or "auto"
    choice = {"type": given} if isinstance(given, str) else as_object(given, "tool_choice")
    kind = as_text(choice.get("type"), "tool_choice.type")
    if kind not in (*_CHOICES, "tool"):
        raise RequestError(f"tool_choice.type must be auto, any, tool or none, not {shown(kind)}")
    return {
        "tools": tools,
        "tool_choice": _CHOICES.get(kind)
        or {"type": "function", "function": {"name": as_text(choice.get("name"), "tool_choice.name")}},
        "parallel_tool_calls": not flag(choice, "disable_parallel_tool_use"),
    }


def _output(fields: Json) -> Json:
    config = as_object(fields.get("output_config") or {}, "output_config")
    body = {"reasoning_effort": config.get("effort")}
    path = "output_config.format" if config.get("format") else "output_format"  # its name in the beta
    if given := config.get("format") or fields.get("output_format"):
        wanted = as_object(given, path)
        if fields.get("response_format"):
            raise RequestError(f"a request takes one guide, but this one has {path} and response_format")
        if wanted.get("type") != "json_schema" or wanted.get("schema") is None:
            raise RequestError(f"{path} must have the type json_schema and a schema, not be {shown(wanted)}")
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted["schema"]}}
    return body
