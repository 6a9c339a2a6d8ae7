"""A Responses conversation's items as chat messages."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.hosted_history import as_history_text
from bulkhead.gateway.apis.responses.tools import TOOL_SEARCH, Tools, function_name
from bulkhead.gateway.apis.turns import Turns
from bulkhead.gateway.http.failures import Json
from bulkhead.protocol.arguments import written_arguments
from bulkhead_render.inputs import as_list, as_object, as_text, shown
from bulkhead_render.request.custom_tools import CUSTOM_INPUT
from bulkhead_render.request.messages import MAX_PARTS

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_SHOWN_AS_TEXT = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("shell_call", "shell_call_output", "local_shell_call", "local_shell_call_output"),
    *("apply_patch_call", "apply_patch_call_output", "program", "program_output"),
    *("clock_call", "clock_call_output", "current_time_reminder", "tool_search_call"),
    *("video_metadata_call", "video_metadata_call_output", "video_read_call", "video_read_call_output"),
)


class Conversation:
    def __init__(self, tools: Tools, turns: Turns) -> None:
        self._tools = tools
        self._turns = turns
        self._searches: set[str] = set()
        """The call ids of the tool searches that the client ran."""

    def add(self, item: Json, path: str) -> None:
        turns = self._turns
        match kind := item.get("type") or "message":
            case "message":
                self._message(item, path)
            case "reasoning":
                key = "content" if item.get("content") else "summary"
                texts = [as_text(part.get("text"), f"{at}.text") for at, part in _parts(item.get(key), f"{path}.{key}")]
                turns.reason("\n\n".join(texts))
            case "function_call":
                turns.call(item.get("call_id"), function_name(item, path), _arguments(item))
            case "custom_tool_call":
                arguments = {CUSTOM_INPUT: as_text(item.get("input"), f"{path}.input")}
                turns.call(item.get("call_id"), function_name(item, path), arguments)
            case "function_call_output" | "custom_tool_call_output":
                turns.result(item.get("call_id"), self._content(item.get("output"), f"{path}.output"))
            case "tool_search_call" if item.get("execution") == "client":
                self._searches.add(str(item.get("call_id")))
                turns.call(item.get("call_id"), TOOL_SEARCH, _arguments(item))
            case "tool_search_output":
                self._found_tools(item, path)
            case "additional_tools":
                self._tools.load(item.get("tools"), f"{path}.tools")
            case _ if kind in _SHOWN_AS_TEXT:
                turns.note(as_history_text(item))
            case _:
                raise RequestError(f"{path} is an item of type {shown(kind)}, which is not supported")

    def _found_tools(self, item: Json, path: str) -> None:
        """Their definitions join the other tools, so the result only names them."""
        names = self._tools.load(item.get("tools"), f"{path}.tools")
        text = f"These tools are now available: {', '.join(names)}." if names else "No tool was found."
        if str(item.get("call_id")) in self._searches:
            self._turns.result(item.get("call_id"), [{"type": "text", "text": text}])
        else:
            self._turns.note(f"[tool_search_output] {text}")

    def _message(self, item: Json, path: str) -> None:
        if (role := item.get("role")) not in _ROLES:
            raise RequestError(f"{path}.role must be one of {', '.join(_ROLES)}, not {shown(role)}")
        if item.get("tool_calls"):
            raise RequestError(f"{path}.tool_calls belongs to the chat API; here each call is a function_call item")
        message = self._turns.current(role) if role == "assistant" else self._turns.begin(role)
        message["content"] += self._content(item.get("content"), f"{path}.content")

    def _content(self, content: Any, path: str) -> list[Json]:
        return [self._part(part, where) for where, part in _parts(content, path)]

    def _part(self, part: Json, path: str) -> Json:
        kind = as_text(part.get("type"), f"{path}.type")
        if key := _TEXT_KEYS.get(kind):
            return self._turns.text(as_text(part.get(key), f"{path}.{key}"))
        return self._turns.media(part, path, "part", is_image=kind in ("input_image", "image_url"))


def _arguments(call: Json) -> Any:
    """Those of a call that `max_output_tokens` cut are closed, or its conversation could never go on."""
    arguments = call.get("arguments")
    if call.get("status") == "incomplete" and isinstance(arguments, str):
        with suppress(ValueError):
            return written_arguments(arguments)
    return arguments


def _parts(content: Any, path: str) -> Iterator[tuple[str, Json]]:
    if isinstance(content, str):
        yield path, {"type": "text", "text": content}
        return
    for index, part in enumerate(as_list(content, path, MAX_PARTS)):
        yield f"{path}[{index}]", as_object(part, f"{path}[{index}]")
