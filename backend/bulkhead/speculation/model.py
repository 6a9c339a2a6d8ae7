"""Guesses from a smaller model or a draft head, which has its own cache under the target's block tables.

Nothing here can make an answer wrong: a bad guess is only a short draft.
"""

import math
from dataclasses import dataclass, field, replace

from bulkhead.model.batch import Batch, Features, SampleRows, Span
from bulkhead.model.runner import Runner
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.speculation.chain import DraftBudget

_LEVELS = 5
KINDS = {f"model-{level}": (level + 0.5) / _LEVELS for level in range(_LEVELS)} | {"model-masked": 0.5}
"""With their first rates: by the probability that the drafter gives its guess, and where a guide has refused that."""
_CANDIDATES = 16
"""For each place of a guided draft. The guide's helper takes the likeliest that its mask allows."""
_USUAL_RATE = 0.6


@dataclass
class Guessing:
    """One sequence's part in `guess`."""

    span: Span
    """What the drafter runs next. It guesses if that samples."""
    budget: DraftBudget
    is_guided: bool
    hint: list[tuple[list[int], str]] = field(default_factory=list)
    chance: float = 1.0
    """That all guesses so far are right."""


def guess(runner: Runner, sequences: list[Guessing], features: Features, most: int) -> None:
    """Run their spans, which keep the cache in step with the target's, and then guess on while that pays.

    `features` are for a head: the target's, for each token of the spans.
    """
    is_head, token_ids = runner.capacity.is_head, runner.capacity.token_ids
    are_own, cost = False, runner.capacity.guess_cost
    while sequences:
        batch = replace(Batch.of([each.span for each in sequences]), features=features, features_are_own=are_own)
        forward = runner.forward(batch)
        if not (sequences := [each for each in sequences if each.span.samples]):
            return
        rows = SampleRows.of(len(sequences), logprobs=[_CANDIDATES if each.is_guided else 0 for each in sequences])
        sampled, going_on = forward.sample(rows).wait(), []
        for row, (sequence, token) in enumerate(zip(sequences, sampled.tokens, strict=True)):
            if token < 0:
                continue
            report = sampled.logprobs[row]
            ranked = [token, *(other for other, _ in report.top if other != token)]
            _add(sequence, [token_ids[each] for each in ranked] if token_ids else ranked, math.exp(report.logprob))
            if _is_worth_another(sequence, most, cost):
                going_on.append(row)
        sequences = [sequences[row] for row in going_on]
        if is_head and sequences:
            features, are_own = forward.features()[batch.sampled[going_on]], True


def _add(sequence: Guessing, ranked: list[int], probability: float) -> None:
    kind, span = f"model-{min(int(probability * _LEVELS), _LEVELS - 1)}", sequence.span
    sequence.hint.append((ranked, kind))
    sequence.chance *= sequence.budget.rates.get(kind, 0)
    sequence.span = Span(ranked[:1], span.start + len(span.tokens), span.block_tables, samples=1)


def _is_worth_another(sequence: Guessing, most: int, cost: float) -> bool:
    span, budget = sequence.span, sequence.budget
    has_room = len(sequence.hint) < min(most, budget.length) and span.start < len(span.block_tables[0]) * BLOCK_SIZE
    return has_room and sequence.chance * _USUAL_RATE >= budget.threshold + cost
