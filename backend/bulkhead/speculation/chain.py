"""Builds one draft from all proposers, so that a step can cross a key that is forced and a value that is copied."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from bulkhead.protocol.tokens import TokenTable
from bulkhead.speculation import suffix
from bulkhead.speculation.ngram import Ngrams
from bulkhead.speculation.text import TextLookup


class DraftBudget(NamedTuple):
    length: int
    threshold: float
    """A token is worth its row if its chance, with all before it, is at least this."""
    rates: Mapping[str, float]
    """How often each kind of guess is right. A kind that is missing is switched off."""
    looks_up: bool = True
    """Whether to search the prompt and the answer for a first guess."""


NO_DRAFT = DraftBudget(0, 1.0, {})


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    kinds: Sequence[str] = ()
    length: int = 0
    """How many tokens to run. One more may follow: a guess too unlikely to run, which is scored all the same."""


Hint = Sequence[tuple[Sequence[int], str]]
"""A draft model's or a head's continuation. For each place: its likeliest tokens in order, and the first's kind."""


class Walk(Protocol):
    """A guide that is advanced through the draft."""

    def forced(self) -> Sequence[int]: ...

    def habit(self) -> int | None:
        """The token that an earlier answer had at this place in a key."""

    def value_ending(self) -> int | None:
        """The token that would end the JSON string or number that is being written."""

    def allows(self, token: int) -> bool: ...

    def step(self, token: int) -> None: ...


class Lookups:
    """What looks for guesses in the prompt, the answer so far and the user's `earlier` answers."""

    def __init__(self, table: TokenTable, prompt: Sequence[int], earlier: str = "") -> None:
        self.earlier = earlier
        self.length = len(prompt)
        """How many tokens it has been given."""
        self.ngrams = Ngrams(prompt)
        self.text = TextLookup(table, prompt)

    def copy(self) -> "Lookups":
        twin = copy.copy(self)
        twin.ngrams, twin.text = copy.copy(self.ngrams), copy.copy(self.text)
        return twin

    def extend(self, tokens: Sequence[int]) -> None:
        self.length += len(tokens)
        self.ngrams.extend(tokens)
        self.text.extend(tokens)


def propose(budget: DraftBudget, lookups: Lookups, hint: Hint = (), walk: Walk | None = None) -> Draft:
    tokens: list[int] = []
    kinds: list[str] = []
    forced: list[int] = []
    chance = 1.0
    while len(tokens) < budget.length:
        if walk and not forced and "forced" in budget.rates:
            forced = list(walk.forced())
        if walk and forced and (habit := walk.habit()) is not None and habit != forced[0] and walk.allows(habit):
            sources, forced = [[(habit, "habit")]], []
        elif forced:
            # The last forced token often merges with what the model says next, so it has a record of its own.
            sources = [[(forced.pop(0), "forced" if forced else "forced-end")]]
        else:
            looked_up = _looked_up(budget.rates, lookups, tokens, walk) if budget.looks_up or tokens else []
            sources = [_hinted(hint, tokens), looked_up] if hint else [looked_up]
        if not (guess := _likeliest_allowed(sources, budget.rates, walk)):
            break
        token, kind = guess
        chance *= budget.rates[kind]
        if chance < budget.threshold:
            return Draft([*tokens, token], [*kinds, kind], len(tokens))
        if walk:
            walk.step(token)
        tokens.append(token)
        kinds.append(kind)
    return Draft(tokens, kinds, len(tokens))


def _likeliest_allowed(
    sources: list[list[tuple[int, str]]], rates: Mapping[str, float], walk: Walk | None
) -> tuple[int, str] | None:
    """Each source has its guesses in order."""
    best = None
    for guesses in sources:
        guess = next((each for each in guesses if not walk or walk.allows(each[0])), None)
        if guess and (not best or rates[guess[1]] > rates[best[1]]):
            best = guess
    return best


def _hinted(hint: Hint, draft: list[int]) -> list[tuple[int, str]]:
    """A hint holds for as long as the draft has the same tokens, whichever proposer gave them."""
    if len(draft) >= len(hint) or any(token != ranked[0] for token, (ranked, _) in zip(draft, hint, strict=False)):
        return []
    (first, *others), kind = hint[len(draft)]
    return [(first, kind), *((token, "model-masked") for token in others)]


def _looked_up(
    rates: Mapping[str, float], lookups: Lookups, draft: list[int], walk: Walk | None
) -> list[tuple[int, str]]:
    """The likeliest first."""
    guesses: list[tuple[int, str]] = []
    if lookups.earlier and (found := suffix.guess(lookups.earlier, lookups.ngrams.tail(draft, suffix.LENGTHS[-1]))):
        guesses.append(found)
    if "ngram-1" not in rates:
        return guesses
    if ngram := lookups.ngrams.guess(draft):
        guesses.append((ngram[0], f"ngram-{ngram[1]}"))
    if copied := lookups.text.guess(draft):
        guesses.append(copied)
        if walk and copied.kind == "text-after" and (ending := walk.value_ending()) is not None:
            guesses.append((ending, "value-end"))
    return sorted(guesses, key=lambda guess: -rates[guess[1]])
