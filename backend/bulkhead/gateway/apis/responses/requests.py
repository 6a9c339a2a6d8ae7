"""A Responses request, said again as the OpenAI chat body that the renderer and the worker read."""

from dataclasses import dataclass

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.responses.items import Conversation
from bulkhead.gateway.apis.responses.store import Recalled
from bulkhead.gateway.apis.responses.tools import Callee, Tools
from bulkhead.gateway.apis.turns import CHAT_EXTRAS, Turns
from bulkhead.gateway.http.failures import Json
from bulkhead.protocol.json_text import encoded
from bulkhead.protocol.openai import ignored_tools
from bulkhead.protocol.sampling_params import MAX_LOGPROBS, within
from bulkhead.protocol.unsupported import RESPONSES_FIELDS, VERBOSITY, Unsupported, refuse_unsupported
from bulkhead_render.inputs import as_bool, as_float, as_int, as_list, as_object, as_text, shown
from bulkhead_render.request.chat import EFFORTS
from bulkhead_render.request.messages import MAX_MESSAGES, MAX_PARTS

MAX_METADATA_BYTES = 64 << 10
"""OpenAI takes 16 values of 512 characters."""
_LOGPROBS = "message.output_text.logprobs"
_SUMMARIES = ("auto", "concise", "detailed")
_NESTED_FIELDS = {
    "text": {"verbosity": VERBOSITY},
    "reasoning": {
        "mode": Unsupported(harmless=("standard",)),
        "context": Unsupported("the chat template decides which earlier reasoning is shown", ("auto",)),
    },
    "prompt_cache_options": {"prewarm": Unsupported("any request fills the cache", (False,))},
}


@dataclass(frozen=True)
class Converted:
    body: Json
    items: list[Json]
    """The request's own, with its references replaced."""
    settings: Json
    """What the response repeats of the request."""
    callees: dict[str, Callee]


def convert(fields: Json, turns: Turns, recalled: Recalled) -> Converted:
    _refuse_unsupported(fields)
    tools = Tools(fields)
    settings: Json = _settings(fields) | {"tools": tools.given}
    items = _items(fields, recalled)
    conversation = Conversation(tools, turns)
    if settings["instructions"]:
        conversation.add({"role": "system", "content": settings["instructions"]}, "instructions")
    for index, item in enumerate(recalled.conversation()):
        conversation.add(item, f"previous_response[{index}]")
    for index, item in enumerate(items):
        turns.origin = index
        conversation.add(item, f"input[{index}]")
    if not (messages := turns.finish()):
        raise RequestError("input must be a string or hold at least one message")

    body = {name: fields[name] for name in (*CHAT_EXTRAS, "stop", "stream") if fields.get(name) is not None}
    body |= {name: settings[name] for name in ("temperature", "top_p", "parallel_tool_calls")}
    body.pop("text", None)  # its format becomes the response_format
    body |= {"messages": messages, "tools": tools.functions, "tool_choice": tools.chat_choice(settings["tool_choice"])}
    body |= {"max_tokens": settings["max_output_tokens"], "reasoning_effort": settings["reasoning"]["effort"]}
    if settings["top_logprobs"] or _LOGPROBS in as_list(fields.get("include"), "include", MAX_PARTS):
        # They come as a stream even for a whole answer, so that no one response takes long to read.
        body |= {"logprobs": True, "top_logprobs": settings["top_logprobs"], "stream": True}
    if (form := settings["text"]["format"])["type"] != "text":
        details = {name: value for name, value in form.items() if name != "type"}
        body["response_format"] = {"type": form["type"], **({"json_schema": details} if "schema" in details else {})}
    return Converted(body, items, settings | ignored_tools(tools.hosted), tools.callees)


def _refuse_unsupported(fields: Json) -> None:
    refuse_unsupported(fields, RESPONSES_FIELDS)
    for name, table in _NESTED_FIELDS.items():
        refuse_unsupported(as_object(fields.get(name) or {}, name), table, f"{name}.")


def _items(fields: Json, recalled: Recalled) -> list[Json]:
    if isinstance(given := fields.get("input"), str):
        return [{"role": "user", "content": given}]
    items, stored_item = [], recalled.item_reader()
    for index, value in enumerate(as_list(given, "input", MAX_MESSAGES)):
        if not isinstance(value, dict):
            raise RequestError(f"input[{index}] must be an object with a role or a type, not {shown(value)}")
        items.append(stored_item(as_text(value.get("id"), f"input[{index}].id")) if _refers(value) else value)
    return items


def referred_ids(fields: Json) -> list[str]:
    """Of the stored items in a request's input, which has not been checked yet."""
    items = fields["input"][:MAX_MESSAGES] if isinstance(fields.get("input"), list) else []
    references = (item for item in items if isinstance(item, dict) and _refers(item))
    return [item["id"] for item in references if isinstance(item.get("id"), str)]


def _refers(item: Json) -> bool:
    return item.get("type") == "item_reference" or {name for name in item if item[name]} == {"id"}


def _settings(fields: Json) -> Json:
    """Each in the type that OpenAI gives it."""
    readers = {
        **dict.fromkeys(("instructions", "previous_response_id"), as_text),
        **dict.fromkeys(("temperature", "top_p"), as_float),
        "max_output_tokens": lambda value, name: within(as_int(value, name), name, 1, 2**31 - 1),
        "top_logprobs": lambda value, name: within(as_int(value, name), name, 0, MAX_LOGPROBS),
    }
    settings: Json = {
        name: None if fields.get(name) in (None, "") else read(fields[name], name) for name, read in readers.items()
    }
    for name in ("store", "parallel_tool_calls"):
        settings[name] = fields.get(name) is None or as_bool(fields[name], name)
    metadata = as_object(fields.get("metadata") or {}, "metadata")
    if (size := len(encoded(metadata))) > MAX_METADATA_BYTES:
        raise RequestError(f"metadata has {size} bytes; the limit is {MAX_METADATA_BYTES}")
    text = as_object(fields.get("text") or {}, "text")
    return settings | {
        "metadata": {name: str(value) for name, value in metadata.items()},
        "tool_choice": fields.get("tool_choice") or "auto",
        "truncation": str(fields.get("truncation") or "disabled").lower(),
        "text": {"format": _format(text), "verbosity": str(text.get("verbosity") or "medium").lower()},
        "reasoning": _reasoning(as_object(fields.get("reasoning") or {}, "reasoning")),
    }


def _format(text: Json) -> Json:
    form = as_object(text.get("format") or {"type": "text"}, "text.format")
    if form.get("type") in ("text", "json_object") and form.get("schema") is None:
        return {"type": form["type"]}
    if form.get("type") != "json_schema":
        raise RequestError(f"text.format must be text, json_object, or json_schema with a schema, not {shown(form)}")
    if "json_schema" in form:  # as the chat API wraps it
        form = as_object(form["json_schema"], "text.format.json_schema")
    schema = as_object(form.get("schema"), "text.format.schema")
    return form | {"type": "json_schema", "name": form.get("name") or "response", "schema": schema}


def _reasoning(given: Json) -> Json:
    reasoning = {"effort": given.get("effort"), "summary": given.get("summary") or given.get("generate_summary")}
    for name, allowed in (("effort", EFFORTS), ("summary", _SUMMARIES)):
        if reasoning[name] not in (None, *allowed):
            raise RequestError(f"reasoning.{name} must be one of {', '.join(allowed)}, not {shown(reasoning[name])}")
    return reasoning
