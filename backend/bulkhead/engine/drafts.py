"""The engine's side of drafting: who gets which budget, and keeping the draft model in step."""

import logging
from collections.abc import Mapping, Sequence

from bulkhead.config.settings import Settings
from bulkhead.engine.generation import Generation
from bulkhead.model.batch import Span
from bulkhead.model.runner import Capacity, DeviceLostError, Runner
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.speculation import model
from bulkhead.speculation.chain import NO_DRAFT, Draft, DraftBudget, propose
from bulkhead.speculation.policy import DraftPolicy

log = logging.getLogger(__name__)


class Drafter:
    def __init__(self, settings: Settings, capacity: Capacity, draft_runner: Runner | None) -> None:
        self.drafted = 0
        self.accepted = 0
        self.lookahead = model.MAX_GUESSES + 1 if draft_runner else 0
        proposers = [*settings.proposers, *(["model"] if draft_runner else [])]
        self._policy = DraftPolicy(proposers, settings.max_draft_tokens, capacity.free_rows)
        self._capacity = capacity
        self._draft_runner = draft_runner

    def budget(self, generation: Generation, running: int) -> DraftBudget:
        # A busy GPU gains more from running while the masks are filled than from waiting for drafts.
        if self._capacity.asynchronous and running > self._capacity.free_rows // 2:
            return NO_DRAFT
        return self._policy.budget(_group(generation), running, generation.room)

    def adopt(self, generation: Generation, draft: Draft) -> None:
        generation.guesses, generation.draft = draft, list(draft.tokens[: draft.length])

    def draft_unguided(self, generation: Generation, chosen: Sequence[int], hint: Sequence[int], running: int) -> None:
        generation.lookups.extend(chosen)
        self.adopt(generation, propose(self.budget(generation, running), generation.lookups, hint))

    def score(self, generation: Generation, span: Span, chosen: Sequence[int]) -> None:
        self.drafted += span.sampled - 1
        self.accepted += len(chosen) - 1
        if generation.guesses.tokens:
            self._policy.score(_group(generation), generation.guesses, chosen)
        self.adopt(generation, Draft())

    def copy_block(self, source: int, target: int) -> None:
        if self._draft_runner:
            self._draft_runner.copy_block(source, target)

    def hints(self, ran: Mapping[Generation, Span], running: int) -> dict[Generation, list[int]]:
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
            lengths[generation] = self._guesses_worth_making(self.budget(generation, running))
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


def _group(generation: Generation) -> tuple[bool, bool]:
    return generation.request.guide is not None, generation.params.temperature == 0
