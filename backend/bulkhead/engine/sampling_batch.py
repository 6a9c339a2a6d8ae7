"""Turns a plan's sampling settings into rows for the model's sampler."""

from collections.abc import Collection
from hashlib import blake2b
from itertools import takewhile
from typing import Any

import numpy as np

from bulkhead.engine.generation import Generation
from bulkhead.engine.penalties import LogitChanges
from bulkhead.engine.row_settings import ROW_SETTINGS
from bulkhead.engine.scheduler import StepPlan
from bulkhead.model.batch import Ints, SampleRows


def sample_rows(plan: StepPlan[Generation], discarded: Collection[Generation], masks: Ints) -> SampleRows:
    """The rows of the `discarded` get no mask and no penalties, since their tokens are not used."""
    counts = np.array([span.sampled for span in plan.values()])
    settings = np.frombuffer(b"".join([each.row_settings for each in plan]), ROW_SETTINGS).repeat(counts)
    drafts, mask_rows, uniforms = [-1] * len(settings), [-1] * len(settings), [0] * len(settings)
    changes: dict[int, LogitChanges] = {}
    end = 0
    for generation, span in plan.items():
        row, end = end, end + span.sampled
        if row == end or generation in discarded:
            continue
        draft = _verifiable(generation, list(span.tokens[1 - span.sampled :])) if span.sampled > 1 else []
        if draft:
            drafts[row : row + len(draft)] = draft
        if generation.mask_row is not None:
            mask_rows[row:end] = range(generation.mask_row, generation.mask_row + span.sampled)
        if generation.params.temperature:
            position = generation.generated
            for depth in range(span.sampled):
                uniforms[row + depth] = _uniform(generation, position + depth)
        if generation.penalties.any:
            changes.update(enumerate(_logit_changes(generation, draft), row))
    return SampleRows.of(
        len(settings),
        masks,
        **{name: settings[name] for name in ROW_SETTINGS.names or ()},
        uniform=np.array(uniforms) / 2**24,
        drafts=drafts,
        mask_rows=mask_rows,
        **_adjustments(changes, len(settings)),
    )


def _verifiable(generation: Generation, draft: list[int]) -> list[int]:
    """A draft that ran before its masks came counts only as far as they were filled for the same tokens."""
    if generation.matcher and draft != generation.draft:
        return [
            token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(draft, generation.draft, strict=False))
        ]
    return draft


def _logit_changes(generation: Generation, draft: list[int]) -> list[LogitChanges]:
    penalties, unbanned, changes = generation.penalties, generation.logit_changes, []
    for depth in range(len(draft) + 1):
        if depth:
            unbanned = penalties.after(unbanned, draft[depth - 1])
        changes.append(penalties.with_bans(unbanned, generation.tokens, generation.generated, draft[:depth]))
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


def _uniform(generation: Generation, position: int) -> int:
    """Of 24 bits. It is keyed, not drawn in turn, so that neither the batch nor a draft changes a seeded answer."""
    key = b"%d %d %d" % (generation.seed, generation.index, position)
    if generation.redraws:
        key += b"+" * generation.redraws[position]
    return int.from_bytes(blake2b(key, digest_size=3).digest())
