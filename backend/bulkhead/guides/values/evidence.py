"""What decides between two readings of a number or a date: the request's locale, or else its input."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import TypeVar

from bulkhead.guides.values.locales import Conventions, conventions_of

T = TypeVar("T")

_REACH = 8000
"""How many characters on each side of a value are searched for others of its kind."""
_MAX_WITNESSES = 40


class Evidence:
    def __init__(self, locale: str | None, read_prompt: Callable[[], str], sources: Sequence[str] = ()) -> None:
        """`sources` are the texts that may be quoted."""
        self.locale = locale
        self.sources = sources
        self._read_prompt = read_prompt

    @cached_property
    def prompt(self) -> str:
        return self._read_prompt()

    @property
    def conventions(self) -> Conventions | None:
        return conventions_of(self.locale) if self.locale else None

    def nearest(self, written: str, pattern: re.Pattern[str], read: Callable[[str], Iterable[T]]) -> T | None:
        """The reading of the match nearest to `written` in the prompt, of those that have only one."""
        place = self.prompt.rfind(written) if written in self.prompt else len(self.prompt)
        matches = pattern.finditer(self.prompt, max(0, place - _REACH), place + _REACH)
        for match in islice(sorted(matches, key=lambda match: abs(match.start() - place)), _MAX_WITNESSES):
            if len(readings := set(read(match[0]))) == 1:
                return readings.pop()
        return None
