"""One answer in a helper: its matcher takes the chosen tokens, and gives the next draft and masks."""

from collections.abc import Sequence
from itertools import takewhile
from typing import cast

import numpy as np

from bulkhead.errors import GuideError
from bulkhead.guides.helper.closing import Closer
from bulkhead.guides.helper.layout import LayoutGuess, LayoutHabits, expected_ending, expected_text
from bulkhead.guides.helper.messages import ACCEPTED, Advanced, Retraction, Start
from bulkhead.guides.helper.narrowing import Narrowing
from bulkhead.guides.helper.respelling import respelt
from bulkhead.guides.matcher import CompiledGuide, Mask, ParsedMatcher, allow_only, has
from bulkhead.guides.tokens import TokenMasks
from bulkhead.speculation.chain import Draft, DraftBudget, Lookups, propose
from bulkhead_render.inputs import shown
from bulkhead_render.translation.lexer import compact

_FORCED_CHARACTERS = 256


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
        self._lookups = Lookups(table, start.prompt)
        has_json = start.plan.guide.is_json or start.plan.parts
        self._layout = self._draft_layout = LayoutGuess(habits, start.key, start.prefill) if has_json else None
        self._narrowing = Narrowing(table, self._matcher)
        self._steered: list[int] = []
        """The tokens that must come next."""
        self._held = 0
        """How many of the last tokens belong to an open quotation, which may yet be spelt anew."""
        self._respelt: set[tuple[int, bytes]] = set()
        self._depth = 0

        self._tokens = self._take_prefill(start.prefill)
        self._followed = len(self._tokens)
        """How many of `_tokens` the lookups and the layout have seen."""
        self._closer: Closer | None = None
        for token in start.tokens:
            self._insist(token)
        self._tokens += start.tokens
        if start.plan.guide.closes and self._parsed:
            self._closer = Closer(self._parsed, start.max_tokens - len(start.tokens))
        if not start.tokens and not (self._closer and self._closer.can_close()):
            if start.must_close:
                raise GuideError(
                    "on_max_tokens cannot be close: no ending is known for this guide. That takes a schema, a regex, "
                    "a choice list or tools, and no grammar"
                )
            self._closer = None

    def advance(self, tokens: Sequence[int], budget: DraftBudget, hint: Sequence[int] = ()) -> Advanced:
        """Take the chosen tokens. Then fill the masks and give the draft, or validate an answer that is complete."""
        kept, retraction = self._take_all(tokens)
        if kept < len(tokens) and not retraction:  # the next is EOS
            return self._complete()
        retracted = len(tokens) - kept
        if self._parsed and self._parsed.repeated():
            return self._complete(retracted, whole=False)
        if retraction is Retraction.INVALID and (taken_back := self._respell(tokens[kept])) is not None:
            retraction, retracted = Retraction.RESPELT, retracted + taken_back

        mask, self._depth = self._masks[0], 0
        is_forced = self._fill_mask(mask)
        if retraction is Retraction.INVALID:
            self._narrowing.narrow(mask, tokens[kept], is_new_place=kept > 0)
        elif self._parsed and (kept or retraction is Retraction.RESPELT):
            self._narrowing.reset()
        if (retraction or not is_forced) and self._nothing_but_eos(mask):
            if not mask.any():
                raise self._dead_end()
            return self._complete(retracted)

        if self._closer and (retraction is Retraction.NO_ROOM or not self._closer.room):
            retraction = Retraction.NO_ROOM
            if self._steer_to_ending(self._closer):
                return self._complete(retracted)._replace(retraction=retraction)
        draft = self._draft(budget, hint) if budget.length else ACCEPTED.draft
        if not (draft.tokens or retraction or self._held):
            return ACCEPTED
        return Advanced(draft, retracted=retracted, retraction=retraction, held=self._held)

    def _take_all(self, tokens: Sequence[int]) -> tuple[int, Retraction | None]:
        """Up to an EOS, or to a token that the guide refuses. Returns how many it kept, and why it refused the next."""
        kept, retraction = 0, None
        for token in tokens:
            if token in self._table.eos_ids or (retraction := self._take(token)):
                break
            kept += 1
            self._held = self._held + 1 if self._in_quotation() else 0
        self._tokens += tokens[:kept]
        self._steered = [] if retraction else self._steered[kept:]
        if retraction and not self._parsed:
            raise self._broken_mask(tokens[kept])
        return kept, retraction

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
            text = expected_text(self._matcher, self._table, self._draft_layout.fork(), _FORCED_CHARACTERS)
        else:
            text = self._matcher.forced_text()
        return self._table.encode(text[:_FORCED_CHARACTERS]) if text else ()

    def value_ending(self) -> int | None:
        text = self._draft_layout and expected_ending(self._matcher, self._table, self._draft_layout.fork())
        return self._table.encode(text)[0] if text else None

    def allows(self, token: int) -> bool:
        if token in self._table.eos_ids or not has(self._masks[self._depth], token):
            return False
        if self._parsed:
            if self._take(token):
                return False
            self._undo(1)
        return True

    def step(self, token: int) -> None:
        self._insist(token)
        self._depth += 1
        self._fill_mask(self._masks[self._depth])
        if self._draft_layout:
            self._draft_layout.feed(self._table.pieces[token])

    def _fill_mask(self, mask: Mask) -> bool:
        """Returns whether it allows just one forced token."""
        token = self._steered[self._depth] if self._depth < len(self._steered) else self._usual_token()
        if token is None:
            self._matcher.fill_mask(mask)
        else:
            allow_only(mask, token)
        return token is not None

    def _usual_token(self) -> int | None:
        """Forced text gets its usual tokens. A model that wanted other words would split it oddly."""
        text = self._matcher.forced_text()[:_FORCED_CHARACTERS] if self._usual_tokens else ""
        if not text or self._table.begins_a_longer_token(text.encode()):
            return None
        tokens = self._table.encode(text)
        # A word's last token depends on how it goes on: "pos", "itive" but "pos", "it", "ively".
        may_go_on = len(tokens) == 1 and text[-1].isalnum()
        return None if tokens[0] < 0 or may_go_on else tokens[0]

    def _draft(self, budget: DraftBudget, hint: Sequence[int]) -> Draft:
        self._catch_up()
        self._depth, self._draft_layout = 0, self._layout and self._layout.fork()
        draft = propose(budget, self._lookups, hint, self)
        if not self._depth:
            return draft
        self._undo(self._depth)
        # Nothing is chosen after the last token, so it needs no row; the next order finds the end, or the dead end.
        return draft._replace(length=self._depth - 1) if self._nothing_but_eos(self._masks[self._depth]) else draft

    def _in_quotation(self) -> bool:
        return self._sources is not None and self._parsed is not None and self._parsed.in_quotation()

    def _respell(self, refused: int) -> int | None:
        """Steer a quotation to the span that the model meant, if there is one. Returns the tokens taken back."""
        held, place = self._tokens[len(self._tokens) - self._held :], len(self._tokens) - self._held
        if not held or not (found := respelt(self._table, held, refused, self._sources or ())):
            return None
        count, tokens = found
        if (attempt := (place, self._table.join(held[: len(held) - count] + tokens))) in self._respelt:
            return None
        self._respelt.add(attempt)
        self._undo(count)
        accepted = len(list(takewhile(self._matcher.accept, tokens)))
        if accepted:
            self._matcher.rollback(accepted)
        if accepted < len(tokens):  # another keyword forbids it
            for token in held[len(held) - count :]:
                self._insist(token)
            return None
        self._catch_up()
        del self._tokens[len(self._tokens) - count :]
        self._followed = len(self._tokens)
        self._held, self._steered = self._held - count, tokens
        self._layout = self._layout and self._layout.restarted(self._table.join(self._tokens))
        return count

    def _take(self, token: int) -> Retraction | None:
        if not self._matcher.accept(token):
            return Retraction.INVALID
        if self._closer and not self._closer.accept(token):
            self._matcher.rollback(1)
            return Retraction.NO_ROOM
        return None

    def _insist(self, token: int) -> None:
        if self._take(token):
            raise self._broken_mask(token)

    def _undo(self, count: int) -> None:
        if count:
            self._matcher.rollback(count)
        if count and self._closer:
            self._closer.rollback(count)

    def _catch_up(self) -> None:
        """Only drafts need the lookups and the layout, so those follow the answer only when it is time to draft."""
        tokens, self._followed = self._tokens[self._followed :], len(self._tokens)
        self._lookups.extend(tokens)
        if self._layout:
            self._layout.feed(self._table.join(tokens))

    def _take_prefill(self, prefill: str) -> list[int]:
        """Whatever its layout. Only a space at its end counts, since that ends a number."""
        text = compact(prefill)
        tokens = self._table.split((text + " " if prefill[-1:].isspace() and text[-1:].isalnum() else text).encode())
        for index, token in enumerate(tokens):
            if not self._matcher.accept(token):
                read = self._table.join(tokens[: index + 1])[-60:].decode(errors="replace")
                raise GuideError(f"no answer to the schema begins with the prefill, which breaks it at {shown(read)}")
        return tokens

    def _complete(self, retracted: int = 0, whole: bool = True) -> Advanced:
        self._guide.validate(self._tokens, self._sources, whole)
        return Advanced(complete=True, retracted=retracted)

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
        return shown(self._table.join(self._tokens[-8:]).decode(errors="replace"))
