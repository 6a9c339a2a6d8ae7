"""Which running sequences make room for another."""

from collections import Counter
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Items
from typing import TypeVar

from bulkhead.engine.sequence import MaskState, Sequence
from bulkhead.fairness.tenant import Tenant, find_excess, largest_holder

S = TypeVar("S", bound=Sequence)


def for_any(candidates: Items[S]) -> S | None:
    """For a claim that cannot be refused: a stalled sequence, or else one of the tenant with the most blocks."""
    if not candidates:
        return None
    return _stalled(candidates) or _least_urgent(_of(largest_holder(_blocks_held(candidates)), candidates))


def for_place(claimant: S, running: Items[S], candidates: Items[S]) -> S | None:
    """A stalled sequence, or else one of a tenant that would still have as many places as the claimant's."""
    if stalled := _stalled(candidates):
        return stalled
    excess = find_excess(Counter(sequence.tenant for sequence in running), claimant.tenant, 1)
    return _least_urgent(_of(excess.tenant, candidates)) if excess else None


def for_blocks(claimant: S, need: int, running: Items[S], candidates: Items[S]) -> S | None:
    """As `for_place`, with the claimant at the `need` blocks that it is expected to reach."""
    if stalled := _stalled(candidates):
        return stalled
    if not (excess := find_excess(_blocks_held(running), claimant.tenant, need)):
        return None
    # Its tenant must keep as much, or have held twice as much. Otherwise the two would preempt each other in turn.
    surplus = excess.held - excess.claimed
    return _least_urgent(s for s in _of(excess.tenant, candidates) if surplus >= min(s.blocks_held, excess.claimed))


def for_short(claimant: S, peers: Iterable[S], needs_blocks: bool) -> S | None:
    """A sequence of a much larger request. `peers` are of the claimant's tenant or, if that runs none, of its key."""

    def yields(peer: S) -> bool:
        if peer.tenant == claimant.tenant:
            return peer.priority >= claimant.priority
        return not needs_blocks or len(peer.tokens) >= len(claimant.tokens)

    return _least_urgent(peer for peer in peers if claimant.is_short_beside(peer.request_size) and yields(peer))


def _stalled(candidates: Iterable[S]) -> S | None:
    return _least_urgent(sequence for sequence in candidates if sequence.mask_state is MaskState.STALLED)


def _least_urgent(sequences: Iterable[S]) -> S | None:
    return max(sequences, key=lambda s: (s.priority, not s.overtook, s.arrival), default=None)


def _of(tenant: Tenant, sequences: Iterable[S]) -> Iterator[S]:
    return (sequence for sequence in sequences if sequence.tenant == tenant)


def _blocks_held(sequences: Iterable[Sequence]) -> Counter[Tenant]:
    """A shared block counts for each sequence that holds it."""
    held: Counter[Tenant] = Counter()
    for sequence in sequences:
        held[sequence.tenant] += sequence.blocks_held
    return held
