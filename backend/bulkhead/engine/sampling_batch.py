"""Turns a plan's sampling settings into rows for the model's sampler."""

import hashlib

import numpy as np

from bulkhead.engine.generation import Generation
from bulkhead.engine.penalties import LogitChanges
from bulkhead.engine.scheduler import StepPlan
from bulkhead.model.batch import Ints, SampleRows

_COLDEST = 1e-5  # below this a temperature is greedy, where dividing by it would overflow


def sample_rows(plan: StepPlan[Generation], masks: Ints) -> SampleRows:
    floats: list[tuple[float, ...]] = []
    integers: list[tuple[int, ...]] = []
    changes: list[LogitChanges] = []
    for generation, span in plan.items():
        params, draft = generation.params, span.tokens[len(span.tokens) - span.sampled + 1 :]
        temperature = params.temperature if params.temperature >= _COLDEST else 0
        logprobs = -1 if params.logprobs is None else params.logprobs
        penalties, unbanned = generation.penalties, generation.logit_changes
        for depth in range(span.sampled):
            position = generation.generated + depth
            uniform = (
                _uniform(generation.seed, generation.index, position, generation.redraws[position])
                if temperature
                else 0
            )
            floats.append((temperature, max(params.top_p, 1e-9), params.min_p, uniform))
            mask_row = -1 if generation.mask_row is None else generation.mask_row + depth
            integers.append((max(params.top_k, 0), draft[depth] if depth < len(draft) else -1, logprobs, mask_row))
            if depth:
                unbanned = penalties.after(unbanned, draft[depth - 1])
            changes.append(penalties.with_bans(unbanned, generation.tokens, generation.generated, draft[:depth]))
    temperatures, top_ps, min_ps, uniforms = np.array(floats, dtype=np.float32).T.copy()
    top_ks, drafts, logprob_counts, mask_rows = np.array(integers, dtype=np.int32).T.copy()
    return SampleRows(
        temperature=temperatures,
        top_k=top_ks,
        top_p=top_ps,
        min_p=min_ps,
        uniform=uniforms,
        drafts=drafts,
        logprobs=logprob_counts,
        mask_rows=mask_rows,
        masks=masks,
        adjust_starts=np.cumsum([0, *(len(row.tokens) for row in changes)], dtype=np.int32),
        adjust_tokens=np.concatenate([row.tokens for row in changes]),
        adjust_penalties=np.concatenate([row.penalties for row in changes]),
        adjust_biases=np.concatenate([row.biases for row in changes], dtype=np.float32),
    )


def _uniform(seed: int, index: int, position: int, redraws: int) -> float:
    """Keyed, not drawn in turn, so that neither the batch nor a draft changes a seeded answer."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, index, position) + b"+" * redraws, digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
