"""Checks of what the Responses API sends, against the openai package's own types."""

import json

import openai
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)


def checked(response):
    Response.model_validate_json(json.dumps(response), strict=True)
    return response


def checked_events(stream):
    """The payloads of a stream's bytes. Each has its type, name and number, and the SDK can follow them all."""
    blocks = [block.split(b"\n") for block in stream.split(b"\n\n") if block and not block.startswith(b":")]
    state, events = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit), []
    for name, data in blocks:
        typed = _EVENT.validate_json(data.removeprefix(b"data: "), strict=True)
        assert (name.decode(), typed.sequence_number) == (f"event: {typed.type}", len(events))
        state.handle_event(typed)
        events.append(json.loads(data.removeprefix(b"data: ")))
    return events
