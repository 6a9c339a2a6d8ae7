"""How each family spells a tool call. The guide, the parser and the prompt all read the one description.

xgrammar and transformers describe many of these too, and the tests hold ours to theirs. Neither can be used here:
both bring in torch, and transformers' parser gives a call only once it has ended, with its strings stripped.
"""

import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from bulkhead_render.parsing import notations
from bulkhead_render.parsing.notations import Notation, dumps


@dataclass(frozen=True)
class CallFormat:
    """Calls are `open`, then an opening, the arguments and `tail` for each with `separator` between, then `close`."""

    patterns: tuple[str, ...]
    """Of the opening, with NAME for the tool's name. The first is the usual one."""
    tail: str
    trigger: str | None
    """The text that commits the model to a call. An opening without it may be prose, and commits only when whole."""
    separator: str | None
    """None where a turn holds one call at most."""
    open: str = ""
    close: str = ""
    arguments: Notation = notations.JSON
    other_tails: tuple[str, ...] = ()
    trailing_separator: bool = False
    ids: Literal["any", "nine characters", "named"] = "any"
    """What the template needs of call ids."""

    @property
    def punctuation(self) -> tuple[str, ...]:
        around_names = (piece for pattern in self.patterns for piece in pattern.split(_NAME))
        return self.open, *around_names, *self.arguments.punctuation, self.tail, self.separator or "", self.close

    @property
    def heads(self) -> list[str]:
        """What comes before the name, in each spelling."""
        return [pattern.partition(_NAME)[0] for pattern in self.patterns]

    @property
    def name_ends(self) -> list[str]:
        """What a name cannot hold, since one tool's call would then begin like another's."""
        after = self.patterns[0].split(_NAME)[1] or self.arguments.write({})[0]
        return [] if after.startswith('",') else [after]

    def openings(self, name: str) -> list[str]:
        """All of one call that comes before its arguments, in each spelling."""
        quoted = f'"{_NAME}",'
        return [
            (dumps(name) + ",").join(piece.replace(_NAME, name) for piece in pattern.split(quoted))
            for pattern in self.patterns
        ]

    def spell(self, calls: Sequence[tuple[str, dict[str, Any] | str]]) -> str:
        """The text of these names and arguments."""
        separator = "\n" if self.separator is None else self.separator
        spelt = (
            self.openings(name)[0] + self.arguments.write(arguments, index) + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return self.open + separator.join(spelt) + self.close

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.ids == "nine characters" else new_call_id()

    def fitting_id(self, call_id: str) -> str:
        """An id from the conversation, which another model may have made, in a form that the template takes."""
        if self.ids != "nine characters" or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def new_call_id() -> str:
    return "call_" + secrets.token_hex(12)


_NAME = "NAME"
_JSON_CALL = '{"name": "NAME", "arguments": '
_CALL_TAG = "<tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_LLAMA_CALLS = (
    '{"name": "NAME", "parameters": ',
    '{"name":"NAME","parameters":',
    '{\n    "name": "NAME",\n    "parameters": ',
    '{"type": "function", "name": "NAME", "parameters": ',
    '{"type":"function","name":"NAME","parameters":',
    '{\n    "type": "function",\n    "name": "NAME",\n    "parameters": ',
)


def _llama(trigger: str, separator: str | None, *prefixes: str) -> CallFormat:
    patterns = tuple(prefix + call for prefix in ("", trigger, *prefixes) for call in _LLAMA_CALLS)
    return CallFormat(patterns, "}", trigger, separator, other_tails=("\n}",))


def json_list(marker: str, gap: str = "", close: str = "") -> CallFormat:
    return CallFormat((_JSON_CALL,), "}", marker, ", ", f"{marker}{gap}[", "]" + close)


def _section(begin: str, end: str, pattern: str, tail: str, separator: str, arguments: Notation) -> CallFormat:
    return CallFormat((pattern,), tail, begin.removesuffix("["), separator, begin, end, arguments)


