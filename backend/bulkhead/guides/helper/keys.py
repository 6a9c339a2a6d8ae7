"""The choice of an object's next key, where the grammar allows several."""

from cachetools import LRUCache

from bulkhead.guides.helper.trail import Trail
from bulkhead.guides.matcher import Mask
from bulkhead.guides.places.cursor import Mode, Place
from bulkhead.guides.places.outline import as_bytes
from bulkhead.guides.tokens import TokenMasks
from bulkhead_render.guide import Guide

_LONGEST_KEY = 64

KeyHabits = LRUCache[tuple[bytes, str | int, str], int]
"""The token that the model last wrote, by the guide, the object's last key, and the next as far as it was written."""


class ListedKeys:
    """Where the prompt lists an object's keys, the model leaves that order only for a key that it means.

    A mask would turn a wish for "name" into whichever key is least unlikely, and the name would be written under that.
    So the mask is open at a key's first token. If the grammar refuses the token, the next listed key comes instead.
    """

    def __init__(self, table: TokenMasks, trail: Trail, guide: Guide, can_steer: bool) -> None:
        self._table, self._trail = table, trail
        self._lists = guide.listed_keys if can_steer else ()
        self._masked = -1
        """The offset at which the next token is masked."""

    @property
    def is_open(self) -> bool:
        return bool(self._listed_here()) and len(self._trail.text) != self._masked

    def fill_mask(self, mask: Mask) -> bool:
        """Returns False where the grammar's own mask holds."""
        if opens := self.is_open and not self._trail.matcher.forced_text():
            mask[:] = self._table.ordinary_mask
        return opens

    def instead(self, refused: int) -> list[int]:
        """The tokens of the first listed key that the object lacks, if any. A wish for `Width` gets `width`."""
        trail, meant = self._trail, self._table.pieces[refused].decode("latin-1").strip().lower()
        self._masked = len(trail.text)
        keys = sorted(map(as_bytes, self._listed_here()), key=lambda key: not key.lower().startswith(meant))
        return trail.encode(next((key for key in keys if trail.allows(f'{key}"')), ""))

    def _listed_here(self) -> tuple[str, ...]:
        mode, pending, _, frame, *_ = self._trail.place
        if not self._lists or mode is not Mode.KEY or not frame or pending.lstrip() != '"':
            return ()
        return next((keys for keys in self._lists if all(map(frame.expected.key_positions.__contains__, keys))), ())


class KeyGuess:
    """Drafts keys as the last answer to this guide had them. A model's order and tokens need not be the usual ones."""

    def __init__(self, habits: KeyHabits, guide_key: bytes) -> None:
        self._habits, self._guide_key = habits, guide_key

    def learn(self, place: Place, token: int) -> None:
        if entry := self._entry(place):
            self._habits[entry] = token

    def guess(self, place: Place) -> int | None:
        return self._habits.get(entry) if (entry := self._entry(place)) else None

    def _entry(self, place: Place) -> tuple[bytes, str | int, str] | None:
        mode, pending, _, frame, *_ = place
        if mode is not Mode.KEY or not frame or '"' not in pending:
            return None
        is_short = max(len(str(frame.step)), len(pending.lstrip())) <= _LONGEST_KEY
        return (self._guide_key, frame.step, pending) if is_short else None
