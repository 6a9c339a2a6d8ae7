"""What every family's prompt gets last: the parts of its guide and its parser that concern layout."""

from dataclasses import replace

from bulkhead_render.families.call_guides import ends_at_repeat
from bulkhead_render.parsing.parsers import SpaceDropper
from bulkhead_render.prompt import Prompt
from bulkhead_render.request.chat import ChatRequest
from bulkhead_render.request.key_order import listed_keys
from bulkhead_render.request.sources import quotable_texts
from bulkhead_render.translation.prefill import json_prefill


def with_chat_answer(prompt: Prompt, request: ChatRequest) -> Prompt:
    if not prompt.guide:
        return prompt
    prefill = _prefill(prompt, request)
    sources = quotable_texts(request) if prompt.guide.has_quotations else None
    listed = listed_keys(request) if prompt.guide.is_json and not prefill else ()
    guide = replace(prompt.guide, prefill=prefill, sources=sources, listed_keys=listed)
    content = request.guide and replace(request.guide, prefill=prefill)
    return replace(prompt, guide=guide, content_guide=content, drops_repeats=ends_at_repeat(request))


def with_leading_space(prompt: Prompt, request: ChatRequest) -> Prompt:
    """For a model whose first token begins with a space. Refused that, it would have to begin inside a word."""
    guide = prompt.guide
    if request.continue_final_message or prompt.text[-1:].isspace():
        return prompt
    if guide and request.guide:
        if guide.kind not in ("regex", "choice", "grammar") or guide.reasoning:
            return prompt
        guide = replace(guide, leading_space=True)
    return replace(prompt, guide=guide, format_parser=lambda: SpaceDropper(prompt.format_parser()))


def _prefill(prompt: Prompt, request: ChatRequest) -> str:
    continues_json = request.continue_final_message and request.guide and request.guide.is_json
    if not continues_json or request.tool_choice.forced or prompt.reasoning:
        return ""
    return json_prefill(request.messages[-1].text)
