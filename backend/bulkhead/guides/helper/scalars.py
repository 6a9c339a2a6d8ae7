"""Lets the model spell each scalar of one answer. The mask there is open, and the token is judged afterwards."""

from collections.abc import Sequence

import numpy as np

from bulkhead.guides.helper.messages import Edit, Retraction
from bulkhead.guides.helper.repair import Repair
from bulkhead.guides.helper.trail import Trail
from bulkhead.guides.matcher import Mask
from bulkhead.guides.places.cursor import Mode, Value
from bulkhead.guides.places.openness import first_changeable, open_value
from bulkhead.guides.plan import GuidePlan
from bulkhead.guides.tokens import TokenMasks, unpack
from bulkhead.guides.values.evidence import Evidence
from bulkhead.guides.values.misreadings import is_misread

_MAX_LABEL_STARTS = 2000
_CASES = (bytes.lower, bytes.title, bytes.upper)


class Scalars:
    def __init__(
        self, table: TokenMasks, trail: Trail, plan: GuidePlan, evidence: Evidence, favoured: Sequence[int]
    ) -> None:
        """A `favoured` token has a bias, and so is no sign of what the model means. The grammar must allow it."""
        self._favoured = table.mask_of(favoured) if favoured else None
        self._table, self._trail, self._evidence = table, trail, evidence
        self._usable = table.usable(plan.special_ids)
        self._is_tag = plan.guide.kind == "structural_tag"
        self._may_end = not plan.guide.free_text
        """Where an EOS is allowed, a stop string would end the answer too."""
        self._repair: Repair | None = None
        self._options: Sequence[Sequence[int]] = ()
        self._omitted: set[str] = set()
        self._rewriting = -1
        """The anchor of the value that is being written again under the mask."""
        self._masked = -1
        """The offset at which the next token is masked, whatever the place."""

    @property
    def is_busy(self) -> bool:
        """Whether the model's next token belongs to a repair, and so cannot be drafted."""
        return bool(self._repair or self._options)

    def open_value(self) -> Value | None:
        trail = self._trail
        value = open_value(trail.place, trail.text)
        if not value or value.anchor == self._rewriting or len(trail.text) == self._masked:
            return None
        # Nothing marks the end of a bare scalar that is a whole part of a structural tag.
        return None if self._is_tag and not value.frame and not value.closing else value

    def fill_mask(self, mask: Mask) -> bool:
        """Returns False where the grammar's own mask holds."""
        if self._options:
            mask[:] = self._table.mask_of(option[0] for option in self._options)
            return True
        if not (value := self._repair.value if self._repair else self.open_value()):
            return False
        if not (self._repair or value.frame or value.closing):  # a choice or a `true` that is whole ends the answer
            self._trail.matcher.fill_mask(mask)
            if not (mask & ~self._table.eos_mask).any():
                return True
        if self._favoured is None:
            mask[:] = self._usable
        else:
            self._trail.matcher.fill_mask(mask)
            mask[:] = self._usable & (mask | ~self._favoured)
        if self._may_end and (self._repair or not value.frame):
            mask |= self._table.eos_mask
        return True

    def add_other_cases(self, mask: Mask) -> None:
        """Or the one label with a capital would get every answer that the model begins with one."""
        if self._begins_label() and len(allowed := np.flatnonzero(unpack(mask & self._usable))) <= _MAX_LABEL_STARTS:
            pieces = (case(self._table.pieces[token]) for token in allowed.tolist() for case in _CASES)
            mask |= self._table.mask_of(
                self._table.by_piece[piece] for piece in pieces if piece in self._table.by_piece
            )

    def misreads(self, token: int) -> bool:
        """Whether the open scalar needs a repair before `token`, though the guide may take both."""
        trail = self._trail
        if trail.sent == len(trail.tokens) or not (value := self.open_value()):
            return False
        piece = b"" if token in self._table.eos_ids else self._table.pieces[token]
        return is_misread(value, trail.text, trail.offset_of(trail.sent), piece, self._evidence)

    def wants(self, token: int) -> bool:
        """Whether a token that the trail has not taken is for `take`."""
        return self.is_busy or self.open_value() is not None or self._in_own_case(token) is not None

    def follow(self, tokens: Sequence[int]) -> None:
        """Add them to the repair, which they may begin."""
        if not self._repair and (value := self.open_value()):
            self._repair = Repair(self._table, self._trail, value, self._evidence, self.misreads(tokens[0]))
        if self._repair:
            self._repair.add(tokens)

    def take(self, tokens: Sequence[int], room: int) -> Edit | None:
        """The tokens from one that the trail has not taken. None while the model is still spelling."""
        if self._options:
            rest, self._options = next(each for each in self._options if each[0] == tokens[0]), ()
            return self._replacing(tokens, rest, room)
        if not self._repair and (token := self._in_own_case(tokens[0])) is not None:
            return self._replacing(tokens, [token], room)
        self.follow(tokens)
        assert self._repair
        value = self._repair.value
        was_omitted = bool(self._omitted) and value.pointer in self._omitted
        if not (repaired := self._repair.finish(room, was_omitted)):
            return None
        edit, trail, self._repair, self._options = repaired.edit, self._trail, None, repaired.options
        action = edit.adjustment and edit.adjustment.action
        if action == "omitted":
            self._omitted.add(value.pointer)
        if action == "rewritten":
            self._rewriting = value.anchor
        elif edit.retraction is Retraction.INVALID or trail.place.mode not in (Mode.VALUE, Mode.STRING):
            self._masked = len(trail.text)  # or the model would choose the same token again
        if edit.retraction is Retraction.RESPELT:
            trail.edited = len(trail.tokens)
        return edit

    def count_held(self) -> int:
        """How many of the answer's last tokens may still change. The others are sent."""
        trail = self._trail
        if not self.is_busy:
            first = first_changeable(trail.place, self.open_value(), trail.text)
            trail.sent = len(trail.tokens) if first == len(trail.text) else max(trail.sent, trail.index_at(first))
        return len(trail.tokens) - trail.sent + (len(self._repair.tokens) if self._repair else 0)

    def _replacing(self, tokens: Sequence[int], others: Sequence[int], room: int) -> Edit:
        self._trail.accept_all(others)
        meant_bytes = len(self._table.pieces[tokens[0]])
        return Edit(Retraction.RESPELT, len(tokens), others[: len(tokens) + room], len(tokens), others, meant_bytes)

    def _begins_label(self) -> bool:
        value, text = self._trail.place.value, self._trail.text
        if not (value and value.anchor == self._rewriting and value.expected.has_only_labels):
            return False
        return not text[value.anchor :].strip(b" \t\r\n\"'")

    def _in_own_case(self, token: int) -> int | None:
        """The token that begins a label like `token`, which `add_other_cases` has allowed."""
        if not self._begins_label():
            return None
        others = (self._table.by_piece.get(case(self._table.pieces[token]), -1) for case in _CASES)
        with self._trail.trial():
            return next(filter(self._trail.accept, others), None)
