"""Which call format and frame a chat template teaches, by the markers that its text holds."""

import re
from dataclasses import dataclass, replace

from bulkhead_render.families.profiles import THINK, Profile
from bulkhead_render.parsing.call_formats import FORMATS, GENERIC, CallFormat, json_list
from bulkhead_render.parsing.frames import Frame

# The first row whose markers are all there wins. Those that FORMATS lacks are known only to be refused by name.
_CALL_MARKERS = (
    ("mistral", "[TOOL_CALLS]"),
    ("minimax_m3", "]<]minimax[>["),
    ("minimax_m2", "minimax:tool_call>"),
    ("mimo", "<tool_call><function="),
    ("qwen3_coder", "<tool_call>", "<function="),
    ("glm4_7", "<tool_call>", "<arg_key>"),
    ("gemma4", "<|tool_call>"),
    ("hermes", "<tool_call>"),
    ("llama4", "<|header_start|>", '"parameters"'),
    ("llama3", "ipython", '"parameters"'),
    ("deepseek_v3_2", "｜DSML｜", "function_calls>"),
    ("deepseek_v4_1", "｜DSML｜", " invoke"),
    ("deepseek_v4", "｜DSML｜"),
    ("deepseek_v3", "<｜tool▁calls▁begin｜>", "```json"),
    ("deepseek_v3_1", "<｜tool▁calls▁begin｜>"),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("kimi_k3", "<|open|>", "<|sep|>"),
    ("lfm2", "<|tool_call_start|>"),
    ("lfm2", "<|im_start|>", "List of tools: "),
    ("granite", "<|start_of_role|>", "<|tool_call|>"),
    ("phi4_mini", "<|/tool|>"),
    ("muse", "<atem:invoke"),
    ("olmo3", "<function_calls>", "<functions>"),
    ("inkling", "<|content_invoke_tool_json|>"),
    ("harmony", "<|channel|>"),
    ("cohere", "<|START_ACTION|>"),
    ("cohere", "<cofl:tool_call"),
)
_THINK_MARKERS = (
    THINK,
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<mm:think>", "</mm:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_FRAMES = {
    "muse": Frame(
        think=("to=self<|message|>", "<|eom|><|start|>assistant"),
        lead=" ",
        text_opens=("to=user<|message|>", "to=commentary<|message|>", "<|message|>"),
        between="<|eom|><|start|>assistant ",
        header_marker="<|message|>",
    ),
    "inkling": Frame(
        think=("<|content_thinking|>", "<|end_message|><|message_model|>"),
        text_opens=("<|content_text|>",),
        text_close="<|end_message|>",
        between="<|message_model|>",
        header_marker="<|content_invoke_tool_json|>",
    ),
}
_LINE_AFTER_KEY = re.compile(r"</arg_key>(?:\n|\\n)")
_READS_TOOLS = re.compile(r"""(?<![\w'".<|/])tools(?![\w'">])""")
_JINJA_CODE = re.compile(r"\{[{%].*?(?:[}%]\}|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Dialect:
    spellings: tuple[CallFormat, ...]
    """The model may use any of these. The first is the one in which tools are described to it in words."""
    frame: Frame
    unparsed: str | None = None
    """What to call the template's own format, if it teaches one that is not among `spellings`."""
    guessed: bool = False
    """The template shows the tools and writes no call, so nothing says that the model knows `spellings`."""

    @property
    def markup(self) -> tuple[str, ...]:
        """What the model writes around reasoning and calls, inside one message."""
        return () if self.frame.text_opens else (*self.frame.punctuation, *self.spellings[0].punctuation)


def choose_dialect(template: str, profile: Profile, format_name: str | None) -> Dialect:
    """`format_name` is the operator's choice."""
    written = next((name for name, *markers in _CALL_MARKERS if all(marker in template for marker in markers)), None)
    if written == "glm4_7" and _LINE_AFTER_KEY.search(template):
        written = "glm4_5"
    think = next((pair for pair in _THINK_MARKERS if pair[0] in template or pair[1] in template), profile.reasoning)
    frame = _FRAMES.get(written or "") or Frame(think, lead="\n" if written == "glm4_5" else "")
    if format_name:
        return Dialect(_spellings(format_name, template), frame)
    spellings = _spellings(written or "generic", template)
    if any(_READS_TOOLS.search(code) for code in _JINJA_CODE.findall(template)):
        if written in FORMATS or not (written or "tool_calls" in template):
            return Dialect(spellings, frame, guessed=not written)
        return Dialect(spellings, frame, f"the {written} format" if written else "a format of its own")
    if written in ("hermes", "llama3", "mistral") or spellings[0].trigger == GENERIC.trigger:
        return Dialect(spellings, frame)
    # The template cannot show tools, so the prompt teaches the generic format. The model may keep to its own.
    return Dialect((GENERIC, *spellings), frame)


def _spellings(name: str, template: str) -> tuple[CallFormat, ...]:
    if name == "mistral" and "[TOOL_CALLS]" in template and "[ARGS]" not in template:
        # SentencePiece puts a space after the marker, whether or not the template does.
        gaps = (" ", "") if "[TOOL_CALLS] [" in template else ("", " ")
        return tuple(replace(json_list("[TOOL_CALLS]", gap), ids="nine characters") for gap in gaps)
    return (FORMATS.get(name, GENERIC),)
