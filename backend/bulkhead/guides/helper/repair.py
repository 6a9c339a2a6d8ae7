"""One scalar, from the token that the guide refused to the edit that puts it into the answer."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from bulkhead.guides.helper.changes import Change, Changes
from bulkhead.guides.helper.messages import Edit, Retraction
from bulkhead.guides.helper.trail import Trail
from bulkhead.guides.places.cursor import Value
from bulkhead.guides.tokens import TokenMasks
from bulkhead.guides.values.evidence import Evidence
from bulkhead.guides.values.spelling import Spelling, SpellingReader, Unread
from bulkhead.protocol.adjustments import Adjustment

BUDGET = 64
"""How many tokens a model may write from the first that its guide refuses."""
TEXT_BUDGET = 1024
"""The same in a string of free text, whose only faults are quotes, backslashes and line breaks."""


class Repaired(NamedTuple):
    edit: Edit
    options: Sequence[Sequence[int]] = ()
    """The ways to go on, if the model must choose between readings."""


class Repair:
    """Texts are the whole answer, with one character for each byte."""

    def __init__(self, table: TokenMasks, trail: Trail, value: Value, evidence: Evidence, is_misread: bool) -> None:
        """A scalar that `is_misread` would be taken as it is, but for another value."""
        self.tokens: list[int] = []
        """What the model has written since the trail stopped."""
        self.value = value
        self._table, self._trail, self._evidence, self._is_misread = table, trail, evidence, is_misread
        self._place = trail.place._replace(frame=value.frame)
        self._text = trail.text.decode("latin-1")
        self._unsent = trail.tokens[trail.sent :]
        first_own = max(trail.sent, trail.edited)
        self._own = trail.tokens[first_own:]
        """The last of `_unsent`, which are in the model's context too."""
        self._own_offsets = [trail.offset_of(index) for index in range(first_own, len(trail.tokens) + 1)]
        self._reader = SpellingReader(self._place, value, trail.offset_of(trail.sent), evidence, is_misread)

    def add(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self._text += self._table.join(token for token in tokens if token not in self._table.eos_ids).decode("latin-1")

    def finish(self, room: int, was_omitted: bool) -> Repaired | None:
        """Moves the trail. None while the model is still spelling, for which it has `room`."""
        value, last = self.value, self.tokens[-1]
        is_free = value.expected.is_text and value.expected.max_length is None and value.closing == '"'
        is_spent = room <= 0 or len(self.tokens) >= (TEXT_BUDGET if is_free else BUDGET)
        is_over = last in self._table.eos_ids or (last in self._table.specials and value.closing == '"')
        spelling = self._reader.read(self._text, is_over, is_spent)
        if spelling is Unread.NEEDS_MORE:
            return None
        if isinstance(spelling, Unread):
            return Repaired(Edit.retracting(len(self.tokens), Retraction.INVALID))

        self._trail.rollback(len(self._unsent))
        changes = Changes(self._trail, self._place, value, self._text, spelling, is_over)
        if not self._is_misread and (repaired := self._made(changes.as_written(), spelling, room)):
            return repaired
        attempts = (self._made(each, spelling, room) for each in changes.others(self._evidence, was_omitted))
        return next(filter(None, attempts), None) or self._rewriting(spelling)

    def _made(self, changes: list[Change], spelling: Spelling, room: int) -> Repaired | None:
        """Of several readings, only their common start is written, and into the context too."""
        if not changes:
            return None
        trail, start, own_start = self._trail, len(self._trail.text), self._own_offsets[0]
        if len(changes) > 1:
            changes = [Change(each.answer, each.answer, "chosen") for each in changes]
        if not all(each.context.startswith(self._text[:own_start]) for each in changes):
            return None
        old_answer, old_context = self._unsent + self.tokens, self._own + self.tokens
        answers = [self._spliced(old_answer, each.answer[start:]) for each in changes]
        contexts = [self._spliced(old_context, each.context[own_start:]) for each in changes]
        answer, context, action = _common_start(answers), _common_start(contexts), changes[0].action
        options = [each[len(answer) :] for each in answers] if len(changes) > 1 else []
        if options and not (all(options) and len(context) < len(old_context) + room):  # the model could not choose
            return None

        trail.accept_all(answer)
        kept, kept_context = len(_common_start([old_answer, answer])), len(_common_start([old_context, context]))
        meant_bytes = spelling.end - start - len(self._table.join(answer[:kept]))
        edit = Edit(
            Retraction.RESPELT,
            retracted=len(old_context) - kept_context,
            inserted=context[kept_context : len(old_context) + room],
            replaced=len(old_answer) - kept,
            written=answer[kept:],
            meant_bytes=0 if action == "omitted" else max(0, meant_bytes),
            adjustment=action and Adjustment(self.value.pointer, spelling.scalar.text, action),
        )
        return Repaired(edit, options)

    def _spliced(self, tokens: list[int], text: str) -> list[int]:
        """`text`, in as many of `tokens` as begin it."""
        count = offset = 0
        for token in tokens:
            piece = self._table.pieces[token].decode("latin-1")
            if token in self._table.eos_ids or not text.startswith(piece, offset):
                break
            count, offset = count + 1, offset + len(piece)
        return tokens[:count] + self._trail.encode(text[offset:])

    def _rewriting(self, spelling: Spelling) -> Repaired:
        """Back to the scalar's first token, unless that has earlier text too or has been sent."""
        spans = pairwise(self._own_offsets)
        count = sum(1 for start, end in spans if start >= self.value.anchor and end > spelling.start)
        self._trail.accept_all(self._unsent[: len(self._unsent) - count])
        adjustment = Adjustment(self.value.pointer, spelling.scalar.text, "rewritten")
        return Repaired(Edit.retracting(count + len(self.tokens), Retraction.INVALID)._replace(adjustment=adjustment))


def _common_start(lists: Sequence[Sequence[int]]) -> list[int]:
    return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*lists, strict=False))]
