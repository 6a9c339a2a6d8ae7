"""An Anthropic request's tools as chat functions. The conversation decides which of the deferred ones are offered."""

import json
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.context import flag
from bulkhead.gateway.http.failures import Json
from bulkhead_render.inputs import as_list, as_object, as_text, shown
from bulkhead_render.request.hosted_tools import forcing_error, is_hosted
from bulkhead_render.request.messages import MAX_PARTS

MAX_DEFINED_TOOLS = 10_000
"""With the deferred ones. Those that are offered have the renderer's limit."""

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Tools:
    def __init__(self, fields: Json) -> None:
        self._defined: dict[str, Json] = {}
        self._offered: dict[str, None] = {}
        """In the order in which they came, so that a newly loaded one leaves the prompt before it cached."""
        self._removed: set[str] = set()
        self.hosted: dict[str, str] = {"mcp_toolset": "mcp_toolset"} if fields.get("mcp_servers") else {}
        """The types of the server tools, by their names. The model is not shown them."""
        for index, value in enumerate(as_list(fields.get("tools"), "tools", MAX_DEFINED_TOOLS)):
            tool = as_object(value, path := f"tools[{index}]")
            if is_hosted(tool.get("type")):
                self._ignore(tool)
                continue
            if (function := _function(tool, path))["name"] in self._defined:
                raise RequestError(f"{path} repeats the name {shown(function['name'])}")
            self._defined[function["name"]] = function
            if not flag(tool, "defer_loading"):
                self._offered[function["name"]] = None
        if any(kind.startswith("tool_search") for kind in self.hosted.values()):  # nothing else would load them
            self._offered |= dict.fromkeys(self._defined)
        given = fields.get("tool_choice") or "auto"
        self._choice = {"type": given} if isinstance(given, str) else as_object(given, "tool_choice")

    def load(self, name: str, path: str) -> None:
        if name in self.hosted and name not in self._defined:
            return
        if name not in self._defined:
            raise RequestError(f"{path} names {shown(name)}, which is not among the tools")
        self._offered[name] = None

    def note_use(self, name: str) -> None:
        """A client may have cut the result that loaded it from the conversation."""
        if name in self._defined and name not in self._removed:
            self._offered[name] = None

    def change(self, block: Json, path: str) -> None:
        """By a `tool_addition` or `tool_removal` block."""
        tool = as_object(block.get("tool"), path := f"{path}.tool")
        if tool.get("type") == "tool_definition":
            if is_hosted((definition := as_object(tool.get("definition"), f"{path}.definition")).get("type")):
                self._ignore(definition)
                return
            function = _function(definition, f"{path}.definition")
            self._defined[name := function["name"]] = function
        elif tool.get("type") == "tool_reference":
            name = as_text(tool.get("name"), f"{path}.name")
        else:
            raise RequestError(f"{path}.type must be tool_reference or tool_definition, not {shown(tool.get('type'))}")
        self.load(name, path)
        if block["type"] == "tool_removal":
            self._offered.pop(name, None)
            self._removed.add(name)

    def chat_fields(self) -> Json:
        kind = as_text(self._choice.get("type"), "tool_choice.type")
        choice: Any = _CHOICES.get(kind)
        if kind == "tool":
            self.note_use(name := as_text(self._choice.get("name"), "tool_choice.name"))
            if name in self.hosted and name not in self._defined:
                raise forcing_error(self.hosted[name])
            choice = {"type": "function", "function": {"name": name}}
        elif kind == "any" and self.hosted and not self._offered:
            raise forcing_error(next(iter(self.hosted.values())))
        elif kind == "any" and self._defined and not self._offered:
            raise RequestError("tool_choice is any, but every tool is deferred or removed")
        elif not choice:
            raise RequestError(f"tool_choice.type must be auto, any, tool or none, not {shown(kind)}")
        return {
            "tools": [{"type": "function", "function": self._defined[name]} for name in self._offered],
            "tool_choice": choice,
            "parallel_tool_calls": not flag(self._choice, "disable_parallel_tool_use"),
        }

    def _ignore(self, tool: Json) -> None:
        self.hosted[str(tool.get("name") or tool["type"])] = tool["type"]


def _function(tool: Json, path: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise RequestError(f"{path}.type is {shown(tool['type'])}; only tools with an input_schema are supported")
    description = tool.get("description")
    if examples := as_list(tool.get("input_examples"), f"{path}.input_examples", MAX_PARTS):
        lines = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in examples]
        description = "\n".join([as_text(description or "", f"{path}.description"), *lines]).lstrip("\n")
    return {
        "name": as_text(tool.get("name"), f"{path}.name"),
        "description": description,
        "parameters": as_object(tool.get("input_schema"), f"{path}.input_schema"),
    }
