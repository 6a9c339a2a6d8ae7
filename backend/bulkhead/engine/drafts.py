"""The engine's side of drafting: who gets which budget, and keeping the draft model in step."""

import logging
from collections.abc import Hashable, Mapping, Sequence

from bulkhead.config.settings import Settings
from bulkhead.engine.generation import Generation
from bulkhead.model.batch import Span
from bulkhead.model.runner import Capacity, DeviceLostError, Runner
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.speculation import model
from bulkhead.speculation.chain import NO_DRAFT, Draft, DraftBudget, propose
from bulkhead.speculation.policy import DraftPolicy
from bulkhead.speculation.throttle import DraftThrottle

log = logging.getLogger(__name__)

_SHARE_MEMORY = 32
_LOOK_UPS = 12
"""Where steps overlap, about how many sequences without a draft look for one in a step. Looking costs host time."""
_NO_GUESSES = Draft()


class Drafter:
    def __init__(self, settings: Settings, capacity: Capacity, draft_runner: Runner | None) -> None:
        self.drafted = 0
        self.accepted = 0
        self.lookahead = model.MAX_GUESSES + 1 if draft_runner else 0
        proposers = [*settings.proposers, *(["model"] if draft_runner else [])]
        self._policy = DraftPolicy(proposers, settings.max_draft_tokens, capacity.free_rows)
        self.throttle = DraftThrottle()
        self._capacity = capacity
        self._draft_runner = draft_runner
        self._drafting_share = 0.0
        """How many of the recent tokens were followed by a draft."""
        self._budgets: dict[Hashable, DraftBudget] = {}
        self.plan_step(1)

    def plan_step(self, running: int) -> None:
        """Sets `awaits_drafts` and the budgets.

        A draft needs the last token, so the device idles while the host waits for it. Otherwise the draft comes a step
        late, which costs each draft that step. The wait grows with the batch, so it pays only while rows are free.
        """
        free_rows = self._capacity.free_rows
        self.awaits_drafts = (
            not self._capacity.asynchronous
            or self._draft_runner is not None
            or self._drafting_share * free_rows > free_rows / 8 + running
        )
        self._running = max(1, running)
        self._look_up_period = 1 if self.awaits_drafts else 1 + running // _LOOK_UPS
        self._budgets.clear()

    def budget(self, generation: Generation) -> DraftBudget:
        if generation.matcher and not self.awaits_drafts and not self.throttle.allows(generation.arrival):
            return NO_DRAFT
        group, looks_up = key = generation.draft_group, self._looks_up(generation)
        if (budget := self._budgets.get(key)) is None:
            budget = self._policy.budget(group, self._running, self._capacity.context, late=not self.awaits_drafts)
            budget = self._budgets[key] = budget._replace(looks_up=looks_up)
        room = generation.room
        return budget if room > budget.length else budget._replace(length=min(budget.length, room - 1))

    def _looks_up(self, generation: Generation) -> bool:
        return generation.guessed_right or not (len(generation.tokens) + generation.arrival) % self._look_up_period

    def adopt(self, generation: Generation, draft: Draft) -> None:
        generation.guesses, generation.draft = draft, list(draft.tokens[: draft.length])
        self._drafting_share += (bool(draft.length) - self._drafting_share) / _SHARE_MEMORY

    def draft_unguided(self, generation: Generation, hint: Sequence[int]) -> None:
        if hint or (self._looks_up(generation) and "ngram-1" in self.budget(generation).rates):
            generation.lookups.extend(generation.tokens[generation.looked_up :])
            generation.looked_up = len(generation.tokens)
            self.adopt(generation, propose(self.budget(generation), generation.lookups, hint))
        elif generation.draft:
            generation.draft = []

    def score(self, generation: Generation, span: Span, chosen: list[int]) -> None:
        """What is left of a draft that was right so far stays, until a newer one comes."""
        self.drafted += span.sampled - 1
        self.accepted += len(chosen) - 1
        generation.guessed_right = False
        if generation.guesses.tokens:
            self._policy.score(generation.draft_group, generation.guesses, chosen)
            generation.guessed_right = generation.guesses.tokens[0] == chosen[0]
            generation.guesses = _NO_GUESSES
        if draft := generation.draft:
            generation.draft = draft[len(chosen) :] if draft[: len(chosen)] == chosen else []

    def copy_block(self, source: int, target: int) -> None:
        if self._draft_runner:
            self._draft_runner.copy_block(source, target)

    def hints(self, ran: Mapping[Generation, Span]) -> dict[Generation, list[int]]:
        """The draft model's guesses. It first catches up on what the target computed, since both share the blocks."""
        if not self._draft_runner:
            return {}
        spans, lengths = {}, {}
        for generation, span in ran.items():
            end = len(generation.tokens) if span.sampled else span.start + len(span.tokens)
            goes_on = (
                span.sampled and generation.room > 1 and not generation.done and end <= len(span.blocks) * BLOCK_SIZE
            )
            end -= bool(span.sampled and not goes_on)
            spans[generation] = Span(generation.tokens[span.start : end], span.start, span.blocks, int(goes_on))
            lengths[generation] = self._guesses_worth_making(self.budget(generation))
        try:
            return model.guess(self._draft_runner, spans, lengths)
        except DeviceLostError:
            raise
        except Exception:
            log.exception("The draft model failed; this step goes without its guesses")
            return {}

    @staticmethod
    def _guesses_worth_making(budget: DraftBudget) -> int:
        """A guess costs a pass of the draft model, taken to be a third of the target's."""
        rate, worth = budget.rates.get("model", 0), max(budget.threshold, 1 / 3)
        return min(budget.length, sum(rate**depth >= worth for depth in range(1, model.MAX_GUESSES + 1)))
