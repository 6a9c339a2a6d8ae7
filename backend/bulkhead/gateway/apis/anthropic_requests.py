"""An Anthropic Messages request, said again as the OpenAI chat body that the renderer and the worker read."""

from typing import NamedTuple

from bulkhead.errors import RequestError
from bulkhead.gateway.apis.anthropic_conversation import Conversation
from bulkhead.gateway.apis.anthropic_tools import Tools
from bulkhead.gateway.apis.turns import CHAT_EXTRAS, Turns
from bulkhead.gateway.http.failures import HttpError, Json
from bulkhead.protocol.sampling_params import within
from bulkhead.protocol.unsupported import MESSAGES_FIELDS, Unsupported, refuse_unsupported
from bulkhead_render.inputs import as_int, as_list, as_object, shown
from bulkhead_render.request.messages import MAX_PARTS

_AS_THEY_ARE = ("max_tokens", "temperature", "top_p", "stream", *CHAT_EXTRAS)


class Converted(NamedTuple):
    body: Json
    hosted_tools: list[str]
    """The types of those that it leaves out."""


def only_warms_cache(fields: Json) -> bool:
    most = fields.get("max_tokens")
    return most is not None and within(as_int(most, "max_tokens"), "max_tokens", 0, 2**31 - 1) == 0


def convert(fields: Json, turns: Turns) -> Converted:
    if fields.get("thread"):  # given these details, Anthropic's SDK sends the whole conversation each turn
        details = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
        message = f"{RequestError.prefix}thread is not supported: nothing is stored"
        raise HttpError(400, "invalid_request", message, details)
    if not turns.counting and fields.get("max_tokens") is None:
        raise RequestError("max_tokens is required")
    refuse_unsupported(fields, MESSAGES_FIELDS)
    _refuse_context_edits(fields)
    body = {key: fields[key] for key in _AS_THEY_ARE if fields.get(key) is not None}
    if only_warms_cache(fields):
        body["max_tokens"] = 1
    tools = Tools(fields)
    conversation = Conversation(tools, turns)
    body["messages"] = messages = conversation.read(fields)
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
    return Converted(body | tools.chat_fields() | _output(fields, conversation.effort), list(tools.hosted.values()))


def _refuse_context_edits(fields: Json) -> None:
    """Clearing earlier thinking passes: the chat template decides how much of that is shown."""
    management = as_object(fields.get("context_management") or {}, "context_management")
    for index, edit in enumerate(as_list(management.get("edits"), "context_management.edits", MAX_PARTS)):
        path = f"context_management.edits[{index}]"
        if not str(kind := as_object(edit, path).get("type")).startswith("clear_thinking"):
            raise RequestError(
                f"{path} is {shown(kind)}, which is not supported; shorten the conversation in the client"
            )


def _output(fields: Json, effort: object) -> Json:
    config = as_object(fields.get("output_config") or {}, "output_config")
    refuse_unsupported(config, {"task_budget": Unsupported("use max_tokens")}, "output_config.")
    body = {"reasoning_effort": effort or config.get("effort"), "output_config": None, "output_format": None}
    path = "output_config.format" if config.get("format") else "output_format"  # its name in the beta
    if given := config.get("format") or fields.get("output_format"):
        wanted = as_object(given, path)
        if fields.get("response_format"):
            raise RequestError(f"a request takes one guide, but this one has {path} and response_format")
        if wanted.get("type") != "json_schema" or wanted.get("schema") is None:
            raise RequestError(f"{path} must have the type json_schema and a schema, not be {shown(wanted)}")
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted["schema"]}}
    return body
