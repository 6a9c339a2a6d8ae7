"""The tools that a request offers, and which of them the answer may or must call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bulkhead_render.errors import RequestError
from bulkhead_render.inputs import as_bool, as_list, as_object, as_text, shown
from bulkhead_render.request.custom_tools import custom_parameters
from bulkhead_render.request.hosted_tools import forcing_error, is_hosted

MAX_TOOLS = 512
MAX_NAME_LENGTH = 256
_PLAIN = {"type", "properties", "required", "title", "description", "$schema"}


@dataclass(frozen=True)
class Tool:
    name: str
    function: dict[str, Any]
    """The definition as the request gave it, which is what the model is shown."""
    is_custom: bool = False
    """Whether the client sends and gets its one argument as plain text."""

    @property
    def schema(self) -> dict[str, Any]:
        """What the arguments must satisfy. They are always an object, and an empty one if there are no parameters."""
        parameters = self.function.get("parameters") or {"properties": {}, "additionalProperties": False}
        if parameters.get("properties") == {} and not parameters.get("required") and parameters.keys() <= _PLAIN:
            parameters = {**parameters, "additionalProperties": False}  # this is how clients say that there are none
        kind = parameters.get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            return {"type": kind, "allOf": [{"type": "object"}]}  # it is refused, but only if it is needed
        return parameters if "$ref" in parameters else {**parameters, "type": "object"}


@dataclass(frozen=True)
class ToolChoice:
    allowed: tuple[Tool, ...] = ()
    """Empty where no call may be made."""
    forced: bool = False
    parallel: bool = True
    ignored: tuple[str, ...] = ()
    """The types of the hosted tools that were offered. The model is not shown them."""


def parse_tools(body: Mapping[str, Any]) -> tuple[tuple[Tool, ...], ToolChoice]:
    if body.get("functions"):
        raise RequestError("functions is not supported; use tools")
    tools: dict[str, Tool] = {}
    hosted = [] if body.get("web_search_options") is None else ["web_search"]
    for index, value in enumerate(as_list(body.get("tools"), "tools", MAX_TOOLS)):
        if is_hosted(kind := as_object(value, f"tools[{index}]").get("type")):
            hosted.append(str(kind))
            continue
        tool = _tool(value, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"tools[{index}] repeats the name {shown(tool.name)}")
    parallel = body.get("parallel_tool_calls")
    parallel = parallel is None or as_bool(parallel, "parallel_tool_calls")
    choice = _choice(body.get("tool_choice"), tools, hosted, parallel)
    return tuple(tools.values()), replace(choice, ignored=tuple(dict.fromkeys(hosted)))


def _function(value: Any, path: str) -> dict[str, Any]:
    """The function inside OpenAI's wrapper, or the same fields without it."""
    fields = as_object(value, path)
    if fields.get("type") == "custom":
        return _custom_function(fields, path)
    if fields.get("type") not in (None, "function"):
        raise RequestError(f"{path}.type must be function or custom, not {shown(fields['type'])}")
    if "function" in fields:
        fields = as_object(fields["function"], f"{path}.function")
    as_text(fields.get("name"), f"{path}.function.name")
    return {key: item for key, item in fields.items() if item is not None and key != "type"}


def _custom_function(fields: dict[str, Any], path: str) -> dict[str, Any]:
    if "custom" in fields:
        fields = as_object(fields["custom"], path := f"{path}.custom")
    function: dict[str, Any] = {"name": as_text(fields.get("name"), f"{path}.name")}
    if fields.get("description"):
        function["description"] = as_text(fields["description"], f"{path}.description")
    return function | {"parameters": custom_parameters(fields.get("format"), f"{path}.format")}


def _tool(value: Any, path: str) -> Tool:
    function = _function(value, path)
    name = function["name"]
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise RequestError(
            f"{path}.function.name must have 1 to {MAX_NAME_LENGTH} printable characters, not {shown(name)}"
        )
    as_text(function.get("description", ""), f"{path}.function.description")
    if "input_schema" in function:
        raise RequestError(f"{path} has input_schema; a tool's schema goes in function.parameters")
    if "parameters" in function:
        given = {} if function["parameters"] == [] else function["parameters"]  # PHP's empty object
        function["parameters"] = as_object(given, f"{path}.function.parameters")
    return Tool(name, function, is_custom=as_object(value, path).get("type") == "custom")


def _choice(value: Any, tools: dict[str, Tool], hosted: list[str], parallel: bool) -> ToolChoice:
    def offered(reference: Any, path: str) -> Tool:
        name = _function(reference, path)["name"]
        if name not in tools:
            raise RequestError(f"{path} names {shown(name)}, which is not among the tools")
        return tools[name]

    allowed = tuple(tools.values())
    if isinstance(value, dict):
        if is_hosted(value.get("type")):
            raise forcing_error(value["type"])
        if value.get("type") != "allowed_tools":
            return ToolChoice((offered(value, "tool_choice"),), forced=True, parallel=False)
        path = "tool_choice.allowed_tools"
        subset = as_object(value.get("allowed_tools"), path)
        listed = [as_object(item, path) for item in as_list(subset.get("tools"), f"{path}.tools", MAX_TOOLS)]
        hosted = [item["type"] for item in listed if is_hosted(item.get("type"))]
        names = {offered(item, path).name for item in listed if not is_hosted(item.get("type"))}
        allowed, value = tuple(tool for tool in allowed if tool.name in names), subset.get("mode")
    if value not in (None, "none", "auto", "required"):
        raise RequestError(f"tool_choice must be none, auto, required or a named function, not {shown(value)}")
    if value == "required" and not allowed:
        raise forcing_error(hosted[0]) if hosted else RequestError("tool_choice is required, but there are no tools")
    return ToolChoice(() if value == "none" else allowed, forced=value == "required", parallel=parallel)
