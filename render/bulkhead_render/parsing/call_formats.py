"""How each family spells a tool call. The guide, the parser and the prompt all read the one description."""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass, replace

FORMAT_NAMES = ("hermes", "llama3", "mistral", "harmony", "generic")


@dataclass(frozen=True)
class CallFormat:
    """Calls are `open`, then `head` name `neck` arguments `tail` for each with `separator` between, then `close`."""

    head: str
    neck: str
    tail: str
    trigger: str | None
    """The text that commits the model to a call. None where prose may start alike: only a whole opening commits."""
    separator: str | None
    """None where a turn holds one call at most."""
    open: str = ""
    close: str = ""
    tokens: tuple[str, ...] = ()
    """The pieces that are single tokens in the family's own vocabulary."""
    short_ids: bool = False
    """The template wants call ids of exactly nine letters and digits."""

    def opening(self, name: str) -> str:
        """All of one call that comes before its arguments."""
        quoted = self.head.endswith('"')
        return self.head + (json.dumps(name, ensure_ascii=False)[1:-1] if quoted else name) + self.neck

    def spell(self, calls: list[tuple[str, str]]) -> str:
        """The text of these names and arguments."""
        separator = "\n" if self.separator is None else self.separator
        spelt = (self.opening(name) + arguments + self.tail for name, arguments in calls)
        return self.open + separator.join(spelt) + self.close

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else new_call_id()

    def fitting_id(self, call_id: str) -> str:
        """An id from the conversation, which another model may have made, in a form that the template takes."""
        if not self.short_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def new_call_id() -> str:
    return "call_" + secrets.token_hex(12)


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
_TAGS = ("<tool_call>", "</tool_call>")

HERMES = CallFormat("<tool_call>\n" + _NAME, _ARGUMENTS, "}\n</tool_call>", "<tool_call>", "\n", tokens=_TAGS)
GENERIC = CallFormat("<tool_call>" + _NAME, _ARGUMENTS, "}</tool_call>", "<tool_call>", "", tokens=_TAGS)
# Llama 3's template refuses a turn with two calls, so the model must not write one.
LLAMA3 = CallFormat(_NAME, '", "parameters": ', "}", trigger=None, separator=None)
# Its other spelling, for where bare JSON could be either a call or the content that a guide asks for.
LLAMA3_TAGGED = replace(LLAMA3, head="<|python_tag|>" + _NAME, trigger="<|python_tag|>", tokens=("<|python_tag|>",))
MISTRAL = CallFormat(
    "[TOOL_CALLS]", "[ARGS]", "", "[TOOL_CALLS]", "", tokens=("[TOOL_CALLS]", "[ARGS]"), short_ids=True
)


def _mistral_list(gap: str) -> CallFormat:
    """Mistral's spelling before `[ARGS]`: one JSON list of calls."""
    marker = "[TOOL_CALLS]"
    return CallFormat(_NAME, _ARGUMENTS, "}", marker, ", ", f"{marker}{gap}[", "]", (marker,), short_ids=True)


def choose_format(name: str | None, template: str) -> CallFormat:
    """The format called `name`, or else the one that the template writes."""
    name = name or _written_format(template)
    if name == "mistral" and "[TOOL_CALLS]" in template and "[ARGS]" not in template:
        return _mistral_list(" " if "[TOOL_CALLS] [" in template else "")
    return {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL}.get(name, GENERIC)


def _written_format(template: str) -> str:
    if "[TOOL_CALLS]" in template:
        return "mistral"
    # Other families put XML, not JSON, between the same tags.
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return "hermes"
    if "ipython" in template and '"parameters"' in template:
        return "llama3"
    return "generic"
