"""What rendering gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bulkhead_render.guide import Guide, Reasoning
from bulkhead_render.parsing.answer import AnswerParser
from bulkhead_render.parsing.parsers import ContentParser


@dataclass(frozen=True)
class PromptImage:
    position: str
    """In the request, for errors."""
    data: bytes = field(repr=False)
    """The file."""
    low_detail: bool
    digest: bytes
    """Of those two."""
    text: str = field(repr=False)
    """What stands for it in the prompt."""
    tokens: int
    """How many of that text's tokens the vision tower's output replaces."""
    grid: tuple[int, ...] = ()
    """Its patches in time, height and width, for a model whose positions follow them."""
    runs: tuple[range, ...] = ()
    """Where those tokens are in the prompt."""


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    exact: bool
    """False for an estimate, whose ids give a length and must never be executed."""
    guide: Guide | None = None
    markers: tuple[str, ...] = ()
    """Special tokens that must stay in the text that the parser is given. All others, and the EOS, are dropped."""
    parser: Callable[[], AnswerParser] = field(default=ContentParser, repr=False, compare=False)
    """Makes the parser for one sample."""
    reasoning: Reasoning | None = None
    """The block in which the model may reason before it answers."""
    translator: Callable[[], AnswerParser] | None = field(default=None, repr=False, compare=False)
    """Where the model does not write arguments as JSON: makes a parser that gives each value as soon as it is read."""
    images: tuple[PromptImage, ...] = ()
    """In the order of their tokens."""
