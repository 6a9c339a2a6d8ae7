"""Tells the runner how to sample each row of a step: settings, masks, random numbers and penalties."""

import secrets
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import numpy as np

from bulkhead.engine.generation import Generation
from bulkhead.engine.penalties import LogitChanges
from bulkhead.engine.plan import StepPlan
from bulkhead.engine.slots import Slots
from bulkhead.model.batch import Batch, Floats, Ints, SampleRows, ranges

_SETTINGS = np.dtype([("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("logprobs", "i4")])
_COLDEST = 1e-5  # below this a temperature is greedy, where dividing by it would overflow
_BYTE_WEIGHTS = 256.0 ** -np.arange(1, 4)


class RowBuilder:
    def __init__(self, slots: Slots, generations: Mapping[int, Generation], masks: Ints) -> None:
        """`generations` are by slot. `masks` ends with a row for each slot, which this class writes."""
        self._slots = slots
        self._generations = generations
        self._masks = masks
        self._settings = np.zeros(slots.size, _SETTINGS)
        self._fixed_rows = np.full(slots.size, -1, np.int32)
        """By slot: the row of `masks` that holds its `allowed_token_ids`, if it has any."""
        self._has_penalties = np.zeros(slots.size, np.bool_)
        self._has_redraws = np.zeros(slots.size, np.bool_)
        self._seeds: dict[int, blake2b] = {}
        """By slot: a hash that has taken the seed and the sample's index. Copying it is quicker than making one."""

    def add(self, generation: Generation) -> None:
        rules, slot = generation.answer.rules, generation.sequence.slot
        params = rules.params
        temperature = params.temperature if params.temperature >= _COLDEST else 0
        logprobs = -1 if params.logprobs is None else params.logprobs
        self._settings[slot] = temperature, max(params.top_p, 1e-9), params.min_p, max(params.top_k, 0), logprobs
        self._has_penalties[slot], self._has_redraws[slot] = rules.penalties.any, False
        self._fixed_rows[slot] = -1
        if rules.allowed is not None:
            self._fixed_rows[slot] = row = len(self._masks) - 1 - slot
            self._masks[row] = rules.allowed
        seed = secrets.randbits(64) if params.seed is None else params.seed
        self._seeds[slot] = blake2b(b"%d %d " % (seed, generation.index), digest_size=3)

    def note_redraw(self, slot: int) -> None:
        """A position that is sampled again needs another random number."""
        self._has_redraws[slot] = True

    def rows(self, plan: StepPlan, batch: Batch) -> SampleRows:
        """The rows of a span that is no longer live get no guide's mask and no penalties: nothing uses their tokens."""
        live_spans = plan.live_spans(self._slots) & (plan.samples > 0)
        slots, is_live = plan.slots.repeat(plan.samples), live_spans.repeat(plan.samples)
        depths = ranges(np.zeros_like(plan.samples), plan.samples)  # how many draft tokens come before the row
        settings, first_masks = self._settings[slots], self._slots.mask_row[slots]

        uniform, is_random = np.zeros(len(slots), np.float32), is_live & (settings["temperature"] > 0)
        uniform[is_random] = self._random_numbers(slots[is_random], depths[is_random])
        changes: dict[int, LogitChanges] = {}
        for span in np.flatnonzero(live_spans & self._has_penalties[plan.slots]).tolist():
            end = batch.starts[span + 1]
            draft = batch.tokens[end - plan.samples[span] + 1 : end].tolist()
            changes.update(enumerate(self._logit_changes(plan.slots.item(span), draft), plan.first_rows.item(span)))
        return SampleRows.of(
            len(slots),
            self._masks,
            **{name: settings[name] for name in _SETTINGS.names or ()},
            uniform=uniform,
            mask_rows=np.where(is_live & (first_masks >= 0), first_masks + depths, self._fixed_rows[slots]),
            **_adjustments(changes, len(slots)),
        )

    def _random_numbers(self, slots: Ints, depths: Ints) -> Floats:
        """Each is a hash, not drawn in turn, so that neither the batch nor a draft changes a seeded answer."""
        positions = (self._slots.generated(slots) + depths).tolist()
        keys = [b"%d" % position for position in positions]
        for row in np.flatnonzero(self._has_redraws[slots]).tolist():
            keys[row] += b"+" * self._generations[slots.item(row)].answer.redraws[positions[row]]
        digests = bytearray()
        for slot, key in zip(slots.tolist(), keys, strict=True):
            hashed = self._seeds[slot].copy()
            hashed.update(key)
            digests += hashed.digest()
        return (np.frombuffer(digests, np.uint8).reshape(-1, 3) * _BYTE_WEIGHTS).sum(1, dtype=np.float32)

    def _logit_changes(self, slot: int, draft: list[int]) -> list[LogitChanges]:
        """For the next token, and for the one after each token of `draft`."""
        answer, tokens = self._generations[slot].answer, self._slots.tokens_of(slot)
        generated = int(self._slots.generated(slot))
        penalties, unbanned, changes = answer.rules.penalties, answer.logit_changes, []
        for depth in range(len(draft) + 1):
            if depth:
                unbanned = penalties.after(unbanned, draft[depth - 1])
            changes.append(penalties.with_bans(unbanned, tokens, generated, draft[:depth]))
        return changes


def _adjustments(changes: dict[int, LogitChanges], count: int) -> dict[str, Any]:
    if not changes:
        return {}
    lengths = np.zeros(count + 1, np.int32)
    lengths[1:][list(changes)] = [len(row.tokens) for row in changes.values()]
    tokens, penalties, biases, _ = map(np.concatenate, zip(*changes.values(), strict=True))
    return {
        "adjust_starts": lengths.cumsum(),
        "adjust_tokens": tokens,
        "adjust_penalties": penalties,
        "adjust_biases": biases,
    }
