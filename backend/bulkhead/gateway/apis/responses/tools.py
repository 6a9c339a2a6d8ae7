"""A Responses request's tools as chat functions. A custom tool is a function of one string."""

from typing import Any, NamedTuple

from bulkhead.errors import RequestError
from bulkhead.gateway.http.failures import Json
from bulkhead_render.inputs import as_list, as_object, as_text, shown
from bulkhead_render.request.tools import MAX_TOOLS

CUSTOM_INPUT = "input"
_SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}
_ONLY_CLIENT_TOOLS = "only function and custom tools, which the client runs, are supported"


class Callee(NamedTuple):
    """A function, as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(fields: Json, path: str, namespace: str | None = None) -> str:
    """Of a tool, a call or a choice. Chat templates know no namespaces."""
    name = as_text(fields.get("name"), f"{path}.name")
    namespace = namespace or as_text(fields.get("namespace") or "", f"{path}.namespace")
    return f"{namespace}__{name}" if namespace else name


class Tools:
    def __init__(self, fields: Json) -> None:
        self.functions: list[Json] = []
        self.callees: dict[str, Callee] = {}
        self.given = self.add(fields.get("tools"), "tools")
        """The tools in the form in which the response repeats them."""

    def add(self, tools: Any, path: str, namespace: Json | None = None) -> list[Json]:
        return [self._add(each, f"{path}[{at}]", namespace) for at, each in enumerate(as_list(tools, path, MAX_TOOLS))]

    def _add(self, value: Any, path: str, namespace: Json | None) -> Json:
        tool = {"type": "function"} | as_object(value, path)
        if tool["type"] == "namespace" and not namespace:
            names = {key: as_text(tool.get(key) or "", f"{path}.{key}") for key in ("name", "description")}
            return tool | names | {"tools": self.add(tool.get("tools"), f"{path}.tools", names)}
        if tool["type"] not in ("function", "custom"):
            raise RequestError(f"{path} is a tool of type {shown(tool['type'])}; {_ONLY_CLIENT_TOOLS}")
        if "function" in tool:  # as the chat API wraps it
            tool = {"type": "function"} | as_object(tool["function"], f"{path}.function")
        group = namespace["name"] if namespace else None
        if (name := function_name(tool, path, group)) in self.callees:
            raise RequestError(f"{path} repeats the name {shown(name)}")
        if len(self.callees) >= MAX_TOOLS:
            raise RequestError(f"{path} is past the limit of {MAX_TOOLS} tools")
        self.callees[name] = Callee(tool["name"], group, tool["type"] == "custom")
        if tool["type"] == "custom":
            parameters = _custom_parameters(as_object(tool.get("format") or {}, f"{path}.format"), f"{path}.format")
        else:
            parameters = tool["parameters"] = as_object(tool.get("parameters") or {}, f"{path}.parameters")
        texts = [(namespace or {}).get("description"), as_text(tool.get("description") or "", f"{path}.description")]
        description = "\n".join(filter(None, texts))
        function = {"name": name, "description": description or None, "parameters": parameters or None}
        self.functions.append({"type": "function", "function": function})
        return tool


def chat_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _reference(choice, "tool_choice")
    tools = enumerate(as_list(choice.get("tools"), "tool_choice.tools", MAX_TOOLS))
    allowed = [_reference(each, f"tool_choice.tools[{index}]") for index, each in tools]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": allowed}}


def _reference(value: Any, path: str) -> Json:
    if (kind := as_object(value, path).get("type")) not in ("function", "custom"):
        raise RequestError(f"{path} is a tool of type {shown(kind)}; {_ONLY_CLIENT_TOOLS}")
    return {"type": "function", "function": {"name": function_name(as_object(value, path), path)}}


def _custom_parameters(form: Json, path: str) -> Json:
    text: Json = {"type": "string"}
    if form.get("type") == "grammar":
        syntax, definition = (as_text(form.get(key), f"{path}.{key}") for key in ("syntax", "definition"))
        if syntax not in _SYNTAXES:
            raise RequestError(f"{path}.syntax must be lark or regex, not {shown(syntax)}")
        # Some templates show only the description.
        text["description"] = f"Text that matches this {_SYNTAXES[syntax]}:\n{definition}"
        text["x-grammar"] = {"syntax": syntax, "definition": definition}
    elif form and form.get("type") != "text":
        raise RequestError(f"{path}.type must be text or grammar, not {shown(form.get('type'))}")
    properties = {CUSTOM_INPUT: text}
    return {"type": "object", "properties": properties, "required": [CUSTOM_INPUT], "additionalProperties": False}
