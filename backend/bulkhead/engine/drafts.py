"""The engine's side of drafting: who gets which budget, and keeping the draft model in step."""

import logging
from collections.abc import Hashable, Mapping

import numpy as np

from bulkhead.config.settings import Settings
from bulkhead.engine.generation import Generation
from bulkhead.engine.slots import Bools, Slots
from bulkhead.model.batch import Features, Ints, Span, ranges
from bulkhead.model.runner import Capacity, DeviceLostError, Runner
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.speculation import model, suffix
from bulkhead.speculation.chain import NO_DRAFT, Draft, DraftBudget, Hint, propose
from bulkhead.speculation.policy import DraftPolicy
from bulkhead.speculation.throttle import DraftThrottle

log = logging.getLogger(__name__)

_SHARE_MEMORY = 32
_FEWEST_LOOK_UPS, _MOST_LOOK_UPS = 3, 32
"""Where steps overlap, how many sequences without a draft look for one in a step: more, the more often it pays."""


class Drafter:
    def __init__(
        self,
        settings: Settings,
        capacity: Capacity,
        slots: Slots,
        generations: Mapping[int, Generation],
        draft_runner: Runner | None,
    ) -> None:
        """`generations` are by slot."""
        self.drafted = 0
        self.accepted = 0
        self.runner = draft_runner
        self.lookahead = settings.max_guesses + 1 if draft_runner else 0
        self._max_guesses = settings.max_guesses
        self.throttle = DraftThrottle()
        proposers: list[str] = [*settings.proposers] if capacity.drafts_are_cheap or draft_runner else []
        if draft_runner:
            proposers.append("model")
        self._policy = DraftPolicy(proposers, settings.max_draft_tokens, capacity.free_rows)
        remembers = "suffix" in proposers and settings.enable_prefix_caching
        self._earlier = suffix.EarlierAnswers() if remembers else None
        self._capacity = capacity
        self._slots = slots
        self._generations = generations
        self._arrivals = np.zeros(slots.size, np.int64)
        self._guessed_right = np.zeros(slots.size, np.bool_)
        self._has_guesses = np.zeros(slots.size, np.bool_)
        self._guesses: dict[int, Draft] = {}
        """By slot: the last draft, with its guess that was too unlikely to run, until it has been scored."""
        self._drafting_share = 0.0
        """How many of the recent tokens were followed by a draft."""
        self._budgets: dict[Hashable, DraftBudget] = {}
        self.adapt(running=1)

    def add(self, generation: Generation) -> None:
        slot = generation.sequence.slot
        self._arrivals[slot], self._guessed_right[slot] = generation.sequence.arrival, False
        self._has_guesses[slot] = False
        if self._earlier and (drafts_from := generation.matcher or generation.lookups):
            drafts_from.earlier = self._earlier.of(_scope(generation))

    def remember(self, generation: Generation) -> None:
        """Its answer has finished. One sample of a request stands for all."""
        slot = generation.sequence.slot
        if self._earlier and not generation.index and (generated := int(self._slots.generated(slot))):
            self._earlier.add(_scope(generation), self._slots.tokens_of(slot)[-generated - suffix.LEAD_TOKENS :])

    def adapt(self, running: int) -> None:
        """Set `awaits_drafts` and the budgets for this many running sequences.

        A draft needs the last token, so the device idles while the host waits for it. Otherwise the draft comes a step
        late, which costs each draft that step. The wait grows with the batch, so it pays only while rows are free.
        """
        free_rows = self._capacity.free_rows
        self.awaits_drafts = (
            not self._capacity.asynchronous
            or self.runner is not None
            or self._drafting_share * free_rows > free_rows / 8 + running
        )
        self._running = max(1, running)
        look_ups = _FEWEST_LOOK_UPS + int(self._drafting_share * (_MOST_LOOK_UPS - _FEWEST_LOOK_UPS))
        self._look_up_period = 1 if self.awaits_drafts else 1 + running // look_ups
        self._budgets.clear()

    def guided_budgets(self, slots: Ints) -> list[DraftBudget]:
        """For the helpers, which draft for these."""
        budgets, looks_up = [NO_DRAFT] * len(slots), self._looks_up(slots)
        may_draft = self.throttle.allows(self._arrivals[slots]) | self.awaits_drafts
        for index in np.flatnonzero(may_draft).tolist():
            budgets[index] = self._budget(slots.item(index), looks_up.item(index))
        return budgets

    def draft_unguided(self, slots: Ints, hints: Mapping[int, Hint]) -> None:
        for slot in slots[self._looks_up(slots)].tolist():
            budget, lookups = self._budget(slot, looks_up=True), self._generations[slot].lookups
            if budget.length and lookups:
                lookups.extend(self._slots.tokens_of(slot)[lookups.length :])
                self.adopt(slot, propose(budget, lookups, hints.get(slot, ())))

    def adopt(self, slot: int, draft: Draft) -> None:
        self._slots.set_draft(slot, draft.tokens[: draft.length])
        if draft.tokens:
            self._guesses[slot], self._has_guesses[slot] = draft, True
        self._drafting_share += ((1 if draft.length else 0) - self._drafting_share) / _SHARE_MEMORY

    def adopt_none(self, slots: Ints) -> None:
        self._slots.drop_drafts(slots)
        self._drafting_share *= (1 - 1 / _SHARE_MEMORY) ** len(slots)

    def score(self, slots: Ints, samples: Ints, counts: Ints) -> None:
        """Of its `samples` rows, each sequence has just taken `counts`."""
        self.drafted += int(samples.sum()) - len(slots)
        self.accepted += int(counts.sum()) - len(slots)
        self._guessed_right[slots] = False
        for index in np.flatnonzero(self._has_guesses[slots]).tolist():
            slot = slots.item(index)
            guesses, chosen = self._guesses[slot], self._slots.tokens_of(slot)[-counts.item(index) :]
            self._policy.score(self._group(slot), guesses, chosen)
            self._has_guesses[slot], self._guessed_right[slot] = False, guesses.tokens[0] == chosen[0]

    def hints(self, slots: Ints, starts: Ints, first_rows: Ints, features: Features) -> dict[int, Hint]:
        """The guesses of the draft model or head, by slot. It first catches up on what the target has just computed.

        That began at the positions `starts`, which have the `first_rows` among the step's `features`.
        """
        if not self.runner or not len(slots):
            return {}
        spans = map(self._catch_up, slots.tolist(), starts.tolist())
        sequences = {
            slot: model.Guessing(span, self._budget(slot, looks_up=True), self._generations[slot].matcher is not None)
            for slot, span in zip(slots.tolist(), spans, strict=True)
        }
        try:
            if features is not None:
                features = features[ranges(first_rows, self._slots.computed[slots] - starts)]
            model.guess(self.runner, list(sequences.values()), features, self._max_guesses)
        except DeviceLostError:
            raise
        except Exception:
            log.exception("The draft model or head failed; this step goes without its guesses")
            return {}
        return {slot: sequence.hint for slot, sequence in sequences.items()}

    def _catch_up(self, slot: int, start: int) -> Span:
        """Both use the same block tables. The span samples if the target has, and there is room to go on."""
        state, tokens = self._slots, self._slots.tokens_of(slot)
        computed, allocated = state.computed.item(slot), state.allocated.item(slot)
        tables = state.block_tables[:, slot, : allocated // BLOCK_SIZE].tolist()
        can_guess = len(tokens) == computed + 1 and state.room(slot) > 1
        if self.runner and self.runner.capacity.is_head:  # at each position, it reads the token after
            return Span(tokens[start + 1 : computed + 1], start, tables, samples=1 if can_guess else 0)
        if can_guess and len(tokens) <= allocated:
            return Span(tokens[start:], start, tables, samples=1)
        return Span(tokens[start : max(computed, start + 1)], start, tables)

    def _looks_up(self, slots: Ints) -> Bools:
        has_turn = (self._slots.length[slots] + self._arrivals[slots]) % self._look_up_period == 0
        return self._guessed_right[slots] | has_turn

    def _group(self, slot: int) -> Hashable:
        """What holds for greedy JSON does not for a story, so the policy keeps their records apart."""
        request = self._generations[slot].request
        return request.guide is not None, request.params.temperature == 0

    def _budget(self, slot: int, looks_up: bool) -> DraftBudget:
        group = self._group(slot)
        if (budget := self._budgets.get((group, looks_up))) is None:
            budget = self._policy.budget(group, self._running, self._capacity.context, late=not self.awaits_drafts)
            budget = self._budgets[group, looks_up] = budget._replace(looks_up=looks_up)
        most = self._slots.max_length.item(slot) - self._slots.length.item(slot) - 1
        return budget if budget.length <= most else budget._replace(length=max(0, most))


def _scope(generation: Generation) -> Hashable:
    """Those who share a whole prompt in the prefix cache."""
    return generation.request.prompt.salt, generation.request.prompt.user
