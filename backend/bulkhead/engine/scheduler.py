"""Plans each step: which sequences run, with their places and blocks, and who is preempted for whom."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from bulkhead.engine.images import ImageEncoder
from bulkhead.engine.kv_cache import KVCacheManager, Prefix
from bulkhead.engine.plan import StepPlan
from bulkhead.engine.preemption import VictimChooser
from bulkhead.engine.sequence import EXPECTED_TOKENS, Sequence, by_age, slots_of
from bulkhead.engine.slots import Bools
from bulkhead.engine.tenants import TenantQueue, largest_share, smallest_share
from bulkhead.engine.token_budget import AwaitsPrefix, NoRoom, Started, TokenBudget, whole_decodes
from bulkhead.fairness.tenant import Tenant
from bulkhead.model.batch import Batch, Ints, SpanContext
from bulkhead.protocol.prompt import BLOCK_SIZE

MAX_SETBACKS = 32
"""A sequence that has lost blocks to others this often takes them from anyone, and keeps them until it ends."""


class Scheduler:
    """Tenants share the places and the blocks. Within a tenant, half of the places may go to short requests."""

    def __init__(self, cache: KVCacheManager, lookahead: int = 0, images: ImageEncoder | None = None) -> None:
        """`lookahead`: how many more positions to reserve, where there is room, for a draft model to write to."""
        self.cache = cache
        self.running: list[Sequence] = []
        self.num_waiting = 0
        self.preemptions = 0
        self.suspects: dict[Sequence, int] = {}
        """The sequences of a failed step, with how many tokens each ran. Each runs alone before any other step."""
        self._capacity = cache.capacity
        self._slots = cache.slots
        self._lookahead = lookahead
        self._images = images
        self._victims = VictimChooser(cache)
        self._tenants: dict[Tenant, TenantQueue] = {}
        self._arrivals = itertools.count()
        self._step = 0
        self._started: set[Sequence] = set()
        """In this step."""
        self._copies: list[tuple[int, int]] = []
        """What they need copied."""
        self._short_of_blocks: set[Sequence] = set()
        self._protected: Sequence | None = None
        self._adapted = self._scoring = 0
        """How many sequences have an adapter, and how many have scores. Most steps need not look for either."""

    def add(self, sequence: Sequence) -> None:
        sequence.slot = self._slots.occupy(sequence.prompt.packed, sequence.max_tokens, sequence.sampling_cost)
        sequence.arrival = next(self._arrivals)
        self.cache.add(sequence)
        self._count(sequence, 1)
        if sequence.tenant not in self._tenants:
            self._tenants[sequence.tenant] = TenantQueue(sequence.tenant, self._step)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        queue = self._tenants[sequence.tenant]
        if self.cache.holds(sequence):
            self._stop_running(sequence)
        else:
            self._dequeue(sequence)
        if not queue.running and not queue.waiting:
            del self._tenants[sequence.tenant]
        self.cache.remove(sequence)
        self._count(sequence, -1)
        self._slots.vacate(sequence.slot)

    def preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay in the prefix cache for as long as nobody needs the memory."""
        self._stop_running(sequence)
        self._enqueue(sequence)
        self.preemptions += 1

    def truncate(self, sequence: Sequence, length: int, replacement: Iterable[int] = ()) -> None:
        """Replace its tokens after the first `length`. That costs at most a block of recomputation.

        Only a sliding window or a recurrent state may have moved too far, and then it goes back through the queue.
        """
        self._slots.truncate(sequence.slot, length, list(replacement))
        if not self.cache.truncate(sequence, length):
            self.preempt(sequence)

    def schedule(self, max_tokens: int) -> StepPlan:
        """A step that is still in flight is assumed to succeed, and to accept all of its drafts."""
        self._step += 1
        runnable, slots = self._grow_running()
        if self._images:
            self._images.abandon_unwanted()
        while self.suspects:
            suspect, tokens = self.suspects.popitem()
            if suspect in runnable:
                slots = slots_of([suspect])
                return self._plan([suspect], slots, np.minimum(tokens, self._slots.pending(slots)), is_retry=True)
        if self._capacity.stages > 1:
            runnable, slots = self._share_of_pipeline(runnable, slots)
        certain_share = largest_share(max_tokens) if len(self._tenants) == 1 else smallest_share(max_tokens)
        if not self.num_waiting and (lengths := whole_decodes(self.cache, slots, certain_share)) is not None:
            for queue in self._tenants.values():
                queue.last_step = self._step
            return self._plan(runnable, slots, lengths)
        budget = TokenBudget(max_tokens, self._step, self.cache, self._images, self._try_start)
        budget.spend(runnable, self._tenants.values())
        self._started.clear()
        lengths = np.fromiter(budget.granted.values(), np.int32)
        return self._plan(list(budget.granted), slots_of(budget.granted), lengths, budget.tower_tokens)

    def _count(self, sequence: Sequence, change: int) -> None:
        if sequence.adapter:
            self._adapted += change
        if sequence.scores:
            self._scoring += change

    def _grow_running(self) -> tuple[list[Sequence], Ints]:
        """Give each running sequence the blocks for its next tokens. Returns those that can run, and their slots."""
        if self._capacity.rope_scaling:
            for sequence in [sequence for sequence in self.running if self.cache.update_rope(sequence)]:
                self.preempt(sequence)
        state, running = self._slots, self.running.copy()
        slots = slots_of(running)
        next_position, in_flight = state.scheduled[slots], state.in_flight(slots)
        can_join = next_position < state.max_length[slots] - 1  # or the step in flight samples its last token
        if self._capacity.stages > 1:  # the first stage needs each token before the last has sampled it
            can_join &= next_position < state.length[slots]
        lacks_blocks = can_join & (np.maximum(state.length[slots], next_position + 1) > state.allocated[slots])
        preemptions = self.preemptions
        for index in np.flatnonzero(lacks_blocks & ~in_flight).tolist():
            while self.cache.holds(running[index]) and not self.cache.grow(running[index]):
                self._preempt_for_blocks(self._victims.for_any(self._preemptible()) or running[index])
        for index in np.flatnonzero(lacks_blocks & in_flight).tolist():  # running ahead is not worth a preemption
            can_join[index] = self.cache.holds(running[index]) and self.cache.grow(running[index])
        can_join &= state.has_mask_in_time(slots)
        if self.preemptions != preemptions:
            can_join &= list(map(self.cache.holds, running))
        return list(itertools.compress(running, can_join.tolist())), slots[can_join]

    def _share_of_pipeline(self, runnable: list[Sequence], slots: Ints) -> tuple[list[Sequence], Ints]:
        """As many as leave each step in flight an equal part of the running sequences. They take turns."""
        most = -(-len(self.running) // self._capacity.stages)
        if len(runnable) <= most:
            return runnable, slots
        chosen = np.sort(self._slots.last_step[slots].argsort(kind="stable")[:most])
        return [runnable[index] for index in chosen.tolist()], slots[chosen]

    def _plan(
        self,
        sequences: list[Sequence],
        slots: Ints,
        lengths: Ints,
        tower_tokens: Mapping[Sequence, int] | None = None,
        is_retry: bool = False,
    ) -> StepPlan:
        state = self._slots
        starts, pending = state.scheduled[slots], state.pending(slots)
        lengths = self._fit_drafts(sequences, slots, starts, lengths, reaches_end=lengths >= pending)
        samples = np.maximum(0, lengths - pending + 1)
        batch = self._batch(sequences, slots, starts, lengths, samples) if sequences else None
        if batch and self._scoring:
            batch = self._with_targets(batch, sequences)
        state.launch(self._step, slots, lengths, samples)
        copies, self._copies = self._copies, []
        return StepPlan(
            copies=copies,
            batch=batch,
            tower_tokens=tower_tokens or {},
            is_retry=is_retry,
            sequences=sequences,
            slots=slots,
            epochs=state.epoch[slots],
            starts=starts,
            lengths=lengths,
            samples=samples,
        )

    def _fit_drafts(
        self, sequences: list[Sequence], slots: Ints, starts: Ints, lengths: Ints, reaches_end: Bools
    ) -> Ints:
        """A draft is not worth a preemption, so it is cut to the blocks that are free. Returns the new lengths."""
        wanted = np.minimum(starts + lengths + self._lookahead, self._slots.max_length[slots])
        for index in np.flatnonzero(reaches_end & (wanted > self._slots.allocated[slots])).tolist():
            self.cache.grow(sequences[index], wanted.item(index))
        ends = np.minimum(starts + lengths, self._slots.allocated[slots])
        ends = np.minimum(ends, self._slots.max_length[slots] - 1)  # with no answer, the prompt's last token never runs
        if (rope := self._capacity.rope_scaling) and rope.kind == "longrope":  # no draft crosses its threshold
            ends = np.where(self._slots.length[slots] > rope.threshold, ends, np.minimum(ends, rope.threshold))
        return ends - starts

    def _batch(self, sequences: list[Sequence], slots: Ints, starts: Ints, lengths: Ints, samples: Ints) -> Batch:
        state, ends, contexts = self._slots, starts + lengths, {}
        if self._capacity.recurrent or self._capacity.rope_scaling or self._images or self._adapted:
            spans = zip(sequences, starts.tolist(), ends.tolist(), strict=True)
            contexts = dict(enumerate(itertools.starmap(self._context, spans)))
        return Batch.from_columns(
            state.read(slots, starts, lengths),
            first_positions=starts,
            lengths=lengths,
            samples=samples,
            fed_rows=np.where(starts >= state.length[slots], state.last_row[slots], -1),
            block_tables=state.block_tables[:, slots, : -(-ends.max() // BLOCK_SIZE)],
            contexts=contexts,
        )

    def _with_targets(self, batch: Batch, sequences: list[Sequence]) -> Batch:
        """It also scores the tokens of the prompts that ask for that."""
        scored, targets, alternatives = [], [], 0
        for sequence, place in zip(sequences, batch.places(), strict=True):
            if sequence.scores and sequence.next_scored is not None:
                positions = batch.positions[place]
                offsets = np.flatnonzero((positions >= sequence.next_scored) & (positions < sequence.scores.end - 1))
                scored.append((place.start + offsets).astype(np.int32))
                targets.append(self._slots.tokens[sequence.slot, positions[offsets] + 1])
                alternatives = max(alternatives, sequence.scores.alternatives)
        if not scored:
            return batch
        return replace(batch, scored=np.concatenate(scored), targets=np.concatenate(targets), alternatives=alternatives)

    def _context(self, sequence: Sequence, start: int, end: int) -> SpanContext:
        bidirectional = bool(self._capacity.bidirectional_tokens)
        return SpanContext(
            states=self.cache.states_for(sequence, start, end) if self._capacity.recurrent else {},
            rope_length=self.cache.rope_length(sequence),
            images=self._images.rows(sequence, start, end, bidirectional) if self._images else (),
            prompt_positions=sequence.prompt_positions,
            adapter=sequence.adapter.weights if sequence.adapter else None,
        )

    def _try_start(self, sequence: Sequence, overtaking: bool, underway: set[bytes]) -> Started | NoRoom | AwaitsPrefix:
        if overtaking and len(self.running) + 1 >= self._capacity.sequences and not self._may_overtake(sequence):
            return NoRoom()
        prefix = self.cache.find_prefix(sequence)
        if not underway.isdisjoint(prefix.missing_hashes):
            return AwaitsPrefix()
        short_of_blocks = not self.cache.has_room(prefix)
        victims = self._choose_victims(sequence, prefix, overtaking)
        if victims is None:
            if short_of_blocks:
                self._short_of_blocks.add(sequence)
            return NoRoom()
        for victim in victims:
            if short_of_blocks:
                self._preempt_for_blocks(victim)
            else:
                self.preempt(victim)
        if self._protected is None and sequence.setbacks >= MAX_SETBACKS:
            self._protected = sequence
        sequence.overtook = overtaking
        self._start_running(sequence, prefix)
        return Started(victims)

    def _choose_victims(self, claimant: Sequence, prefix: Prefix, overtaking: bool) -> list[Sequence] | None:
        """Those whose preemption gives `claimant` a place and its blocks; None if the rules do not allow enough."""
        victims: list[Sequence] = []
        while True:
            needs_blocks = not self.cache.has_room(prefix, victims)
            if not needs_blocks and len(self.running) - len(victims) < self._capacity.sequences:
                return victims
            running = [sequence for sequence in self.running if sequence not in victims]
            candidates = [sequence for sequence in self._preemptible() if sequence not in victims]
            if claimant.setbacks >= MAX_SETBACKS and self._protected is None:
                victim = self._victims.for_any(candidates)
            elif needs_blocks:
                expected = self._slots.length[claimant.slot] + min(
                    int(self._slots.room(claimant.slot)), EXPECTED_TOKENS
                )
                victim = self._victims.for_blocks(claimant, self.cache.blocks_needed(expected), running, candidates)
            else:
                victim = self._victims.for_place(claimant, running, candidates)
            if not victim and overtaking:
                victim = self._victims.for_short(claimant, set(self._peers(claimant)) & set(candidates), needs_blocks)
            if not victim:
                return None
            victims.append(victim)

    def _preemptible(self) -> list[Sequence]:
        spared = self._started
        if self._protected and not self._victims.is_stalled(self._protected):
            spared = spared | {self._protected}
        return [sequence for sequence in self.running if sequence not in spared]

    def _peers(self, sequence: Sequence) -> list[Sequence]:
        """The running sequences of its tenant or, if that runs none, of its key."""
        own = self._tenants[sequence.tenant].running
        return own or [other for other in self.running if other.tenant.key == sequence.tenant.key]

    def _may_overtake(self, sequence: Sequence) -> bool:
        """When places are scarce, half of them stay with the oldest requests, so that none of those is starved."""
        peers = self._peers(sequence)
        overtakers = [peer for peer in peers if peer.overtook]
        return 2 * (len(overtakers) + 1) <= len(peers)

    def _preempt_for_blocks(self, sequence: Sequence) -> None:
        if not self._victims.is_stalled(sequence):
            sequence.setbacks += 1
        self.preempt(sequence)

    def _start_running(self, sequence: Sequence, prefix: Prefix) -> None:
        self._dequeue(sequence)
        self.running.append(sequence)
        self._tenants[sequence.tenant].running.append(sequence)
        self._started.add(sequence)
        self._copies += self.cache.start(sequence, prefix)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = self._slots.computed.item(sequence.slot)
            sequence.timeline.end("queue")
        for other in self._short_of_blocks:
            if other.tenant != sequence.tenant or by_age(other) < by_age(sequence):
                other.setbacks += 1

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._tenants[sequence.tenant].running.remove(sequence)
        self.cache.release(sequence)
        if self._images:
            self._images.release(sequence)
        if sequence is self._protected:
            self._protected, sequence.setbacks = None, 0

    def _enqueue(self, sequence: Sequence) -> None:
        self._tenants[sequence.tenant].enqueue(sequence)
        self.num_waiting += 1

    def _dequeue(self, sequence: Sequence) -> None:
        self._tenants[sequence.tenant].dequeue(sequence)
        self._short_of_blocks.discard(sequence)
        self.num_waiting -= 1
