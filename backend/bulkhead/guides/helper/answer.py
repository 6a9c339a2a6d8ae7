"""One answer in a helper: its matcher takes the chosen tokens, and gives the next draft and masks."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from bulkhead.errors import GuideError
from bulkhead.guides.helper.closing import Closer
from bulkhead.guides.helper.keys import KeyGuess, ListedKeys
from bulkhead.guides.helper.layout import LayoutGuess, LayoutHabits, expected_ending, expected_text
from bulkhead.guides.helper.messages import ACCEPTED, Advanced, Edit, Progress, Retraction, Start
from bulkhead.guides.helper.narrowing import Narrowing
from bulkhead.guides.helper.scalars import Scalars
from bulkhead.guides.helper.trail import Trail
from bulkhead.guides.matcher import CompiledGuide, Mask, ParsedMatcher, allow_only, has
from bulkhead.guides.tokens import TokenMasks
from bulkhead.guides.values.evidence import Evidence
from bulkhead.speculation.chain import Draft, DraftBudget, Hint, Lookups, propose
from bulkhead_render.inputs import shown
from bulkhead_render.translation.lexer import compact

_FORCED_CHARACTERS = 256
_MOST_BLANK_TOKENS = 6


class GuidedAnswer:
    """`advance` is its entry. The other public methods let `speculation.chain.propose` walk a draft through it."""

    def __init__(
        self, table: TokenMasks, guide: CompiledGuide, start: Start, masks: np.ndarray, habits: LayoutHabits
    ) -> None:
        self._table = table
        self._guide = guide
        self._masks = masks
        self._sources = start.sources
        self._usual_tokens = not start.has_bans
        self._matcher = guide.matcher(start.sources)
        self._parsed = cast(ParsedMatcher, self._matcher) if start.plan.needs_parser else None
        """The same matcher, if it can refuse a token that its mask allowed."""
        self._trail = Trail(table, self._matcher, guide.cursor, start.plan.special_ids)
        self._lookups = Lookups(table, start.prompt, start.earlier)
        self._unseen = list(start.progress.tokens)
        """The tokens that the lookups have not been given."""
        has_json = start.plan.guide.is_json or start.plan.parts
        self._layout = self._draft_layout = LayoutGuess(habits, start.key, start.prefill) if has_json else None
        # The users of one API key share a guide for tools, and must not learn each other's keys from its speed.
        self._key_guess = KeyGuess(habits.keys, start.key) if start.plan.guide.is_json else None
        self._listed_keys = ListedKeys(table, self._trail, start.plan.guide, can_steer=not start.has_bans)
        self._narrowing = Narrowing(table, self._matcher)
        self._steered: list[int] = []
        """The tokens that must come next."""
        self._depth = 0
        self._room = start.max_tokens - len(start.progress.tokens) - start.progress.surplus

        self._take_prefill(start.prefill)
        self._laid_out = len(self._trail.tokens)
        """How many of the trail's tokens the layout has seen."""
        evidence = Evidence(
            start.locale, lambda: table.join(start.prompt).decode(errors="replace"), start.sources or ()
        )
        self._scalars = Scalars(table, self._trail, start.plan, evidence, start.favoured)
        self._replay(start.progress)
        self._closer = Closer(self._parsed, self._room) if start.plan.guide.closes and self._parsed else None
        if not start.progress.tokens and not (self._closer and self._closer.can_close()):
            if start.must_close:
                raise GuideError(
                    "on_max_tokens cannot be close: no ending is known for this guide. That takes a schema, a regex, "
                    "a choice list or tools, and no grammar"
                )
            self._closer = None

    def advance(self, tokens: Sequence[int], budget: DraftBudget, hint: Hint = ()) -> Advanced:
        """Take the chosen tokens. Then fill the masks and give the draft, or validate an answer that is complete."""
        self._room -= len(tokens)
        self._unseen += tokens
        kept, retraction = self._take_all(tokens)
        rest, edit, refused = tokens[kept:], None, None
        if self._parsed and self._parsed.repeated():
            return self._complete(Edit.retracting(len(rest), Retraction.INVALID), whole=False)
        if rest and retraction is None:  # the next is EOS
            return self._complete(None)
        if retraction is Retraction.INVALID and self._scalars.wants(rest[0]):
            edit = self._spell(rest)
        elif retraction is Retraction.INVALID and self._listed_keys.is_open:
            edit, self._steered = Edit.retracting(len(rest), retraction), self._listed_keys.instead(rest[0])
        elif retraction:
            if not self._parsed:
                raise self._broken_mask(rest[0])
            edit, refused = (
                Edit.retracting(len(rest), retraction),
                rest[0] if retraction is Retraction.INVALID else None,
            )
        if edit:
            self._room += edit.retracted - len(edit.inserted)
        if self._scalars.is_busy:
            self._scalars.fill_mask(self._masks[0])
            return Advanced(edit=edit, held=self._scalars.count_held())

        if edit and edit.retraction is Retraction.RESPELT and self._closer and not self._closer.fits():
            return self._close_at_once(edit, self._closer)

        mask, self._depth = self._masks[0], 0
        is_forced = self._fill_mask(mask)
        if refused is not None:
            self._narrowing.narrow(mask, refused, is_new_place=kept > 0)
        elif self._parsed and tokens:
            self._narrowing.reset()
        if (edit or not is_forced) and self._nothing_but_eos(mask):
            if not mask.any():
                raise self._dead_end()
            return self._complete(edit)
        if edit and edit.retraction is Retraction.RESPELT and self._has_ended():
            return self._complete(edit)

        if self._closer and (retraction is Retraction.NO_ROOM or not self._room):
            edit = edit or Edit.retracting(0, Retraction.NO_ROOM)
            if self._steer_to_ending(self._closer):
                return self._complete(edit)
        held = self._scalars.count_held() if self._room else 0
        draft = self._draft(budget, hint if not edit else ()) if budget.length else ACCEPTED.draft
        return Advanced(draft, edit=edit, held=held) if draft.tokens or edit or held else ACCEPTED

    def _take_all(self, tokens: Sequence[int]) -> tuple[int, Retraction | None]:
        """Up to the answer's EOS, or to a token that the trail does not take. Returns how many it kept, and why."""
        scalars = self._scalars
        for kept, token in enumerate(tokens):
            if scalars.is_busy or scalars.misreads(token):
                retraction: Retraction | None = Retraction.INVALID
            elif token not in self._table.eos_ids:
                retraction = self._take(token)
            elif scalars.open_value() and not self._trail.can_end():
                retraction = Retraction.INVALID
            else:
                return kept, None
            if retraction:
                self._steered = []
                return kept, retraction
        self._steered = self._steered[len(tokens) :]
        return len(tokens), None

    def _spell(self, tokens: Sequence[int]) -> Edit | None:
        """Give `Scalars` the tokens that leave the guide."""
        closer = self._closer
        edit = self._scalars.take(tokens, self._room)
        if closer:
            closer.skip(len(tokens))
        if closer and edit:
            closer.rollback(edit.retracted)
            closer.skip(len(edit.inserted))
        return edit

    def _has_ended(self) -> bool:
        """After a repair of a scalar that is the whole answer, what the model goes on to say is no part of it."""
        return not self._trail.place.frame and self._guide.is_one_value and self._trail.can_end()

    def _close_at_once(self, edit: Edit, closer: Closer) -> Advanced:
        """The model has spent the ending's room on its own spelling. So the ending is written without it."""
        if (ending := closer.ending()) is None or self._trail.accept_all(ending) < len(ending):
            raise self._dead_end()
        return self._complete(edit._replace(retraction=Retraction.NO_ROOM, written=[*edit.written, *ending]))

    def _steer_to_ending(self, closer: Closer) -> bool:
        """Allow only the next token of a shortest ending. Returns whether the answer can end where it is."""
        ending = closer.ending()
        if ending is None:
            self._closer = None  # it would refuse every token, so the answer goes on until it is cut
        elif ending:
            self._steered = ending[:1]
            allow_only(self._masks[0], ending[0])
        return ending == []

    def forced(self) -> Sequence[int]:
        if steered := self._steered[self._depth :]:
            return steered
        if self._draft_layout:
            text = expected_text(self._trail, self._table, self._draft_layout.fork(), _FORCED_CHARACTERS)
        else:
            text = self._matcher.forced_text()
        return self._table.encode(text[:_FORCED_CHARACTERS]) if text else ()

    def habit(self) -> int | None:
        return self._key_guess.guess(self._trail.place) if self._key_guess else None

    def value_ending(self) -> int | None:
        text = self._draft_layout and expected_ending(self._trail, self._table, self._draft_layout.fork())
        return self._table.encode(text)[0] if text else None

    def allows(self, token: int) -> bool:
        if token in self._table.eos_ids or not has(self._masks[self._depth], token):
            return False
        if self._scalars.misreads(token):
            return False
        if self._closer:
            is_taken = not self._take(token)
            self._undo(1 if is_taken else 0)
        elif is_taken := self._matcher.accept(token):
            self._matcher.rollback(1)
        return is_taken

    def step(self, token: int) -> None:
        if self._take(token):
            raise self._broken_mask(token)
        self._depth += 1
        self._fill_mask(self._masks[self._depth])
        if self._draft_layout:
            self._draft_layout.feed(self._table.pieces[token])

    def _fill_mask(self, mask: Mask) -> bool:
        """Returns whether it allows just one forced token."""
        if self._depth < len(self._steered):
            allow_only(mask, self._steered[self._depth])
            return True
        if not (self._scalars.fill_mask(mask) or self._listed_keys.fill_mask(mask)):
            if (token := self._usual_token()) is not None:
                allow_only(mask, token)
                return True
            self._matcher.fill_mask(mask)
            self._scalars.add_other_cases(mask)
        if self._is_stalling() and (others := mask & ~self._table.blank_mask).any():
            mask[:] = others
        return False

    def _is_stalling(self) -> bool:
        """A model that is refused what it wants to say takes a space instead, and would do so 64 times in each gap."""
        table, last = self._table, self._trail.tokens[-_MOST_BLANK_TOKENS:]
        if len(last) < _MOST_BLANK_TOKENS or not all(table.pieces[token].isspace() for token in reversed(last)):
            return False
        return table.has_indents and self._trail.place.is_in_gap

    def _usual_token(self) -> int | None:
        """Forced text gets its usual tokens. A model that wanted other words would split it oddly."""
        text = self._matcher.forced_text()[:_FORCED_CHARACTERS] if self._usual_tokens else ""
        if not text or self._table.begins_a_longer_token(text.encode()):
            return None
        tokens = self._table.encode(text)
        # A word's last token depends on how it goes on: "pos", "itive" but "pos", "it", "ively".
        may_go_on = len(tokens) == 1 and text[-1].isalnum()
        return None if tokens[0] < 0 or may_go_on else tokens[0]

    def _draft(self, budget: DraftBudget, hint: Hint) -> Draft:
        self._catch_up()
        draft = propose(budget._replace(length=min(budget.length, self._room - 1)), self._lookups, hint, self)
        if not self._depth:
            return draft
        self._undo(self._depth)
        # Nothing is chosen after the last token, so it needs no row; the next order finds the end, or the dead end.
        return draft._replace(length=self._depth - 1) if self._nothing_but_eos(self._masks[self._depth]) else draft

    def _take(self, token: int) -> Retraction | None:
        if not self._trail.accept(token):
            return Retraction.INVALID
        if self._closer and not self._closer.accept(token):
            self._trail.rollback(1)
            return Retraction.NO_ROOM
        return None

    def _undo(self, count: int) -> None:
        self._trail.rollback(count)
        if self._closer:
            self._closer.rollback(count)

    def _catch_up(self) -> None:
        """Only drafts need the lookups and the layout, so those follow the answer only when it is time to draft."""
        self._lookups.extend(self._unseen)
        self._unseen = []
        if self._layout:
            tokens, sent = self._trail.tokens, self._trail.sent
            self._layout.feed(self._table.join(tokens[self._laid_out : sent]))
            if self._key_guess:
                for index in range(self._laid_out, sent):
                    self._key_guess.learn(self._trail.place_before(index), tokens[index])
            self._laid_out, self._draft_layout = sent, self._layout.fork()
            self._draft_layout.feed(self._table.join(tokens[sent:]))

    def _take_prefill(self, prefill: str) -> None:
        """Whatever its layout. Only a space at its end counts, since that ends a number."""
        text = compact(prefill)
        tokens = self._table.split((text + " " if prefill[-1:].isspace() and text[-1:].isalnum() else text).encode())
        if (count := self._trail.accept_all(tokens)) < len(tokens):
            read = self._table.join(tokens[: count + 1])[-60:].decode(errors="replace")
            raise GuideError(f"no answer to the schema begins with the prefill, which breaks it at {shown(read)}")

    def _replay(self, progress: Progress) -> None:
        """After a move to another helper. The tokens from one that the trail refuses were a repair under way."""
        scalars, tokens, prefilled = self._scalars, progress.tokens, len(self._trail.tokens)
        self._trail.sent, self._trail.edited = prefilled + len(tokens) - progress.held, prefilled + progress.edited
        if rest := tokens[self._trail.accept_all(tokens) :]:
            scalars.follow(rest)
            if not scalars.is_busy:
                raise self._broken_mask(rest[0])

    def _complete(self, edit: Edit | None, whole: bool = True) -> Advanced:
        self._guide.validate(self._trail.tokens, self._sources, whole)
        return Advanced(complete=True, edit=edit)

    def _nothing_but_eos(self, mask: Mask) -> bool:
        eos_ids = self._table.eos_ids
        if np.count_nonzero(mask) > len(eos_ids):
            return False
        allowed = sum(word.bit_count() for word in mask[mask != 0].view(np.uint32).tolist())
        return allowed == len([token for token in eos_ids if has(mask, token)])

    def _broken_mask(self, token: int) -> GuideError:
        return GuideError(f"the guide refused token {token} after {self._tail()}, though its mask allowed it")

    def _dead_end(self) -> GuideError:
        return GuideError(f"no token can continue the answer after {self._tail()}: the guide has a dead end")

    def _tail(self) -> str:
        return shown(self._table.join(self._trail.tokens[-8:]).decode(errors="replace"))
