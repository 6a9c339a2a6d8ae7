"""A Responses request's tools as chat functions."""

from typing import Any, NamedTuple

from bulkhead.errors import RequestError
from bulkhead.gateway.http.failures import Json
from bulkhead_render.inputs import as_list, as_object, as_text, shown
from bulkhead_render.request.custom_tools import custom_parameters
from bulkhead_render.request.hosted_tools import forcing_error, is_hosted
from bulkhead_render.request.tools import MAX_TOOLS

TOOL_SEARCH = "tool_search"
"""The type of the tool that loads deferred ones, and its name as a function."""


class Callee(NamedTuple):
    """A function, as the client knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"
    """Or custom, or tool_search."""


def function_name(fields: Json, path: str, namespace: str | None = None) -> str:
    """Of a tool, a call or a choice. Chat templates know no namespaces."""
    name = as_text(fields.get("name"), f"{path}.name")
    namespace = namespace or as_text(fields.get("namespace") or "", f"{path}.namespace")
    return f"{namespace}__{name}" if namespace else name


class Tools:
    def __init__(self, fields: Json) -> None:
        self.functions: list[Json] = []
        self.callees: dict[str, Callee] = {}
        self.hosted: dict[str, None] = {}
        """The types of those that the model is not shown."""
        self.given = self._add_all(fields.get("tools"), "tools", None, may_repeat=False)
        """The others, in the form in which the response repeats them."""

    def load(self, tools: Any, path: str) -> list[str]:
        """Those of an item in the conversation. One that is there already stays as it is. Returns their names."""
        names = []
        for tool in self._add_all(tools, path, None, may_repeat=True):
            if tool["type"] == "namespace":
                names += [_name(each, path, tool["name"]) for each in tool["tools"]]
            else:
                names.append(_name(tool, path, None))
        return names

    def chat_choice(self, choice: Any) -> Any:
        if choice == "required" and self.hosted and not self.functions:
            raise forcing_error(next(iter(self.hosted)))
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") != "allowed_tools":
            if not (function := self._reference(choice, "tool_choice")):
                raise forcing_error(choice["type"])
            return function
        path = "tool_choice.tools"
        listed = [as_object(each, path) for each in as_list(choice.get("tools"), path, MAX_TOOLS)]
        allowed = [found for at, each in enumerate(listed) if (found := self._reference(each, f"{path}[{at}]"))]
        if choice.get("mode") == "required" and listed and not allowed:
            raise forcing_error(listed[0]["type"])
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": allowed}}

    def _reference(self, tool: Json, path: str) -> Json | None:
        """None for a hosted tool."""
        kind = tool.get("type")
        if kind == TOOL_SEARCH and TOOL_SEARCH in self.callees:
            return {"type": "function", "function": {"name": TOOL_SEARCH}}
        if is_hosted(kind) or str(kind) in self.hosted:
            return None
        if kind not in ("function", "custom"):
            raise _unsupported(kind, path)
        return {"type": "function", "function": {"name": function_name(tool, path)}}

    def _add_all(self, tools: Any, path: str, namespace: Json | None, may_repeat: bool) -> list[Json]:
        added = []
        for index, value in enumerate(as_list(tools, path, MAX_TOOLS)):
            tool = {"type": "function"} | as_object(value, where := f"{path}[{index}]")
            if _is_hosted(tool):
                self.hosted[tool["type"]] = None
            elif tool["type"] == "namespace" and not namespace:
                names = {key: as_text(tool.get(key) or "", f"{where}.{key}") for key in ("name", "description")}
                inner = self._add_all(tool.get("tools"), f"{where}.tools", names, may_repeat)
                added.append(tool | names | {"tools": inner})
            else:
                added.append(self._add(tool, where, namespace, may_repeat))
        return added

    def _add(self, tool: Json, path: str, namespace: Json | None, may_repeat: bool) -> Json:
        if tool["type"] not in ("function", "custom", TOOL_SEARCH):
            raise _unsupported(tool["type"], path)
        if "function" in tool:  # as the chat API wraps it
            tool = {"type": "function"} | as_object(tool["function"], f"{path}.function")
        group = namespace["name"] if namespace else None
        if (name := _name(tool, path, group)) in self.callees:
            if may_repeat:
                return tool
            raise RequestError(f"{path} repeats the name {shown(name)}")
        if len(self.callees) >= MAX_TOOLS:
            raise RequestError(f"{path} is past the limit of {MAX_TOOLS} tools")
        self.callees[name] = Callee(tool.get("name", name), group, tool["type"])
        if tool["type"] == "custom":
            parameters = custom_parameters(tool.get("format"), f"{path}.format")
        else:
            parameters = tool["parameters"] = as_object(tool.get("parameters") or {}, f"{path}.parameters")
        texts = [(namespace or {}).get("description"), as_text(tool.get("description") or "", f"{path}.description")]
        description = "\n".join(filter(None, texts))
        function = {"name": name, "description": description or None, "parameters": parameters or None}
        self.functions.append({"type": "function", "function": function})
        return tool


def _name(tool: Json, path: str, namespace: str | None) -> str:
    return TOOL_SEARCH if tool["type"] == TOOL_SEARCH else function_name(tool, path, namespace)


def _is_hosted(tool: Json) -> bool:
    if tool["type"] == "shell":
        environment = tool.get("environment")
        return isinstance(environment, dict) and str(environment.get("type")).startswith("container")
    return is_hosted(tool["type"]) and not (tool["type"] == TOOL_SEARCH and tool.get("execution") == "client")


def _unsupported(kind: Any, path: str) -> RequestError:
    return RequestError(f"{path} is a tool of type {shown(kind)}, which is not supported; offer it as a function")
