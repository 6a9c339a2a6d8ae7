"""Which running sequence makes room for another. A stalled one always goes first."""

from collections import Counter
from collections.abc import Iterable, Iterator

from bulkhead.engine.kv_cache import KVCacheManager
from bulkhead.engine.sequence import Sequence
from bulkhead.engine.slots import MaskState
from bulkhead.fairness.tenant import Tenant, find_excess, largest_holder


class VictimChooser:
    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._slots = cache.slots

    def is_stalled(self, sequence: Sequence) -> bool:
        return bool(self._slots.mask_state.item(sequence.slot) == MaskState.STALLED)

    def for_any(self, candidates: list[Sequence]) -> Sequence | None:
        """For a claim that cannot be refused: a sequence of the tenant with the most blocks."""
        if not candidates:
            return None
        return self._stalled(candidates) or _least_urgent(_of(largest_holder(self._blocks(candidates)), candidates))

    def for_place(self, claimant: Sequence, running: list[Sequence], candidates: list[Sequence]) -> Sequence | None:
        """A sequence of a tenant that would still have as many places as the claimant's."""
        if stalled := self._stalled(candidates):
            return stalled
        excess = find_excess(Counter(sequence.tenant for sequence in running), claimant.tenant, 1)
        return _least_urgent(_of(excess.tenant, candidates)) if excess else None

    def for_blocks(
        self, claimant: Sequence, need: int, running: list[Sequence], candidates: list[Sequence]
    ) -> Sequence | None:
        """A sequence of a tenant that holds more blocks than the claimant's would, with the `need` that it expects."""
        if stalled := self._stalled(candidates):
            return stalled
        if not (excess := find_excess(self._blocks(running), claimant.tenant, need)):
            return None
        # Its tenant must keep as much, or have held twice as much. Otherwise the two would preempt each other in turn.
        surplus, theirs = excess.held - excess.claimed, _of(excess.tenant, candidates)
        return _least_urgent(each for each in theirs if surplus >= min(self._cache.blocks_held(each), excess.claimed))

    def for_short(self, claimant: Sequence, peers: Iterable[Sequence], needs_blocks: bool) -> Sequence | None:
        """Among `peers`, a sequence of a request that is much larger than the claimant's."""

        def yields(peer: Sequence) -> bool:
            if peer.tenant == claimant.tenant:
                return peer.priority >= claimant.priority
            return not needs_blocks or bool(self._slots.length[peer.slot] >= self._slots.length[claimant.slot])

        return _least_urgent(peer for peer in peers if claimant.is_short_beside(peer.request_size) and yields(peer))

    def _stalled(self, candidates: list[Sequence]) -> Sequence | None:
        return _least_urgent(filter(self.is_stalled, candidates))

    def _blocks(self, sequences: list[Sequence]) -> Counter[Tenant]:
        """How many each tenant holds. A shared block counts for each sequence that holds it."""
        held: Counter[Tenant] = Counter()
        for sequence in sequences:
            held[sequence.tenant] += self._cache.blocks_held(sequence)
        return held


def _least_urgent(sequences: Iterable[Sequence]) -> Sequence | None:
    return max(sequences, key=lambda each: (each.priority, not each.overtook, each.arrival), default=None)


def _of(tenant: Tenant, sequences: Iterable[Sequence]) -> Iterator[Sequence]:
    return (sequence for sequence in sequences if sequence.tenant == tenant)
