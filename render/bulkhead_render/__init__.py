"""Chat requests to prompts, guides and answer parsers. Needs neither torch nor a server."""

from bulkhead_render.errors import (
    GuideError,
    HarmonyConversionError,
    ImageError,
    RenderError,
    RequestError,
    TemplateError,
)
from bulkhead_render.guide import Guide, Reasoning
from bulkhead_render.options import RenderOptions
from bulkhead_render.parsing.answer import CallArguments, CallStart, Content, Delta, Thought
from bulkhead_render.parsing.translating import AnswerParser
from bulkhead_render.prompt import Prompt, PromptImage
from bulkhead_render.renderer import Renderer
from bulkhead_render.request.chat import ChatRequest, parse_request
from bulkhead_render.request.guide_fields import parse_guide

__all__ = [
    "AnswerParser",
    "CallArguments",
    "CallStart",
    "ChatRequest",
    "Content",
    "Delta",
    "Guide",
    "GuideError",
    "HarmonyConversionError",
    "ImageError",
    "Prompt",
    "PromptImage",
    "Reasoning",
    "RenderError",
    "RenderOptions",
    "Renderer",
    "RequestError",
    "TemplateError",
    "Thought",
    "parse_guide",
    "parse_request",
]
