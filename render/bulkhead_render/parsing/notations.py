"""The ways in which models write a call's arguments. The client gets JSON from all of them."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Tags:
    """For each argument: `key_open`, its name, `key_close`, `string_open` or `value_open`, its value, `value_close`.

    A string stands bare, and any other value is JSON. Unless the two openings differ, only the schema tells 5 from "5".
    """

    key_open: str
    key_close: str
    value_open: str
    value_close: str
    ends: tuple[str, ...]
    """One of these follows the last argument. Without any, the end of the text does."""
    string_open: str | None = None
    padding: str = ""
    """Layout before `value_close`, which a model may leave out."""
    python_literals: bool = False
    """Some templates of the family print values as Python does."""
    spaced: bool = False
    """Any whitespace may come before `key_open`."""
    after_key: str = ""
    """Layout after `key_close`, which a model may leave out."""


@dataclass(frozen=True)
class Notation:
    name: str
    syntax: Literal["json", "python", "gemma"] | Tags
    """Python's arguments run from after the opening parenthesis to the closing one."""
    after_index: str = ""
    """If set, the number of the call and this text come first."""

    @property
    def punctuation(self) -> tuple[str, ...]:
        if isinstance(tags := self.syntax, Tags):
            return tags.key_open, tags.key_close, tags.value_open, tags.string_open or "", tags.value_close, *tags.ends
        return (GEMMA_QUOTE,) if self.syntax == "gemma" else (self.after_index,)

    def write(self, arguments: dict[str, Any] | str, index: int = 0) -> str:
        before = f"{index}{self.after_index}" if self.after_index else ""
        if isinstance(arguments, str):
            return before + arguments
        if isinstance(self.syntax, Tags):
            return "".join(_tagged(self.syntax, *item) for item in arguments.items()) + self.syntax.ends[0]
        if self.syntax == "python":
            return ", ".join(f"{key}={_python(value)}" for key, value in arguments.items()) + ")"
        return before + (_gemma(arguments) if self.syntax == "gemma" else dumps(arguments))


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tagged(tags: Tags, key: str, value: Any) -> str:
    text = (tags.string_open or tags.value_open) + value if isinstance(value, str) else tags.value_open + dumps(value)
    return tags.key_open + key + tags.key_close + text + tags.padding + tags.value_close


def _python(value: Any) -> str:
    return dumps(value) if isinstance(value, str | list | dict) else repr(value)


def _gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else dumps(value)


def _named_parameters(prefix: str) -> Tags:
    return Tags(f'\n<{prefix}parameter name="', '"', ">", f"</{prefix}parameter>", (f"\n</{prefix}invoke>",))


def _dsml(prefix: str) -> Tags:
    tags = _named_parameters(prefix)
    ends = (*tags.ends, "\n" + tags.ends[0])  # a call without arguments has an empty line
    return replace(tags, value_open=' string="false">', string_open=' string="true">', ends=ends)


JSON = Notation("json", "json")
KIMI = Notation("kimi", "json", after_index="<|tool_call_argument_begin|>")
PYTHON = Notation("python", "python")
GEMMA = Notation("gemma", "gemma")
QWEN = Notation(
    "qwen", Tags("\n<parameter=", ">", "\n", "</parameter>", ("\n</function>",), padding="\n", python_literals=True)
)
MIMO = Notation("mimo", Tags("<parameter=", ">", "", "</parameter>", ("</function>",)))
GLM_4_5 = Notation("glm4_5", Tags("\n<arg_key>", "</arg_key>", "\n<arg_value>", "</arg_value>", ("\n</tool_call>",)))
GLM_4_7 = Notation("glm4_7", Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", ("</tool_call>",)))
MINIMAX = Notation("minimax", _named_parameters(""))
MUSE = Notation("muse", _named_parameters("atem:"))
DSML = Notation("dsml", _dsml("｜DSML｜"))
SPACED_DSML = Notation("spaced_dsml", _dsml("｜DSML｜ "))


def _style(name: str, like: Notation, after_key: str = "") -> Notation:
    """In a client's structural tag, the text around the arguments is the tag's own, and the layout is the model's."""
    tags = like.syntax
    assert isinstance(tags, Tags)
    key_open, value_open = tags.key_open.lstrip("\n"), tags.value_open.lstrip("\n")
    loose = replace(tags, key_open=key_open, value_open=value_open, ends=(), spaced=True, after_key=after_key)
    return Notation(name, loose)


STYLES = {
    "json": JSON,
    "gemma": GEMMA,
    "qwen_xml": _style("qwen_xml", QWEN, "\n"),
    "glm_xml": _style("glm_xml", GLM_4_7, "\n"),
    "minimax_xml": _style("minimax_xml", MINIMAX),
    "deepseek_xml": _style("deepseek_xml", DSML),
    "deepseek_v4_1_xml": _style("deepseek_v4_1_xml", SPACED_DSML),
}
"""By xgrammar's names for them."""
_WITH_TAGS = (QWEN, MIMO, GLM_4_5, GLM_4_7, MINIMAX, MUSE, DSML, SPACED_DSML)
NOTATIONS = {notation.name: notation for notation in (JSON, KIMI, PYTHON, GEMMA, *_WITH_TAGS)}
