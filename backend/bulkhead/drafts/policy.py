"""Decides how far to draft, from the load and from how often each kind of guess has been right."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from bulkhead.drafts.chain import Budget, Draft
from bulkhead.drafts.ngram import LENGTHS

_FIRST_RATES = {
    "forced": {"forced": 0.9, "forced-end": 0.7},
    "ngram": {f"ngram-{length}": length / (length + 2) for length in LENGTHS},
    "model": {"model": 0.6},
}
_MEMORY = 50  # guesses


class DraftPolicy:
    """Keeps a record for each class of request: what holds for greedy JSON does not for a story."""

    def __init__(self, proposers: Collection[str], max_length: int, free_rows: int) -> None:
        first = {kind: rate for proposer in proposers for kind, rate in _FIRST_RATES[proposer].items()}
        self.max_length = max_length if first else 0
        self._rates: defaultdict[Hashable, dict[str, float]] = defaultdict(first.copy)
        self._free_rows = free_rows

    def budget(self, group: Hashable, running: int, room: int) -> Budget:
        """`room` is how many tokens the answer may still have.

        A step costs about `free_rows + rows`. A wrong guess wastes a row, and a right one saves its sequence's share
        of the fixed part, so a guess pays when its chance is above running / (running + free_rows).
        """
        threshold = running / (running + self._free_rows)
        return Budget(min(self.max_length, room - 1), threshold, self._rates[group])

    def score(self, group: Hashable, draft: Draft, chosen: Sequence[int]) -> None:
        """`chosen` ends at the first wrong guess."""
        rates = dict(self._rates[group])  # budgets that are on their way to a helper keep the old one
        for guess, kind, token in zip(draft.tokens, draft.kinds, chosen, strict=False):
            rates[kind] += ((guess == token) - rates[kind]) / _MEMORY
        self._rates[group] = rates
