"""Every way that a generation begins, goes on or ends on the engine's thread."""

from collections.abc import Mapping
from itertools import repeat

import numpy as np

from bulkhead.engine.drafts import Drafter
from bulkhead.engine.generation import Generation
from bulkhead.engine.masks import MaskTracker
from bulkhead.engine.outputs import Outputs
from bulkhead.engine.sampling_rows import RowBuilder
from bulkhead.engine.scheduler import Scheduler
from bulkhead.engine.sequence import slots_of
from bulkhead.engine.slots import Bools
from bulkhead.errors import Failure
from bulkhead.guides.pool.handles import MaskReplies, Masks
from bulkhead.model.batch import Ints
from bulkhead.protocol.request import FinishReason, Request, Update
from bulkhead.speculation.chain import Hint


class RequestTracker:
    def __init__(
        self,
        generations: dict[int, Generation],
        scheduler: Scheduler,
        drafter: Drafter,
        masks: MaskTracker,
        rows: RowBuilder,
        outputs: Outputs,
    ) -> None:
        self.generations = generations
        """The unfinished ones, by slot. Others read it, and only this class writes it."""
        self._scheduler = scheduler
        self._slots = scheduler.cache.slots
        self._drafter = drafter
        self._masks = masks
        self._rows = rows
        self._outputs = outputs

    def add(self, request: Request, generations: list[Generation]) -> None:
        self._outputs.open(request, generations)
        for generation in generations:
            self._scheduler.add(generation.sequence)
            self.generations[generation.sequence.slot] = generation
            self._rows.add(generation)
            self._drafter.add(generation)
            if generation.matcher:
                self._masks.add(generation.sequence.slot, generation.matcher)
        slots = slots_of(each.sequence for each in generations)
        if request.params.max_tokens == 0:
            self.finish_scored(slots)
        else:
            self.go_on(slots, [each.sequence.slot for each in generations if each.answer.has_thought_enough], {})

    def finish_scored(self, slots: Ints) -> None:
        """These are to have no answer, so each ends once it has no more of its prompt to score."""
        for generation in map(self.generations.__getitem__, slots.tolist()):
            if generation.sequence.next_scored is None:
                generation.sequence.timeline.end("prefill")
                self._finish(generation, "length")

    def go_on(self, slots: Ints, interrupted: list[int], hints: dict[int, Hint]) -> None:
        """After these slots got new tokens: end each answer, or get its next draft and masks.

        The `interrupted` have ended, or have spent their budget for reasoning. `hints` are the draft model's guesses.
        """
        is_guided, has_ended = self._masks.is_guided[slots], np.zeros(len(slots), np.bool_)
        for slot in interrupted:
            hints.pop(slot, None)
            has_ended[slots == slot] = self._interrupt(slot)
        for slot in slots[has_ended & ~is_guided].tolist():
            self._finish(self.generations[slot], self.generations[slot].answer.ending or "stop")
        if not is_guided.all():
            self._drafter.draft_unguided(slots[~is_guided & ~has_ended], hints)
        if is_guided.any():  # also those that have ended: only a helper's validation can finish them with "stop"
            self._request_masks(slots[is_guided], has_ended[is_guided], hints)

    def _interrupt(self, slot: int) -> bool:
        """Give up the answer's next step, and end its reasoning if that is due. Returns whether it has ended."""
        generation = self.generations[slot]
        self._slots.roll_back(slot)
        self._slots.drop_drafts(slot)
        if cutoff := generation.answer.end_thinking(int(self._slots.generated(slot))):
            self._slots.append(*(np.array(values, np.int32) for values in ([slot], [len(cutoff)], cutoff)))
            self._outputs.mark_changed(generation)
        return generation.answer.ending is not None

    def _request_masks(self, slots: Ints, has_ended: Bools, hints: Mapping[int, Hint]) -> None:
        tokens, budgets = self._masks.take_unsent_tokens(slots), self._drafter.guided_budgets(slots)
        for index in np.flatnonzero(has_ended).tolist():
            answer = self.generations[slots.item(index)].answer
            if answer.ending == "stop":  # by EOS or, in free text, by a stop word where the guide could end
                tokens[index][-1] = min(answer.rules.eos_ids)
        needs_reply_first = has_ended
        if self._drafter.awaits_drafts:
            needs_reply_first = has_ended | [budget.length > 0 for budget in budgets]
        self._masks.request(slots, tokens, budgets, map(hints.get, slots.tolist(), repeat(())), needs_reply_first)

    def on_masks(self, replies: MaskReplies) -> None:
        slot_of = self._masks.slot_of
        for matcher, reply in replies.changed:
            if (slot := slot_of.get(matcher)) is None:
                continue
            if isinstance(reply, Masks):
                self._take_change(slot, reply)
            else:
                self.fail(self.generations[slot].request, reply)
        slots = np.array([slot_of[matcher] for matcher in replies.unchanged if matcher in slot_of], np.int32)
        self._outputs.confirm_unchanged(slots)
        self._drafter.adopt_none(slots)
        self._masks.mark_ready(slots)
        for slot in slots[self._slots.room(slots) == 0].tolist():
            self._finish(self.generations[slot], "length")

    def _take_change(self, slot: int, masks: Masks) -> None:
        generation, advanced = self.generations[slot], masks.advanced
        generation.sequence.timeline.end("guide")
        self._outputs.confirm(slot, advanced)
        if (edit := advanced.edit) and (edit.retracted or edit.inserted):
            length = self._slots.length.item(slot) - edit.retracted
            self._scheduler.truncate(generation.sequence, length, edit.inserted)
            self._rows.note_redraw(slot)
        if advanced.complete:
            self._finish(generation, "length" if generation.answer.was_closed else "stop")
        elif not self._slots.room(slot):
            self._finish(generation, "length")
        else:
            self._masks.receive(slot, masks)
            self._drafter.adopt(slot, advanced.draft)

    def fail(self, request: Request, error: Failure) -> None:
        self._abort(request, Update(final=True, error=error))

    def cancel(self, request: Request) -> None:
        self._abort(request, Update(final=True, cancelled=True))

    def _finish(self, generation: Generation, reason: FinishReason) -> None:
        generation.answer.finish(reason)
        self._drafter.remember(generation)
        self._retire(generation)

    def _abort(self, request: Request, update: Update) -> None:
        if not (generations := self._outputs.generations_of(request)):
            return
        for generation in generations:
            if self.generations.get(generation.sequence.slot) is generation:
                self._retire(generation)
        self._outputs.abort(request, update)

    def _retire(self, generation: Generation) -> None:
        del self.generations[generation.sequence.slot]
        self._outputs.retire(generation)
        self._scheduler.remove(generation.sequence)
        if generation.matcher:
            self._masks.remove(generation.matcher)