def _deepseek(pattern: str, tail: str, separator: str) -> CallFormat:
    call = f"<｜tool▁call▁begin｜>{pattern}", f"{tail}<｜tool▁call▁end｜>"
    return _section("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", *call, separator, notations.JSON)


def _invocations(section: str, prefix: str, arguments: Notation) -> CallFormat:
    """The line break belongs to the call. As a separator, llguidance would confuse it with the section's end."""
    return _section(f"<{section}>", f"\n</{section}>", f'\n<{prefix}invoke name="NAME">', "", "", arguments)


GENERIC = CallFormat((_CALL_TAG + _JSON_CALL,), "}</tool_call>", _CALL_TAG, "")
FORMATS = {
    "hermes": CallFormat(("<tool_call>\n" + _JSON_CALL,), "}\n</tool_call>", _CALL_TAG, "\n"),
    # Llama 3's template refuses a turn with two calls, so the model has not learnt to write one.
    "llama3": _llama(_PYTHON_TAG, None),
    "llama4": _llama("<|python_start|>", "", "<|python_start|><|python_end|>"),
    "mistral": CallFormat(("[TOOL_CALLS]NAME[ARGS]",), "", "[TOOL_CALLS]", "", ids="nine characters"),
    "granite": json_list("<|tool_call|>"),
    "phi4_mini": json_list("<|tool_call|>", close="<|/tool_call|>"),
    "qwen3_coder": CallFormat(
        ("<tool_call>\n<function=NAME>",),
        "\n</tool_call>",
        _CALL_TAG,
        "\n",
        arguments=notations.QWEN,
        trailing_separator=True,
    ),
    "mimo": CallFormat(("<tool_call><function=NAME>",), "</tool_call>", _CALL_TAG, "", arguments=notations.MIMO),
    "glm4_5": CallFormat(
        ("<tool_call>NAME",), "", _CALL_TAG, "\n", arguments=notations.GLM_4_5, trailing_separator=True
    ),
    "glm4_7": CallFormat(("<tool_call>NAME",), "", _CALL_TAG, "", arguments=notations.GLM_4_7),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>NAME\n```json\n", "\n```", "\n"),
    "deepseek_v3_1": _deepseek("NAME<｜tool▁sep｜>", "", ""),
    "deepseek_v3_2": _invocations("｜DSML｜function_calls", "｜DSML｜", notations.DSML),
    "deepseek_v4": _invocations("｜DSML｜tool_calls", "｜DSML｜", notations.DSML),
    "deepseek_v4_1": _invocations("｜DSML｜ calls", "｜DSML｜ ", notations.SPACED_DSML),
    "kimi_k2": CallFormat(
        ("<|tool_call_begin|>functions.NAME:",),
        "<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        notations.KIMI,
        ids="named",
    ),
    "minimax_m2": _invocations("minimax:tool_call", "", notations.MINIMAX),
    "gemma4": CallFormat(("<|tool_call>call:NAME",), "<tool_call|>", "<|tool_call>", "", arguments=notations.GEMMA),
    "lfm2": _section("<|tool_call_start|>[", "]<|tool_call_end|>", "NAME(", "", ", ", notations.PYTHON),
    "olmo3": _section("<function_calls>", "</function_calls>", "NAME(", "", "\n", notations.PYTHON),
    "muse": CallFormat(
        ('to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">',),
        "\n</atem:function_calls>",
        None,
        "<|eom|><|start|>assistant ",
        arguments=notations.MUSE,
    ),
    "inkling": CallFormat(
        ('NAME<|content_invoke_tool_json|>{"name":"NAME","args":',),
        "}<|end_message|>",
        None,
        "<|message_model|>",
    ),
    "generic": GENERIC,
}
FORMAT_NAMES = (*FORMATS, "harmony")


def always_triggered(spelling: CallFormat) -> CallFormat:
    """Without the spellings that bare JSON content could imitate."""
    patterns = tuple(pattern for pattern in spelling.patterns if spelling.open or not pattern.startswith("{"))
    return replace(spelling, patterns=patterns)
