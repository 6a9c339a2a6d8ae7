"""Asks the guide helpers for masks, and owns each generation's `MaskState`. Only the engine's thread calls it."""

import time
from collections.abc import Sequence

from bulkhead.engine.generation import Generation
from bulkhead.engine.sequence import MaskState
from bulkhead.guides.matcher import has
from bulkhead.guides.pool.handles import MaskRequest, Masks, MatcherHandle
from bulkhead.guides.pool.pool import GuidePool
from bulkhead.speculation.chain import DraftBudget

STALL_SECONDS = 0.1
"""A mask that is late for less is not worth a preemption."""


class MaskTracker:
    def __init__(self, guides: GuidePool, asynchronous: bool) -> None:
        """On an asynchronous device, a generation that awaits no draft runs while its mask is being filled."""
        self.rows = guides.masks
        self._guides = guides
        self._asynchronous = asynchronous
        self._owners: dict[MatcherHandle, Generation] = {}
        self._quick: set[Generation] = set()
        """Those whose last masks came from a shared helper, so that the next are worth waiting for."""
        self._since: dict[MaskState, dict[Generation, float]] = {state: {} for state in MaskState}
        self._requests: list[MaskRequest] = []
        self._closed: list[MatcherHandle] = []

    def request(
        self,
        generation: Generation,
        matcher: MatcherHandle,
        chosen: list[int],
        budget: DraftBudget,
        hint: Sequence[int],
        awaits_draft: bool,
    ) -> None:
        if matcher not in self._owners and matcher.is_quick and not self._asynchronous:
            self._quick.add(generation)
        self._owners[matcher] = generation
        self._requests.append(MaskRequest(matcher, chosen, budget, hint))
        generation.mask_row = None
        if generation not in self._quick:
            self._set(generation, MaskState.LATE)
        elif generation.in_flight:
            self._set(generation, MaskState.DUE_IN_STEP)
        elif not self._asynchronous or generation.has_last_token or generation.may_retract or awaits_draft:
            self._set(generation, MaskState.DUE_BEFORE_STEP)
        else:
            self._set(generation, MaskState.DUE_IN_STEP)

    def owner(self, matcher: MatcherHandle) -> Generation | None:
        """None once it has ended."""
        return self._owners.get(matcher)

    def receive(self, generation: Generation, masks: Masks) -> None:
        generation.mask_row = masks.row
        (self._quick.add if masks.quick else self._quick.discard)(generation)
        self._set(generation, MaskState.READY)

    def close(self, generation: Generation) -> None:
        if generation.matcher and self._owners.pop(generation.matcher, None):
            self._since[generation.mask_state].pop(generation, None)
            self._quick.discard(generation)
            self._closed.append(generation.matcher)

    def flush(self) -> None:
        if self._requests or self._closed:
            self._guides.send(self._requests, self._closed)
            self._requests, self._closed = [], []

    def count_in(self, state: MaskState) -> int:
        return len(self._since[state])

    def stop_waiting(self, due: MaskState) -> None:
        for generation in list(self._since[due]):
            self._set(generation, MaskState.LATE)

    def mark_stalled(self) -> None:
        late, limit = self._since[MaskState.LATE], time.monotonic() - STALL_SECONDS
        for generation in [generation for generation, since in late.items() if since <= limit]:
            self._set(generation, MaskState.STALLED)

    def may_end(self, generation: Generation, depth: int) -> bool:
        """Whether the guide, if any, is satisfied after `depth` draft tokens."""
        if generation.mask_row is None:
            return True
        return any(has(self.rows[generation.mask_row + depth], token) for token in generation.eos_ids)

    def _set(self, generation: Generation, state: MaskState) -> None:
        self._since[generation.mask_state].pop(generation, None)
        self._since[state][generation] = time.monotonic()
        generation.mask_state = state
