"""Chat requests to prompts, guides and answer parsers. Needs neither torch nor a server."""

import pkgutil
from typing import TYPE_CHECKING, Any

from bulkhead_render.errors import (
    GuideError,
    HarmonyConversionError,
    ImageError,
    RenderError,
    RequestError,
    TemplateError,
)
from bulkhead_render.guide import Guide, Reasoning
from bulkhead_render.parsing.answer import CallArguments, CallStart, Content, Delta, Thought
from bulkhead_render.parsing.translating import AnswerParser
from bulkhead_render.prompt import Prompt, PromptImage
from bulkhead_render.request.chat import ChatRequest, parse_request
from bulkhead_render.request.guide_fields import parse_guide

if TYPE_CHECKING:
    from bulkhead_render.options import RenderOptions
    from bulkhead_render.renderer import Renderer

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


def __getattr__(name: str) -> Any:
    """A front model only parses requests, and is spared the memory of pydantic and Jinja."""
    if name not in ("Renderer", "RenderOptions"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"bulkhead_render.renderer:{name}")
