"""An Anthropic conversation's blocks as chat messages."""

import re
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.anthropic_tools import Tools
from bulkhead.gateway.apis.context import flag
from bulkhead.gateway.apis.documents import refuse_citations
from bulkhead.gateway.apis.hosted_history import as_history_text
from bulkhead.gateway.apis.turns import Turns
from bulkhead.gateway.http.failures import Json
from bulkhead_render.inputs import as_list, as_object, as_text, shown
from bulkhead_render.request.messages import MAX_MESSAGES, MAX_PARTS

_ROLES = ("user", "assistant", "system")
_OWNERS = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}
_HOSTED_BLOCK = re.compile(r"(server|mcp)_tool_use|[a-z_]{1,64}_tool_result|mcp_tool_listing")
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")
"""Agents put it first in the system prompt, for Anthropic's accounts. It changes each turn, which spoils the cache."""


class Conversation:
    def __init__(self, tools: Tools, turns: Turns) -> None:
        self.effort: Any = None
        """What a system message has set for the last turn."""
        self._tools = tools
        self._turns = turns

    def read(self, fields: Json) -> list[Json]:
        given = as_list(fields.get("messages"), "messages", MAX_MESSAGES)
        messages = [as_object(message, f"messages[{index}]") for index, message in enumerate(given)]
        last_user = max((index for index, message in enumerate(messages) if message.get("role") == "user"), default=0)
        self._add_system({"content": fields.get("system")}, "system", is_past=False)
        for index, message in enumerate(messages):
            if (role := message.get("role")) not in _ROLES:
                raise RequestError(f"messages[{index}].role must be one of {', '.join(_ROLES)}, not {shown(role)}")
            self._turns.origin = index
            if role == "system":
                self._add_system(message, f"messages[{index}].content", is_past=index < last_user)
            else:
                self._add(role, _blocks(message.get("content"), f"messages[{index}].content"))
        if not given or not (turns := self._turns.finish()):
            raise RequestError("messages must hold at least one message")
        return turns

    def _add_system(self, message: Json, path: str, is_past: bool) -> None:
        if not is_past:
            self.effort = as_object(message.get("output_config") or {}, "output_config").get("effort") or self.effort
        is_cleared = is_past and message.get("clear_at") == "next_user_message"
        for where, block in _blocks(message.get("content"), path):
            if block["type"] in ("tool_addition", "tool_removal"):
                self._tools.change(block, where)
            elif block["type"] != "text":
                self._add("system", [(where, block)])
            elif not is_cleared and (text := _BILLING_LINE.sub("", as_text(block.get("text"), f"{where}.text"))):
                self._turns.current("system")["content"].append(self._turns.text(text))

    def _add(self, role: str, blocks: list[tuple[str, Json]]) -> None:
        """Messages of one role in a row are one turn."""
        turns = self._turns
        if not blocks:
            turns.current(role)
        for where, block in blocks:
            kind = block["type"]
            if (owner := _OWNERS.get(kind, role)) != role:
                raise RequestError(f"{where} is a {kind} block, which belongs in a message of the {owner}")
            if kind == "tool_result":
                self._add_result(block, where)
            elif kind == "tool_use":
                self._tools.note_use(name := as_text(block.get("name"), f"{where}.name"))
                turns.call(block.get("id"), name, as_object(block.get("input") or {}, f"{where}.input"))
            elif kind == "thinking":
                turns.reason(as_text(block.get("thinking"), f"{where}.thinking"))
            elif kind == "redacted_thinking":
                turns.current(role)
            elif _HOSTED_BLOCK.fullmatch(kind):
                turns.note(as_history_text(block))
            else:
                turns.current(role)["content"] += self._parts(block, where)

    def _add_result(self, block: Json, path: str) -> None:
        if (status := block.get("status")) not in (None, "completed", "failed"):
            raise RequestError(f"{path}.status must be completed or failed, not {shown(status)}")
        inner = _blocks(block.get("content"), f"{path}.content")
        parts = [part for where, each in inner for part in self._parts(each, where)]
        if status == "failed" or flag(block, "is_error"):  # chat templates have no field for it
            parts.insert(0, {"type": "text", "text": "Error:"})
        self._turns.result(as_text(block.get("tool_use_id"), f"{path}.tool_use_id"), parts)

    def _parts(self, block: Json, path: str) -> list[Json]:
        if block["type"] != "search_result":
            return [self._part(block, path)]
        if not self._turns.counting:
            refuse_citations(block, path)
        title, source = (as_text(block.get(key), f"{path}.{key}") for key in ("title", "source"))
        texts = [self._part(inner, where) for where, inner in _blocks(block.get("content"), f"{path}.content")]
        return [{"type": "text", "text": f"{title} ({source})"}, *texts]

    def _part(self, block: Json, path: str) -> Json:
        if block["type"] == "text":
            return self._turns.text(as_text(block.get("text"), f"{path}.text"))
        if block["type"] == "tool_reference":
            self._tools.load(name := as_text(block.get("tool_name"), f"{path}.tool_name"), path)
            return {"type": "text", "text": f"The tool {name} is now available."}
        return self._turns.media(block, path, "block", is_image=block["type"] == "image")


def _blocks(content: Any, path: str) -> list[tuple[str, Json]]:
    if isinstance(content, str):
        return [(path, {"type": "text", "text": content})] if content else []
    blocks = [(f"{path}[{index}]", block) for index, block in enumerate(as_list(content, path, MAX_PARTS))]
    for where, block in blocks:
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            raise RequestError(f"{where} must be an object with a type, not {shown(block)}")
    return blocks
