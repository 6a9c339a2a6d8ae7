"""Where each token of a completion stands in its text."""

import codecs
from collections import deque
from collections.abc import Iterable


class TextOffsets:
    """The text is not simply its tokens: it lacks special tokens and a stop string, and JSON has another layout."""

    def __init__(self, start: int) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._waiting: deque[str] = deque()
        """Of each token that has no offset yet, the characters that it completes."""
        self._text = ""
        """What no token has claimed yet."""
        self._start = start
        """Where that begins."""

    def add(self, text: str, tokens: Iterable[bytes], is_last: bool) -> list[int]:
        """The next offsets, in characters. A token waits for its text, which a stop string may hold back."""
        self._waiting.extend(map(self._decoder.decode, tokens))
        self._text += text
        offsets, position = [], 0
        while self._waiting and (place := self._find(self._waiting[0], position, is_last)) is not None:
            self._waiting.popleft()
            offsets.append(self._start + place.start)
            position = place.stop
        self._start, self._text = self._start + position, self._text[position:]
        return offsets

    def _find(self, token: str, position: int, is_last: bool) -> range | None:
        """None if that takes more text."""
        text, found, end = self._text, [], position
        for character in token:
            if text.startswith(" ", end) and not character.isspace():  # the layout has added it
                end += 1
            if text.startswith(character, end):
                found.append(end)
                end += 1
            elif end == len(text):
                if not is_last:
                    return None
            elif not character.isspace():  # a special token; whitespace is what the layout has dropped
                return range(position, position)
        return range(found[0] if found else end, end)
