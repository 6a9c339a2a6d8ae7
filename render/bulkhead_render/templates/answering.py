"""How the answer to a templated prompt is guided and read. No template runs for this."""

from dataclasses import replace

from bulkhead_render.encoder import Encoder
from bulkhead_render.errors import RequestError
from bulkhead_render.families.call_guides import calls_guide, check_names, framed_guide, unambiguous
from bulkhead_render.families.dialects import Dialect
from bulkhead_render.guide import Reasoning
from bulkhead_render.parsing.answer import FormatParser
from bulkhead_render.parsing.calls import CallParser, CallSyntax
from bulkhead_render.parsing.frames import Frame
from bulkhead_render.parsing.parsers import ContentParser, ReasoningParser
from bulkhead_render.prompt import Prompt
from bulkhead_render.request.chat import ChatRequest


def answered_prompt(request: ChatRequest, dialect: Dialect, encoder: Encoder, text: str, ids: list[int]) -> Prompt:
    choice, guide, frame = request.tool_choice, request.guide, dialect.frame
    if dialect.unparsed and choice.allowed and not choice.forced:
        raise RequestError(
            f"tools cannot be used with tool_choice auto: the chat template teaches calls in {dialect.unparsed}, "
            "which is not parsed; set the option tool_call_format, for example to generic"
        )
    prefill = request.messages[-1].text if request.continue_final_message else ""
    reasoning = reasoning_after(frame, text, prefill)
    if request.continue_final_message and not reasoning:  # the prompt has written the header
        frame = Frame()
    spellings = [unambiguous(spelling, request) for spelling in dialect.spellings] if choice.allowed else []
    punctuation = list(frame.punctuation) if reasoning or frame.text_opens else []
    # A client's structural tag may spell the family's calls itself.
    spelt = dialect.spellings if guide and guide.kind == "structural_tag" and not spellings else spellings
    markers = encoder.added_tokens_in([*punctuation, *(text for each in spelt for text in each.punctuation)])
    check_names(choice.allowed, [*markers, *(text for each in spellings for text in each.name_ends)])
    if frame.text_opens and (guide or choice.allowed):
        guide = framed_guide(request, spellings, frame)
    elif choice.allowed:
        guide = calls_guide(request, spellings)
    if guide and (reasoning or markers):
        guide = replace(guide, reasoning=reasoning, markers=markers)
    syntax = CallSyntax(spellings, frame, choice) if choice.allowed or frame.text_opens else None

    def parser() -> FormatParser:
        answer = CallParser(syntax, not guide or guide.free_text) if syntax else ContentParser()
        return ReasoningParser(reasoning, answer, guided=guide is not None) if reasoning else answer

    return Prompt(text, ids, exact=True, guide=guide, markers=markers, format_parser=parser, reasoning=reasoning)


def reasoning_after(frame: Frame, text: str, prefill: str = "") -> Reasoning | None:
    """Whether the answer starts inside a thinking block, may open one, or comes after it, by how the prompt ends."""
    if frame.think is None:
        return None
    opening, closing = frame.think
    text = text.rstrip()
    if text.endswith(opening) or prefill.rfind(opening) > prefill.rfind(closing):
        return Reasoning(opening, closing, opened=True)
    # Where a turn is a series of messages, the closing is also how every turn begins.
    if (text.endswith(closing) and not frame.text_opens) or prefill.strip():
        return None
    return Reasoning(opening, closing, opened=False, lead=frame.lead)
