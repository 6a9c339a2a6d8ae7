"""What rendering gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from bulkhead_render.guide import Guide, Reasoning
from bulkhead_render.parsing.answer import FormatParser
from bulkhead_render.parsing.parsers import ContentParser
from bulkhead_render.parsing.translating import AnswerParser
from bulkhead_render.translation.places import translator_factory
from bulkhead_render.translation.translator import Translator, json_translator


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
    format_parser: Callable[[], FormatParser] = field(default=ContentParser, repr=False, compare=False)
    reasoning: Reasoning | None = None
    """The block in which the model may reason before it answers."""
    images: tuple[PromptImage, ...] = ()
    """In the order of their tokens."""
    content_guide: Guide | None = field(default=None, repr=False)
    """The guide of the content alone, without reasoning and tools."""
    drops_repeats: bool = False
    """Whether the answer ends at a call that equals an earlier one."""
    listing_length: int = 0
    """How many characters of the schema's listing come before the client's own text, in a text prompt."""

    def parser(self) -> AnswerParser:
        """A new one, for one sample."""
        new_arguments = Translator if not self.guide or self.guide.any_whitespace else json_translator
        return AnswerParser(self.format_parser(), self._new_content(), new_arguments, self.drops_repeats)

    @cached_property
    def _new_content(self) -> Callable[[], Translator]:
        return translator_factory(self.content_guide)
