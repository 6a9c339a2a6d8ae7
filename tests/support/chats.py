"""Chat bodies for tests."""

import json

import jsonschema

PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
}


def chat(text="Describe a pet.", **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 80, **fields}


def guided(schema=PET, text="Describe a pet.", **fields):
    return chat(text, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}, **fields)


def content(completion):
    return completion["choices"][0]["message"]["content"]


def assert_valid(completion, schema=PET):
    assert completion["choices"], completion
    for choice in completion["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
