"""Decides how far to draft, from the load and from how often each kind of guess has been right."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from bulkhead.speculation import model, suffix, text
from bulkhead.speculation.chain import Draft, DraftBudget
from bulkhead.speculation.ngram import LENGTHS

_FIRST_RATES = {
    "forced": {"forced": 0.9, "forced-end": 0.7, "habit": 0.8},
    "ngram": {f"ngram-{length}": length / (length + 2) for length in LENGTHS} | text.KINDS | {"value-end": 0.75},
    "suffix": {f"suffix-{length}": length / (length + 4) for length in suffix.LENGTHS} | {"suffix-disputed": 0.25},
    "model": model.KINDS,
}
_BOOKKEEPING_ROWS = 0.15
_MEMORY = 50  # guesses
_LEAST_LATE_CHANCE = 0.6


class DraftPolicy:
    """Keeps a record for each class of request: what holds for greedy JSON does not for a story."""

    def __init__(self, proposers: Collection[str], max_length: int, free_rows: int) -> None:
        first = {kind: rate for proposer in proposers for kind, rate in _FIRST_RATES[proposer].items()}
        self.max_length = max_length if first else 0
        self._rates: defaultdict[Hashable, dict[str, float]] = defaultdict(first.copy)
        self._free_rows = free_rows

    def budget(self, group: Hashable, running: int, room: int, late: bool = False) -> DraftBudget:
        """`room` is how many tokens the answer may still have.

        A wrong guess wastes a row. A right one saves its sequence a step's bookkeeping, and its share of the step's
        fixed cost: reading the weights, which is worth `free_rows` when alone and hides behind a larger batch's work.
        Where drafts come `late`, the next step counts on them, so a wrong guess also costs its sequence that step.
        """
        fixed = self._free_rows**2 / (self._free_rows + running)
        threshold = 1 / (1 + _BOOKKEEPING_ROWS + fixed / running)
        if late:
            threshold = max(threshold, _LEAST_LATE_CHANCE)
        return DraftBudget(min(self.max_length, room - 1), threshold, self._rates[group])

    def score(self, group: Hashable, draft: Draft, chosen: Sequence[int]) -> None:
        """`chosen` ends at the first wrong guess."""
        rates = dict(self._rates[group])  # budgets that are on their way to a helper keep the old one
        for guess, kind, token in zip(draft.tokens, draft.kinds, chosen, strict=False):
            rates[kind] += ((1 if guess == token else 0) - rates[kind]) / _MEMORY
        self._rates[group] = rates
