"""Asks the guide helpers for masks, and keeps each sequence's `MaskState`."""

import time
from collections.abc import Collection, Iterable
from itertools import pairwise

import numpy as np

from bulkhead.engine.slots import Bools, MaskState, Slots
from bulkhead.guides.matcher import has
from bulkhead.guides.pool.handles import MaskRequest, Masks, MatcherHandle
from bulkhead.guides.pool.pool import GuidePool
from bulkhead.model.batch import Ints
from bulkhead.speculation.chain import DraftBudget, Hint

STALL_SECONDS = 0.1
"""A mask that is late for less is not worth a preemption."""


class MaskTracker:
    def __init__(self, guides: GuidePool, slots: Slots, asynchronous: bool) -> None:
        """On an asynchronous device, a sequence that awaits no draft runs while its mask is being filled."""
        self.is_guided = np.zeros(slots.size, np.bool_)
        self.slot_of: dict[MatcherHandle, int] = {}
        """Only of the answers that have not ended."""
        self._guides = guides
        self._slots = slots
        self._state = slots.mask_state
        self._asynchronous = asynchronous
        self._is_quick = np.zeros(slots.size, np.bool_)
        """Whether its next masks come from a shared helper, and so are worth waiting for."""
        self._matchers: dict[int, MatcherHandle] = {}
        self._sent_length = slots.column()
        """How many of its tokens the matcher has been given."""
        self._late_since = np.zeros(slots.size)
        self._requests: list[MaskRequest] = []
        self._closed: list[MatcherHandle] = []

    def add(self, slot: int, matcher: MatcherHandle) -> None:
        self.slot_of[matcher], self._matchers[slot] = slot, matcher
        self._sent_length[slot] = self._slots.length[slot]
        self.is_guided[slot] = True
        self._is_quick[slot] = matcher.is_quick and not self._asynchronous

    def remove(self, matcher: MatcherHandle) -> None:
        slot = self.slot_of.pop(matcher)
        self.is_guided[slot] = False
        del self._matchers[slot]
        self._closed.append(matcher)

    def take_unsent_tokens(self, slots: Ints) -> list[list[int]]:
        """Those that each answer has taken since its last request."""
        starts, ends = self._sent_length[slots], self._slots.length[slots]
        self._sent_length[slots] = ends
        tokens = self._slots.read(slots, starts, ends - starts)
        if (ends - starts == 1).all():
            return list(tokens[:, None].tolist())
        listed = tokens.tolist()
        return [listed[start:end] for start, end in pairwise([0, *(ends - starts).cumsum().tolist()])]

    def request(
        self,
        slots: Ints,
        tokens: Iterable[list[int]],
        budgets: Iterable[DraftBudget],
        hints: Iterable[Hint],
        needs_reply_first: Bools,
    ) -> None:
        """`needs_reply_first` marks those that should not start a step before their reply, for its draft or verdict."""
        self._requests += zip(map(self._matchers.__getitem__, slots.tolist()), tokens, budgets, hints, strict=True)
        in_step = self._slots.in_flight(slots)
        if self._asynchronous:
            in_step |= ~needs_reply_first
        self._state[slots] = np.where(in_step, MaskState.DUE_IN_STEP.value, MaskState.DUE_BEFORE_STEP.value)
        self._mark_late(slots[~self._is_quick[slots]])

    def flush(self) -> None:
        if self._requests or self._closed:
            self._guides.send(self._requests, self._closed)
            self._requests, self._closed = [], []

    def receive(self, slot: int, masks: Masks) -> None:
        self._state[slot] = MaskState.READY.value
        self._sent_length[slot] = self._slots.length[slot]
        self._slots.mask_row[slot] = masks.row
        self._is_quick[slot] = masks.is_quick

    def mark_ready(self, slots: Ints) -> None:
        self._state[slots] = MaskState.READY.value

    def count(self, states: Collection[MaskState], slots: Ints | None = None) -> int:
        """Among `slots`, or among all."""
        among = self._state if slots is None else self._state[slots]
        return sum(np.count_nonzero(among == state.value) for state in states)

    def stop_waiting(self, states: Collection[MaskState], slots: Ints | None = None) -> None:
        for state in states:
            waiting = np.flatnonzero(self._state == state.value)
            self._mark_late(waiting if slots is None else np.intersect1d(waiting, slots))

    def mark_stalled(self) -> None:
        late = np.flatnonzero(self._state == MaskState.LATE.value)
        self._state[late[self._late_since[late] <= time.monotonic() - STALL_SECONDS]] = MaskState.STALLED.value

    def allows_any(self, slot: int, depth: int, tokens: Iterable[int]) -> bool:
        """Whether the guide, if there is one, allows one of `tokens` after `depth` draft tokens."""
        row = self._slots.mask_row.item(slot)
        return row < 0 or any(has(self._guides.masks[row + depth], token) for token in tokens)

    def _mark_late(self, slots: np.ndarray) -> None:
        self._state[slots], self._late_since[slots] = MaskState.LATE.value, time.monotonic()
