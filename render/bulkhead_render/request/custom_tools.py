"""OpenAI's custom tools, which take text. The model sees each as a function of one string."""

from typing import Any

from bulkhead_render.errors import RequestError
from bulkhead_render.inputs import as_object, as_text, shown

CUSTOM_INPUT = "input"
_SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}


def custom_parameters(given_format: Any, path: str) -> dict[str, Any]:
    """The function's schema, from the tool's `format`."""
    form = as_object(given_format or {}, path)
    text: dict[str, Any] = {"type": "string"}
    if form.get("type") == "grammar":
        if "grammar" in form:  # as the chat API wraps it
            form = as_object(form["grammar"], path := f"{path}.grammar")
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
