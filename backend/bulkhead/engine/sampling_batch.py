"""Turns a plan's sampling settings into rows for the model's sampler."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bulkhead.engine.generation import Generation
from bulkhead.engine.scheduler import StepPlan
from bulkhead.model.batch import Ints, SampleRows

_COLDEST = 1e-5  # below this a temperature is greedy, where dividing by it would overflow


def sample_rows(plan: StepPlan[Generation], masks: Ints) -> SampleRows:
    floats: list[tuple[float, ...]] = []
    integers: list[tuple[int, ...]] = []
    starts = [0]
    adjusted: list[int] = []
    adjustments: list[tuple[float, float]] = []
    for sample, span in plan.items():
        params, draft = sample.params, span.tokens[len(span.tokens) - span.sampled + 1 :]
        temperature = params.temperature if params.temperature >= _COLDEST else 0
        logprobs = -1 if params.logprobs is None else params.logprobs
        for depth in range(span.sampled):
            uniform = _uniform(sample.seed, sample.index, sample.generated + depth) if temperature else 0
            floats.append((temperature, max(params.top_p, 1e-9), params.min_p, uniform))
            mask_row = -1 if sample.mask_row is None else sample.mask_row + depth
            integers.append((max(params.top_k, 0), draft[depth] if depth < len(draft) else -1, logprobs, mask_row))
            changes = _adjustments(sample, draft[:depth])
            adjusted += changes
            adjustments += changes.values()
            starts.append(len(adjusted))
    temperatures, top_ps, min_ps, uniforms = np.array(floats, dtype=np.float32).T.copy()
    top_ks, drafts, logprob_counts, mask_rows = np.array(integers, dtype=np.int32).T.copy()
    penalties, biases = np.array(adjustments, dtype=np.float32).reshape(-1, 2).T.copy()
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
        adjust_starts=np.array(starts, dtype=np.int32),
        adjust_tokens=np.array(adjusted, dtype=np.int32),
        adjust_penalties=penalties,
        adjust_biases=biases,
    )


def _uniform(seed: int, index: int, position: int) -> float:
    """Keyed, not drawn in turn, so that neither the batch nor a draft changes a seeded answer."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, index, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _adjustments(sample: Generation, draft: Sequence[int]) -> dict[int, tuple[float, float]]:
    """By token, the penalty and the bias for the position after `draft`."""
    params = sample.params
    repetition, presence, frequency = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
    changes = dict.fromkeys(sample.prompt_tokens, (repetition, 0.0))
    if repetition != 1 or presence or frequency:
        for token, count in (sample.counts + Counter(draft) if draft else sample.counts).items():
            changes[token] = (repetition, -presence - frequency * count)
    for token, extra in params.logit_bias.items():
        penalty, bias = changes.get(token, (1.0, 0.0))
        changes[token] = (penalty, bias + extra)

    position = sample.generated + len(draft)
    banned = [*sample.eos_ids, *params.stop_token_ids] if position < params.min_tokens else []
    for *lead, last in sample.banned:
        if not lead or (len(lead) <= position and [*sample.tokens[-len(lead) :], *draft][-len(lead) :] == lead):
            banned.append(last)
    return changes | dict.fromkeys(banned, (1.0, -math.inf))
