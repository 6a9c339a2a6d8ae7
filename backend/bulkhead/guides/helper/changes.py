"""The ways to put a scalar that the model spelt in its own way into the answer, as texts that the guide takes.

Texts are whole answers, with one character for each byte.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bulkhead.guides.helper.trail import Trail
from bulkhead.guides.places.cursor import CLOSING_BRACKETS, SPACE, Place, Value, tags_of
from bulkhead.guides.places.outline import as_bytes
from bulkhead.guides.values.conversion import NULL, Reading, conversions, cut, means_nothing, rounded
from bulkhead.guides.values.evidence import Evidence
from bulkhead.guides.values.spelling import Spelling, literal
from bulkhead.protocol.adjustments import Action


class Change(NamedTuple):
    answer: str
    """For the client."""
    context: str
    """For the model, which keeps its own spelling and so goes on as it would have without a guide."""
    action: Action | None


class Changes:
    def __init__(self, trail: Trail, place: Place, value: Value, text: str, spelling: Spelling, is_over: bool) -> None:
        """`trail` ends where the answer has been sent. `text` is the model's, which `is_over` if it chose EOS."""
        self._trail, self._place, self._value, self._spelling, self._is_over = trail, place, value, spelling, is_over
        self._text, self._sent = text, text[: len(trail.text)]
        self._before, self._following = text[: spelling.start], text[spelling.end :]
        self._own = text[: spelling.end] + (spelling.missing or "")
        tags = tags_of(place)
        self._closing_tag = as_bytes(tags.padding + tags.value_close) if tags else ""

    def as_written(self) -> list[Change]:
        """Where only what follows the scalar was refused."""
        is_whole = self._spelling.missing is None
        return self._first([self._text[self._spelling.start : self._spelling.end]] if is_whole else [], None)

    def others(self, evidence: Evidence, was_omitted: bool) -> Iterator[list[Change]]:
        """The best first. Each list is empty, or has one change, or has readings for the model to choose from."""
        spelling, written, expected = self._spelling, self._spelling.scalar, self._value.expected
        if spelling.missing is None:
            is_mended = spelling.repaired not in ("", self._text[spelling.start : spelling.end])
            yield self._first([spelling.repaired] if is_mended else [], "converted")
            for readings in conversions(written, expected, evidence):
                yield [change for reading in readings for change in self._with(reading, "converted")]
        elif expected.is_text and spelling.repaired and not self._is_over:
            yield self._going_on_in_the_string()
        if expected.is_nullable:
            yield self._with([NULL], "converted" if means_nothing(written) else "nulled")
        if expected.is_optional:
            yield self._without_the_member(was_omitted)
        if spelling.missing is None:
            yield self._with(rounded(written, expected, evidence), "rounded")
        yield self._with(cut(written, expected), "cut")

    def _with(self, reading: Reading, action: Action) -> list[Change]:
        texts = [literal(scalar, self._place) for scalar in reading]
        if not self._place.notation and self._text.startswith(" ", self._spelling.start):  # a choice may need it
            texts = [*(" " + text for text in texts), *texts]
        return self._first(texts, action)

    def _first(self, scalars: Sequence[str], action: Action | None) -> list[Change]:
        """With the first of them that the guide takes."""
        for scalar in scalars:
            with self._trail.trial():
                if not self._go_to(answer := self._before + scalar):
                    continue
                value = self._trail.place.value
                rest = self._rest(has_quotes=bool(value and value.closing and not self._closing_tag))
            if rest is not None:
                return [Change(answer + rest, self._own + rest, action)]
        return []

    def _going_on_in_the_string(self) -> list[Change]:
        answer = self._before + self._spelling.repaired.removesuffix('"')
        with self._trail.trial():
            return [Change(answer, self._text, "converted")] if self._go_to(answer) else []

    def _without_the_member(self, was_omitted: bool) -> list[Change]:
        frame = self._value.frame
        assert frame
        with self._trail.trial():
            if not self._go_to(answer := self._text[: frame.member_start]):
                return []
            if self._closing_tag:
                return [] if was_omitted else [Change(answer, self._own + self._closing_tag, "omitted")]
            closing = CLOSING_BRACKETS[frame.bracket]
            if was_omitted:  # the model has nothing else to say, and the grammar would go on offering this member
                rest = closing if self._trail.allows(closing) else None
            elif not frame.is_first:
                rest = self._rest(has_quotes=False)
            elif self._wants_to_end() and self._trail.allows(closing):
                rest = closing
            else:
                return [Change(answer, self._own + ",", "omitted")]  # the answer has nothing to put that comma after
        return [] if rest is None else [Change(answer + rest, self._own + rest, "omitted")]

    def _rest(self, has_quotes: bool) -> str | None:
        """What the guide takes of the text after the scalar, or a mark in its place. None if the scalar cannot end.

        Refused its comma or its brace, the model would go on with a scalar that has no quotes to end it.
        """
        trail, frame, following = self._trail, self._value.frame, self._following
        if not frame:
            return "" if has_quotes or trail.can_end() else None
        marks = [self._closing_tag] if self._closing_tag else [",", CLOSING_BRACKETS[frame.bracket]]
        if not (marks := list(filter(trail.allows, marks))):
            return None
        if following and trail.allows(following):
            return following
        with trail.trial():
            taken = next((at for at, character in enumerate(following) if not trail.takes(character)), 0)
        if following[:taken].strip(SPACE) and not self._closing_tag:
            return following[:taken]
        if has_quotes:
            return "," if marks == [","] else ""
        return marks[-1] if self._wants_to_end() else marks[0]

    def _wants_to_end(self) -> bool:
        return self._is_over or self._following.lstrip(" \t").startswith(("}", "]", ")", "\r", "\n"))

    def _go_to(self, answer: str) -> bool:
        return answer.startswith(self._sent) and self._trail.takes(answer[len(self._sent) :])
