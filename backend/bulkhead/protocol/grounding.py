"""Whether a value's words stand in its request. In extraction, one that does not is mostly invented."""

import re
from functools import cached_property

from bulkhead_render import Prompt

_WORD = re.compile(r"\d+|[^\W\d_]+")
_MAX_WORDS = 32
"""Of one value."""


class Grounds:
    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt

    def has(self, text: str) -> bool:
        """What an image says is not known, so beside one every text passes."""
        words = _WORD.findall(re.sub(r"(?<=\d)\.0+\b", "", text[: 20 * _MAX_WORDS].casefold()))[:_MAX_WORDS]
        return bool(self._prompt.images) or all(
            word.lstrip("0") in self._numbers if word.isdecimal() else word in self._text for word in words
        )

    @cached_property
    def _text(self) -> str:
        """With the guide, which has the labels."""
        guide = self._prompt.guide
        return f"{self._prompt.text} {guide.source if guide else ''}".casefold()

    @cached_property
    def _numbers(self) -> set[str]:
        """Also as a model may rewrite them: 8.50 as 8.5, and 4,317 as 4317."""
        runs = re.findall(r"\d+", self._text) + re.findall(r"\d+", re.sub(r"(?<=\d)[ ,.'](?=\d{3}\b)", "", self._text))
        decimals = re.findall(r"(?<=[.,])\d*[1-9]", self._text)
        return {run.lstrip("0") for run in (*runs, *decimals)}
