"""The texts of a chat that a quotation or a span may come from."""

import json
from itertools import pairwise
from typing import Any

from bulkhead_render.inputs import referred_schema, strings_in
from bulkhead_render.request.chat import ChatRequest
from bulkhead_render.request.messages import Message


def quotable_texts(request: ChatRequest) -> tuple[str, ...]:
    return *input_messages(request).values(), *strings_in(request.template_kwargs.get("documents"))


def input_messages(request: ChatRequest) -> dict[int, str]:
    """Their texts by their indices: neither what the model said itself, nor a worked example."""
    messages = request.messages
    guide = request.guide
    schema = json.loads(guide.source) if guide and guide.kind == "json_schema" else None
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    examples = {
        index
        for index, (question, answer) in enumerate(pairwise(messages[:last_user]))
        if question.role == "user" and answer.role == "assistant" and _answers_alike(answer, schema, request)
    }
    return {
        index: message.text
        for index, message in enumerate(messages)
        if message.role != "assistant" and index not in examples
    }


def _answers_alike(answer: Message, schema: Any, request: ChatRequest) -> bool:
    """Whether it has the form that is asked for now. A call has that only if its one tool is forced."""
    choice = request.tool_choice
    if choice.forced:
        return len(choice.allowed) == 1 and any(call.name == choice.allowed[0].name for call in answer.tool_calls)
    try:
        value = json.loads(answer.text.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return False
    if not isinstance(schema, dict):
        return False
    root = referred_schema(schema, schema.get("$ref")) or schema
    properties = root.get("properties") if isinstance(root, dict) else None
    if isinstance(properties, dict):
        return isinstance(value, dict) and (not value or not properties.keys().isdisjoint(value))
    return True
