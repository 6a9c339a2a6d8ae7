"""Takes each step's tokens to the answers, and the answers' output to the requests."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bulkhead.engine.generation import Generation
from bulkhead.engine.masks import MaskTracker
from bulkhead.engine.slots import Slots
from bulkhead.guides.helper.messages import ACCEPTED, Advanced
from bulkhead.model.batch import Ints, Sampled
from bulkhead.protocol.request import Output, Request, Update
from bulkhead.protocol.tokens import TokenTable

Emit = Callable[[Iterable[tuple[Request, Update]]], None]


@dataclass
class _Progress:
    generations: list[Generation]
    unfinished: int
    cached_tokens: int | None = None
    has_output: bool = False

    def count_cached_tokens(self) -> int | None:
        """Those of the first sample that ran, from which the others took the prompt."""
        if self.cached_tokens is None:
            counts = (generation.sequence.cached_tokens for generation in self.generations)
            self.cached_tokens = min((count for count in counts if count is not None), default=None)
        return self.cached_tokens


class Outputs:
    def __init__(
        self, slots: Slots, generations: Mapping[int, Generation], masks: MaskTracker, table: TokenTable, emit: Emit
    ) -> None:
        """`generations` are by slot."""
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._slots = slots
        self._generations = generations
        self._masks = masks
        self._texts = table.texts
        self._is_text = np.array(list(map(bool, table.texts)))
        self._emit = emit
        self._open: dict[Request, _Progress] = {}
        self._changed: dict[Request, None] = {}
        """Those whose answers may have new output, in order."""
        self._is_plain = np.zeros(slots.size, np.bool_)
        """By slot: `Answer.is_plain`, as of its last output."""
        self._is_waiting = np.zeros(slots.size, np.bool_)
        """By slot: whether its last token has passed `Answer` by, and waits for its guide's verdict."""
        self._addresses: dict[int, tuple[Request, int]] = {}
        """By slot: the request, and its cached tokens."""

    def open(self, request: Request, generations: list[Generation]) -> None:
        self._open[request] = _Progress(generations, len(generations))

    def generations_of(self, request: Request) -> list[Generation]:
        """Empty once it has ended."""
        return self._open[request].generations if request in self._open else []

    def append(self, slots: Ints, first_rows: Ints, counts: Ints, sampled: Sampled) -> tuple[Ints, list[int]]:
        """Offer each answer the tokens of `counts` rows.

        Returns how many each took, and the slots whose answers have ended or must end their reasoning.
        """
        # Most tokens are plain text in the middle of an answer. Passing those by `Answer` saves a third of the host's
        # time at 256 streams, which goes to cache misses more than to instructions.
        tokens = np.array(sampled.tokens, np.int32)[first_rows]
        direct = self._is_plain[slots] & self._is_text[tokens] & (counts == 1) & (self._slots.room(slots) > 1)
        is_guided = self._masks.is_guided[slots]
        self._is_waiting[slots[direct & is_guided]] = True
        self._emit(self._direct_updates(slots[direct & ~is_guided].tolist(), tokens[direct & ~is_guided].tolist()))

        taken, interrupted = counts.copy(), []
        for index in np.flatnonzero(~direct).tolist():
            slot, first = slots.item(index), first_rows.item(index)
            if (count := self._append_to_answer(slot, range(first, first + counts.item(index)), sampled)) is not None:
                taken[index] = count
                interrupted.append(slot)
        return taken, interrupted

    def confirm_unchanged(self, slots: Ints) -> None:
        """Their guides have found all their tokens final."""
        waiting = slots[is_waiting := self._is_waiting[slots]]
        self._is_waiting[waiting] = False
        tokens = self._slots.tokens[waiting, self._slots.length[waiting] - 1]
        self._emit(self._direct_updates(waiting.tolist(), tokens.tolist()))
        for slot in slots[~is_waiting].tolist():
            self.confirm(slot, ACCEPTED)

    def confirm(self, slot: int, advanced: Advanced) -> None:
        """Before `advanced` has changed the context."""
        generation, length = self._generations[slot], int(self._slots.generated(slot))
        if self._is_waiting[slot]:
            self._is_waiting[slot] = False
            generation.answer.append(self._slots.tokens_of(slot)[-1], length, None, may_end=False)
        if edit := advanced.edit:
            length += len(edit.inserted) - edit.retracted
        generation.answer.confirm(advanced, length)
        self.mark_changed(generation)

    def _direct_updates(self, slots: list[int], tokens: list[int]) -> Iterator[tuple[Request, Update]]:
        addresses, texts = self._addresses, self._texts
        for slot, token in zip(slots, tokens, strict=True):
            request, cached_tokens = addresses[slot]
            yield request, Update([Output(0, texts[token], [token], [])], cached_tokens)

    def _append_to_answer(self, slot: int, rows: range, sampled: Sampled) -> int | None:
        """If the answer does not go on as usual, returns how many of the rows it took."""
        generation, before = self._generations[slot], int(self._slots.generated(slot))
        answer = generation.answer
        if generation.matcher:  # it has no output until its guide has judged these
            self._is_plain[slot] = False
        else:
            self.mark_changed(generation)
        if not before:
            generation.sequence.timeline.end("prefill")
        for depth, row in enumerate(rows):
            may_end = not answer.rules.has_stops or self._masks.allows_any(slot, depth, answer.rules.eos_ids)
            if not answer.append(sampled.tokens[row], before + depth + 1, sampled.logprobs.get(row), may_end):
                return depth + 1
        return None

    def mark_changed(self, generation: Generation) -> None:
        self._changed[generation.request] = None
        self._is_plain[generation.sequence.slot] = False

    def retire(self, generation: Generation) -> None:
        """It has finished, or its request has been aborted."""
        self.mark_changed(generation)
        self._addresses.pop(generation.sequence.slot, None)
        self._is_waiting[generation.sequence.slot] = False
        self._open[generation.request].unfinished -= 1
        self.generated_tokens += int(self._slots.generated(generation.sequence.slot))

    def abort(self, request: Request, update: Update) -> None:
        """Once all of its generations are retired."""
        self._changed.pop(request, None)
        self._close(request)
        self._emit([(request, update)])

    def flush(self) -> None:
        changed, self._changed, updates = self._changed, {}, []
        for request in changed:
            record = self._open[request]
            first = record.generations[0]
            if first.sequence.next_scored is not None:  # the prompt's logprobs come first
                continue
            outputs = [output for generation in record.generations if (output := generation.answer.take_output())]
            if not outputs:
                continue
            cached_tokens = record.count_cached_tokens() or 0
            update = Update(outputs, cached_tokens, final=not record.unfinished)
            if first.sequence.scores and not record.has_output:
                outputs[0].prompt_logprobs = first.sequence.scores.logprobs
            record.has_output = True
            updates.append((request, update))
            if not record.unfinished:
                self._close(request)
            elif first.answer.is_plain:
                self._is_plain[first.sequence.slot] = True
                self._addresses[first.sequence.slot] = request, cached_tokens
        self._emit(updates)

    def _close(self, request: Request) -> None:
        if (cached_tokens := self._open.pop(request).count_cached_tokens()) is not None:
            self.prompt_tokens += len(request.prompt.token_ids)
            self.cached_tokens += cached_tokens
