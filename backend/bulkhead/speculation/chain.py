"""Builds one draft from all proposers, so that a step can cross a key that is forced and a value that is copied."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from bulkhead.speculation.ngram import Ngrams


class DraftBudget(NamedTuple):
    length: int
    threshold: float
    """A token is worth its row if its chance, with all before it, is at least this."""
    rates: Mapping[str, float]
    """How often each kind of guess is right. A kind that is missing is switched off."""


NO_DRAFT = DraftBudget(0, 1.0, {})


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    kinds: Sequence[str] = ()
    length: int = 0
    """How many tokens to run. One more may follow: a guess too unlikely to run, which is scored all the same."""


class Walk(Protocol):
    """A guide that is advanced through the draft."""

    def forced(self) -> Sequence[int]: ...

    def allows(self, token: int) -> bool: ...

    def step(self, token: int) -> None: ...


def propose(budget: DraftBudget, ngrams: Ngrams, hint: Sequence[int] = (), walk: Walk | None = None) -> Draft:
    """`hint` is the draft model's continuation."""
    tokens: list[int] = []
    kinds: list[str] = []
    forced: list[int] = []
    chance = 1.0
    while len(tokens) < budget.length:
        if walk and not forced and "forced" in budget.rates:
            forced = list(walk.forced())
        if forced:
            token = forced.pop(0)
            # The last forced token often merges with what the model says next, so it has a record of its own.
            kind = "forced" if forced else "forced-end"
        elif len(tokens) < len(hint) and tokens == list(hint[: len(tokens)]):
            token, kind = hint[len(tokens)], "model"
        elif "ngram-1" in budget.rates and (guess := ngrams.guess(tokens)):
            token, kind = guess[0], f"ngram-{guess[1]}"
        else:
            break
        if walk and not walk.allows(token):
            break
        chance *= budget.rates[kind]
        if chance < budget.threshold:
            return Draft([*tokens, token], [*kinds, kind], len(tokens))
        if walk:
            walk.step(token)
        tokens.append(token)
        kinds.append(kind)
    return Draft(tokens, kinds, len(tokens))
