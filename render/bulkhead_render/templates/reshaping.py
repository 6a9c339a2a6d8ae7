"""Other forms of a conversation, for templates that have no place for some of it.

Text is only ever joined at the seam between two messages or parts, so a part of another type could keep its place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, takewhile
from typing import Any

from bulkhead_render.parsing.call_formats import CallFormat
from bulkhead_render.parsing.notations import dumps
from bulkhead_render.request.messages import Message

Messages = Sequence[Message]

_INSTRUCTIONS = ("system", "developer")


def with_one_leading_system(messages: Messages) -> Messages:
    leading = list(takewhile(lambda message: message.role in _INSTRUCTIONS, messages))
    return [_merged(leading), *messages[len(leading) :]] if leading else messages


def with_late_system_as_user(messages: Messages) -> Messages:
    first, *rest = with_one_leading_system(messages)
    return [first, *with_system_as_user(rest)]


def with_system_first(messages: Messages) -> Messages:
    return with_one_leading_system(sorted(messages, key=lambda message: message.role not in _INSTRUCTIONS))


def with_system_as_user(messages: Messages) -> Messages:
    return [replace(message, role="user") if message.role in _INSTRUCTIONS else message for message in messages]


def with_turns_merged(messages: Messages) -> Messages:
    runs = ((role, list(run)) for role, run in groupby(messages, key=lambda message: message.role))
    return [turn for role, run in runs for turn in (run if role == "tool" else [_merged(run)])]


def with_user_first(messages: Messages) -> Messages:
    """Merge the turns, and add an empty turn of the user if another role speaks first."""
    messages = with_turns_merged(messages)
    start = len(list(takewhile(lambda message: message.role in _INSTRUCTIONS, messages)))
    if start < len(messages) and messages[start].role == "user":
        return messages
    return [*messages[:start], Message("user", ""), *messages[start:]]


def with_parts_joined(messages: Messages, roles: Sequence[str] | None = None) -> Messages:
    def joined(message: Message) -> Message:
        keeps = isinstance(message.content, str) or (roles and message.role not in roles)
        return message if keeps else replace(message, content=(message.text,))

    return list(map(joined, messages))


def with_system_parts_joined(messages: Messages) -> Messages:
    return with_parts_joined(messages, _INSTRUCTIONS)


def with_content_as_parts(messages: Messages) -> Messages:
    return [replace(each, content=(each.content,)) if isinstance(each.content, str) else each for each in messages]


def with_arguments_as_text(messages: Messages) -> Messages:
    def as_text(message: Message) -> Message:
        calls = (replace(call, arguments=call.arguments_text) for call in message.tool_calls)
        return replace(message, tool_calls=tuple(calls))

    return list(map(as_text, messages))


def with_text_before_calls(messages: Messages) -> Messages:
    """Give the text of a message with calls a turn of its own, before the calls."""

    def apart(message: Message) -> list[Message]:
        if not (message.tool_calls and message.text):
            return [message]
        return [replace(message, tool_calls=()), replace(message, content="", reasoning=None)]

    return [turn for message in messages for turn in apart(message)]


def with_results_in_order(messages: Messages) -> Messages:
    """Sort results by their calls. Most templates write no ids, so only its place says which call one answers."""
    return [turn for first, *results in _exchanges(messages) for turn in (first, *chain(*_by_call(first, results)))]


def with_one_call_a_turn(messages: Messages) -> Messages:
    """Give each call a turn of its own, followed by its result."""
    return [turn for first, *results in _exchanges(messages) for turn in _in_turn(first, results)]


def _exchanges(messages: Messages) -> list[list[Message]]:
    """Each message with the results that follow it."""
    exchanges: list[list[Message]] = []
    for message in messages:
        if message.role == "tool" and exchanges:
            exchanges[-1].append(message)
        else:
            exchanges.append([message])
    return exchanges


def _by_call(message: Message, results: list[Message]) -> list[list[Message]]:
    """For each of its calls, the results that answer it."""
    if len(message.tool_calls) < 2:
        return [results]
    places = {call.id: place for place, call in enumerate(message.tool_calls) if call.id}
    if len(places) < len(message.tool_calls):  # ids that are missing or repeated say nothing
        places = {}
    answers: list[list[Message]] = [[] for _ in message.tool_calls]
    for position, result in enumerate(results):
        answers[places.get(result.tool_call_id or "", min(position, len(answers) - 1))].append(result)
    return answers


def _in_turn(message: Message, results: list[Message]) -> Iterator[Message]:
    if not message.tool_calls:
        yield from (message, *results)
        return
    for call, own_results in zip(message.tool_calls, _by_call(message, results), strict=True):
        yield from (replace(message, tool_calls=(call,)), *own_results)
        message = Message("assistant", "")


def with_named_ids(messages: Messages) -> Messages:
    """Kimi's template writes a call's id and not its name, which it expects inside the id."""
    ids: dict[str | None, str] = {}
    renamed, count = [], 0
    for message in messages:
        calls = [
            replace(call, id=f"functions.{call.name}:{index}") for index, call in enumerate(message.tool_calls, count)
        ]
        ids |= {old.id: new.id for old, new in zip(message.tool_calls, calls, strict=True) if old.id and new.id}
        count += len(calls)
        result_id = ids.get(message.tool_call_id, message.tool_call_id)
        renamed.append(replace(message, tool_calls=tuple(calls), tool_call_id=result_id))
    return renamed


def with_calls_as_text(messages: Messages, spelling: CallFormat) -> Messages:
    def spelt(message: Message) -> Message:
        calls = spelling.spell([(call.name, call.arguments) for call in message.tool_calls])
        return replace(message, content=_lines(message.text, calls), tool_calls=())

    return [spelt(message) if message.tool_calls else message for message in messages]


def with_results_as_text(messages: Messages) -> Messages:
    turns: list[Message] = []
    results: list[str] = []
    for message in messages:
        if message.role == "tool":
            results.append(f"<tool_response>{message.text}</tool_response>")
            continue
        # Results join the user's next words in one turn, since many templates insist that the speakers alternate.
        if results and message.role == "user":
            message = replace(message, content=_lines(*results, message.text))
        elif results:
            turns.append(Message("user", _lines(*results)))
        results = []
        turns.append(message)
    return [*turns, Message("user", _lines(*results))] if results else turns


def completed_function(function: dict[str, Any]) -> dict[str, Any]:
    """With the fields that the API leaves optional and some templates do not."""
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return {**function, "description": function.get("description", ""), "parameters": parameters}


def with_tools_described(messages: Messages, functions: list[dict[str, Any]], spelling: CallFormat) -> Messages:
    """No system turn is added: some templates refuse one, and others would drop their default text for it."""
    manual = _lines(
        "You can call these tools:",
        *map(dumps, functions),
        "To call a tool, answer in this form:",
        spelling.spell([("tool_name", {"parameter": "value"})]),
        # Without this, SmolLM2-1.7B echoed each of ten results with its tags. Stronger words stop second calls.
        "Call tools until you have all that the user asked for. "
        "Then answer in plain words. Never repeat a result as it is.",
    )
    first = messages[0]
    if first.role in ("assistant", "tool"):
        return [Message("user", manual), *messages]
    content = f"{manual}\n\n{first.text}" if first.role == "user" else f"{first.text}\n\n{manual}"
    return [replace(first, content=content), *messages[1:]]


def _lines(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    parts: list[list[str]] = [[]]
    for message in messages:
        first, *rest = (message.content,) if isinstance(message.content, str) else message.content
        parts[-1].append(first)
        parts += [[part] for part in rest]
    texts = tuple("\n\n".join(filter(None, pieces)) for pieces in parts)
    return replace(
        messages[0],
        content=texts if len(texts) > 1 else texts[0],
        reasoning=_lines(*(message.reasoning or "" for message in messages)) or None,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
    )
