"""Sampling in PyTorch, on any device and with no sort of the vocabulary.

The order is: mask, penalties and biases, temperature, min_p, top_k, top_p. Tokens that tie at a cut are all kept.
A row's token is a function of its logits and its one random number. So a draft is verified by sampling as usual
and comparing, which leaves the distribution, and even the seeded answer, what it would be without drafts.
"""

import numpy as np
import torch

from bulkhead.model.batch import NOT_FINITE, NOTHING_ALLOWED, Sampled, SampleRows
from bulkhead.protocol.request import Logprobs

_UNIT = 2.0**40  # weights are summed as integers, which every device adds up alike
_DIGIT_BITS = 10


def sample(logits: torch.Tensor, rows: SampleRows) -> Sampled:
    """logits: [rows, vocabulary]"""
    values = masked(logits, rows, np.arange(len(logits)))
    broken = ~(values < torch.inf).all(-1)
    values.masked_fill_(broken[:, None], 0)
    _adjust(values, rows)
    top, tokens = values.max(-1)
    if len(random := np.flatnonzero(rows.temperature)):
        tokens[random] = _draw(values[random] - top[random, None], rows, random)
    tokens = tokens.masked_fill(top == -torch.inf, NOTHING_ALLOWED).masked_fill(broken, NOT_FINITE)
    return report(tokens.tolist(), logits, rows)


def report(tokens: list[int], logits: torch.Tensor, rows: SampleRows) -> Sampled:
    """Add the logprobs that were asked for."""
    chosen = np.array(tokens)
    wanted = np.flatnonzero((rows.logprobs >= 0) & (chosen >= 0))
    if not len(wanted):
        return assemble(tokens, rows, {})
    targets = torch.from_numpy(chosen[wanted]).to(logits.device)
    scores = score(masked(logits, rows, wanted), targets, int(rows.logprobs.max()))
    return assemble(tokens, rows, dict(zip(wanted.tolist(), scores.tolist(), strict=True)))


def score(values: torch.Tensor, chosen: torch.Tensor, alternatives: int) -> torch.Tensor:
    """For each row of masked logits: the chosen token's logprob and rank, then the best ids and logprobs in turn.

    They share one float64 tensor, so that one copy brings them from a GPU.
    """
    logprobs = values.log_softmax(-1)
    own = logprobs.gather(1, chosen[:, None])
    ranks = (logprobs > own).sum(-1, keepdim=True) + 1
    best = logprobs.topk(min(alternatives, logprobs.shape[1]))
    pairs = torch.stack([best.indices.double(), best.values.double()], dim=2).flatten(1)
    return torch.cat([own.double(), ranks.double(), pairs], dim=1)


def assemble(tokens: list[int], rows: SampleRows, scores: dict[int, list[float]]) -> Sampled:
    """`scores` has rows of `score`, by their row of the batch."""
    reports = {row: as_logprobs(scores[row], rows.logprobs[row]) for row in scores if tokens[row] >= 0}
    return Sampled(tokens, reports)


def as_logprobs(scores: list[float], alternatives: int) -> Logprobs:
    """From a row of `score`."""
    logprob, rank, *pairs = scores
    top = [(int(id), value) for id, value in zip(pairs[::2], pairs[1::2], strict=True) if value > -np.inf]
    return Logprobs(logprob, int(rank), top[:alternatives])


def masked(logits: torch.Tensor, rows: SampleRows, which: np.ndarray) -> torch.Tensor:
    """A float32 copy of some rows, with -inf where their masks forbid."""
    values = logits[which].float()
    if len(guided := np.flatnonzero(rows.mask_rows[which] >= 0)):
        words = rows.masks[rows.mask_rows[which][guided]]
        bits = np.unpackbits(words.view(np.uint8), axis=1, count=values.shape[1], bitorder="little")
        values[guided] = values[guided].masked_fill(torch.from_numpy(bits == 0).to(values.device), -torch.inf)
    return values


def _adjust(values: torch.Tensor, rows: SampleRows) -> None:
    if not len(rows.adjust_tokens):
        return
    owners = np.repeat(np.arange(len(values)), np.diff(rows.adjust_starts))
    penalties, biases = (values.new_tensor(array) for array in (rows.adjust_penalties, rows.adjust_biases))
    chosen = values[owners, rows.adjust_tokens]
    values[owners, rows.adjust_tokens] = torch.where(chosen > 0, chosen / penalties, chosen * penalties) + biases


def _draw(shifted: torch.Tensor, rows: SampleRows, which: np.ndarray) -> torch.Tensor:
    """shifted: the rows `which`, less their maximum."""

    def column(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array[which, None]).to(shifted.device)

    weights = (shifted / column(rows.temperature)).exp_().nan_to_num_(0)
    threshold = column(rows.min_p)
    if rows.top_k[which].any():
        top_k = column(rows.top_k).long()
        kth = _threshold(weights, torch.ones_like(weights, dtype=torch.long), top_k)
        threshold = torch.where(top_k > 0, threshold.maximum(kth), threshold)
    masses = (weights * _UNIT).long().where(weights >= threshold, 0)
    if (rows.top_p[which] < 1).any():
        target = (masses.sum(-1, keepdim=True) * column(rows.top_p).double()).long().clamp_(min=1)
        masses = masses.where((weights >= _threshold(weights, masses, target)) | (column(rows.top_p) == 1), 0)
    running = masses.cumsum(-1)
    point = (running[:, -1:] * column(rows.uniform).double()).long()
    return torch.searchsorted(running, point, right=True)[:, 0]


def _threshold(weights: torch.Tensor, measures: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """For each row, the largest threshold at which the measures of the weights that reach it add up to `target`.

    Floats in [0, 1] are ordered like their 30 low bits, so three histograms find it, a digit each.
    """
    keys = weights.view(torch.int32).long()
    found = torch.zeros_like(target)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        # Bin 0 takes what lies below the digits found so far and the last bin what lies above.
        bins = ((keys >> shift) - (found >> shift) + 1).clamp_(0, 2**_DIGIT_BITS + 1)
        histogram = measures.new_zeros(len(keys), 2**_DIGIT_BITS + 2).scatter_add_(1, bins, measures)
        reaching = histogram.flip(1).cumsum(1).flip(1)[:, 1:-1]
        found += ((reaching >= target).sum(1, keepdim=True) - 1).clamp_(min=0) << shift
    return found.int().view(torch.float32)
