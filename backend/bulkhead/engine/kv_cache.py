"""What each sequence holds of the KV cache, and what it can take from the prefixes that others have computed."""

import collections.abc
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from bulkhead.engine.blocks import BlockContent, BlockPool, common_length
from bulkhead.engine.scores import ScoreCache
from bulkhead.engine.sequence import Sequence
from bulkhead.engine.slots import Slots
from bulkhead.model.batch import Ints, RecurrentState
from bulkhead.model.runner import Capacity, blocks_needed
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.protocol.request import Logprobs


@dataclass(slots=True)
class _BlockTable:
    """A sequence's blocks in one group of layers. It holds `row[first:end]`."""

    row: Ints
    """Its row of `Slots.block_tables`."""
    window: int | None
    first: int
    """The blocks before this one lie behind the sliding window."""
    end: int

    @property
    def held(self) -> list[int]:
        return self.row[self.first : self.end].tolist()

    def extend(self, blocks: list[int]) -> None:
        self.row[self.end : self.end + len(blocks)] = blocks
        self.end += len(blocks)


@dataclass(slots=True)
class _Entry:
    """What the cache knows of one sequence."""

    hashes: list[bytes]
    """Of its full blocks, as far as they have been needed."""
    salt: bytes
    """Stands before the first of `hashes`."""
    rope_length: int = 0
    """From `RopeScaling.length_of`."""
    # While it runs:
    tables: list[_BlockTable] = field(default_factory=list)
    reused_blocks: int = 0
    """How many of each table's blocks came from the prefix cache."""
    states: dict[int, RecurrentState] = field(default_factory=dict)
    """By position: those from before and after its last step."""
    snapshot_positions: tuple[int, ...] = ()
    """Where the prefix cache is to keep its recurrent state."""


class Prefix(NamedTuple):
    """What a waiting sequence can reuse, and what it needs besides. Lengths are in blocks."""

    length: int
    blocks: list[list[int]]
    """For each group of layers, the prefix's last blocks: all, or those within its window."""
    new_blocks: int
    missing_hashes: list[bytes]
    """Of its later blocks that could have come from the cache too."""
    shared_length: int
    """How far another sequence was the same. A recurrent model can reuse that only up to a snapshot of its state."""

    @property
    def cached(self) -> list[int]:
        return [block for blocks in self.blocks for block in blocks]


class KVCacheManager:
    def __init__(self, capacity: Capacity, slots: Slots, prefix_caching: bool) -> None:
        self.capacity = capacity
        self.slots = slots
        self.pool = BlockPool(capacity.blocks)
        self._prefix_caching = prefix_caching
        self._windows = capacity.windows
        self._entries: dict[Sequence, _Entry] = {}
        self._by_slot: dict[int, Sequence] = {}
        self._snapshots: OrderedDict[bytes, RecurrentState] = OrderedDict()
        self._scores = ScoreCache()

    def add(self, sequence: Sequence) -> None:
        self._entries[sequence] = _Entry(sequence.prompt.block_hashes.copy(), sequence.prompt.salt)
        self._by_slot[sequence.slot] = sequence

    def remove(self, sequence: Sequence) -> None:
        del self._entries[sequence], self._by_slot[sequence.slot]

    def holds(self, sequence: Sequence) -> bool:
        """Whether it has blocks, as it does exactly while it runs."""
        return sequence in self._entries and bool(self._entries[sequence].tables)

    def blocks_held(self, sequence: Sequence) -> int:
        return sum(table.end - table.first for table in self._entries[sequence].tables)

    def blocks_needed(self, tokens: int) -> int:
        return blocks_needed(tokens, self._windows, self.capacity.batch_tokens)

    def rope_length(self, sequence: Sequence) -> int:
        return self._entries[sequence].rope_length

    def update_rope(self, sequence: Sequence) -> bool:
        """Returns whether its length has changed its RoPE. Its keys are then void, and it gets hashes of their own."""
        entry, rope = self._entries[sequence], self.capacity.rope_scaling
        length = rope.length_of(len(sequence.prompt.token_ids), self.slots.length.item(sequence.slot)) if rope else 0
        if length == entry.rope_length:
            return False
        entry.rope_length, entry.hashes = length, []
        entry.salt = sequence.prompt.salt + length.to_bytes(4) if length else sequence.prompt.salt
        return True

    def next_hash(self, sequence: Sequence) -> bytes | None:
        """Of the first block that it has not computed, if another sequence could take that block from the cache."""
        hashes, index = self._entries[sequence].hashes, self.slots.computed.item(sequence.slot) // BLOCK_SIZE
        is_reusable = self._prefix_caching and index < min(len(hashes), self._reusable_blocks(sequence))
        return hashes[index] if is_reusable else None

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """The longest that all layers still have."""
        self.update_rope(sequence)
        reusable = self._hashes(sequence)[: self._reusable_blocks(sequence)] if self._prefix_caching else []
        if sequence.scores and self._prefix_caching:
            self._scores.fill(sequence.scores, self._hashes(sequence))
        hashes, found = reusable[: self._reusable_tokens(sequence) // BLOCK_SIZE], {}
        for group, window in sorted(enumerate(self._windows), key=lambda each: each[1] is not None):
            blocks = (self.pool.find(group, digest) for digest in hashes)
            found[group] = list(blocks if window else takewhile(lambda block: block is not None, blocks))
            del hashes[len(found[group]) :]
        length = self._longest_usable(hashes, found)
        position, tokens = length * BLOCK_SIZE, self.slots.length.item(sequence.slot)
        return Prefix(
            length=length,
            blocks=[
                [block or 0 for block in found[group][_first_needed(position, window) : length]]
                for group, window in enumerate(self._windows)
            ],
            new_blocks=sum(self._end_needed(tokens, position, window) - length for window in self._windows),
            missing_hashes=reusable[length:],
            shared_length=len(hashes),
        )

    def has_room(self, prefix: Prefix, leaving: Iterable[Sequence] = ()) -> bool:
        released = (block for sequence in leaving for table in self._entries[sequence].tables for block in table.held)
        return self.pool.can_allocate(prefix.new_blocks, prefix.cached, released)

    def start(self, sequence: Sequence, prefix: Prefix) -> list[tuple[int, int]]:
        """There must be room. Returns the blocks to copy, from and to, before it runs."""
        entry, position = self._entries[sequence], prefix.length * BLOCK_SIZE
        sources, copied_tokens = self._find_partial_block(sequence, prefix.length)
        self.pool.allocate(0, prefix.cached)
        for row, window, blocks in zip(
            self.slots.block_tables[:, sequence.slot], self._windows, prefix.blocks, strict=True
        ):
            first = prefix.length - len(blocks)
            entry.tables.append(table := _BlockTable(row, window, first, first))
            table.extend(blocks)
        entry.reused_blocks = prefix.length
        self.slots.roll_back(sequence.slot, position)
        self.grow(sequence)
        if self.capacity.recurrent:
            self._start_states(sequence, prefix)
        targets = [table.row.item(prefix.length) for table in entry.tables]
        copies = [(source, target) for source, target in zip(sources, targets, strict=False) if source != target]
        if any(source in targets for source, _ in copies):  # one copy would overwrite the source of another
            return []
        self.slots.roll_back(sequence.slot, position + copied_tokens)
        return copies

    def grow(self, sequence: Sequence, tokens: int = 0) -> bool:
        """Give up the blocks behind its windows, and take those for its next step and for `tokens` positions in all.

        Returns False, and takes none, if there is no room.
        """
        slot, tables = sequence.slot, self._entries[sequence].tables
        position = self.slots.scheduled.item(slot)
        tokens = max(tokens, self.slots.length.item(slot), position + 1)
        counts = []
        for table in tables:
            if table.window and (first := _first_needed(self.slots.computed.item(slot), table.window)) > table.first:
                self.pool.release(table.row[table.first : first].tolist())
                table.first = first
            counts.append(max(0, self._end_needed(tokens, position, table.window) - table.end))
        if sum(counts) > self.pool.free:
            return False
        for table, count in zip(tables, counts, strict=True):
            table.extend(self.pool.allocate(count))
        self.slots.allocated[slot] = min([table.end for table in tables]) * BLOCK_SIZE
        return True

    def states_for(self, sequence: Sequence, start: int, end: int) -> Mapping[int, RecurrentState]:
        """The recurrent state that a span starts from, and empty ones wherever a later step may have to start."""
        entry = self._entries[sequence]
        computed, length = self.slots.computed.item(sequence.slot), self.slots.length.item(sequence.slot)
        wanted = (*entry.snapshot_positions, max(length, start + 1), end)
        states: dict[int, RecurrentState] = {position: {} for position in wanted if start < position <= end}
        states[start] = entry.states[start]
        # The step in flight may yet fail or have its draft rejected. Any later state is of a step that was given up.
        entry.states = {at: state for at, state in entry.states.items() if computed <= at < start} | states
        return states

    def advance(self, slots: Ints, computed: Ints) -> None:
        """Record that a step has succeeded. Only now can others find what it computed."""
        if self.capacity.recurrent:  # a draft that was right only in part is computed again
            sequences = map(self._by_slot.__getitem__, slots.tolist())
            computed = np.array(list(map(self._last_state, sequences, computed.tolist())), np.int32)
        before, after = self.slots.computed[slots] // BLOCK_SIZE, computed // BLOCK_SIZE
        for index in np.flatnonzero(after > before).tolist() if self._prefix_caching else ():
            self._publish(self._by_slot[slots.item(index)], range(before.item(index), after.item(index)))
        self.slots.computed[slots] = computed

    def add_scores(self, sequence: Sequence, logprobs: list[Logprobs]) -> None:
        """Of its prompt's next tokens, from a step that has succeeded."""
        assert sequence.scores
        since = sequence.scores.position
        sequence.scores.extend(logprobs)
        if self._prefix_caching:
            self._scores.keep(sequence.scores, self._hashes(sequence), since)

    def truncate(self, sequence: Sequence, kept: int) -> bool:
        """After all but its first `kept` tokens were replaced. False if what it holds does not reach back that far."""
        entry, slot = self._entries[sequence], sequence.slot
        length, computed = self.slots.length.item(slot), self.slots.computed.item(slot)
        kept_blocks = kept // BLOCK_SIZE
        del entry.hashes[kept_blocks:]
        if not entry.tables:
            return True
        computed = min(computed, kept, length - 1)  # its last token must run, for the logits
        tail = [block for table in entry.tables for block in table.row[kept_blocks : table.end].tolist()]
        if gives_up_tail := any(map(self.pool.is_shared, tail)):  # such a block must not be overwritten
            computed = min(computed, kept_blocks * BLOCK_SIZE)
        if self.capacity.recurrent:
            if min(entry.states) > computed:
                return False
            computed = self._last_state(sequence, computed)
        if any(table.first > _first_needed(computed + 1, table.window) for table in entry.tables):
            return False
        if gives_up_tail:
            self.pool.release(tail)
            for table in entry.tables:
                table.end = kept_blocks
            self.slots.allocated[slot] = kept_blocks * BLOCK_SIZE
        self.slots.roll_back(slot, computed)
        return True

    def distrust(self, sequence: Sequence) -> None:
        """What it computed itself may be corrupt: keep that from later sequences."""
        entry = self._entries[sequence]
        for digest in entry.hashes[entry.reused_blocks : self.slots.computed.item(sequence.slot) // BLOCK_SIZE]:
            self._snapshots.pop(digest, None)
            for group in range(len(self._windows)):
                if (block := self.pool.find(group, digest)) is not None:
                    self.pool.forget(block)

    def release(self, sequence: Sequence) -> None:
        """The blocks of its last positions are the first to be evicted, in every group."""
        entry = self._entries[sequence]
        if sequence.scores and self._prefix_caching and not self.capacity.recurrent:
            self._publish_partial_block(sequence, sequence.scores.first - 1)
        by_position = sorted(place for table in entry.tables for place in enumerate(table.held, table.first))
        self.pool.release([block for _, block in by_position])
        entry.tables, entry.states = [], {}
        self.slots.allocated[sequence.slot] = 0
        self.slots.roll_back(sequence.slot, 0)

    def _reusable_blocks(self, sequence: Sequence) -> int:
        """Its last token is always computed, since its logits are needed."""
        return int(self.slots.length.item(sequence.slot) - 1) // BLOCK_SIZE

    def _reusable_tokens(self, sequence: Sequence) -> int:
        """It also needs the logits before each token that it has yet to score."""
        scored = sequence.next_scored
        return self.slots.length.item(sequence.slot) - 1 if scored is None else scored

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        entry = self._entries[sequence]
        return sequence.prompt.extend_hashes(entry.hashes, self.slots.tokens_of(sequence.slot), entry.salt)

    def _block_at(self, sequence: Sequence, index: int) -> tuple[bytes, collections.abc.Sequence[int]]:
        """The hash of the block before, and this block's tokens."""
        entry = self._entries[sequence]
        previous = entry.hashes[index - 1] if index else entry.salt
        return previous, sequence.prompt.block(self.slots.tokens_of(sequence.slot), index)

    def _publish(self, sequence: Sequence, indices: range) -> None:
        entry, tokens = self._entries[sequence], self.slots.tokens_of(sequence.slot)
        hashes = sequence.prompt.extend_hashes(entry.hashes, tokens, entry.salt)
        for index in indices:
            previous, block = hashes[index - 1] if index else entry.salt, sequence.prompt.block(tokens, index)
            for group, table in enumerate(entry.tables):
                self.pool.publish(table.row.item(index), BlockContent(group, hashes[index], previous, block))
            if (end := (index + 1) * BLOCK_SIZE) in entry.snapshot_positions:
                self._snapshots[hashes[index]] = entry.states[end]
                if len(self._snapshots) > self.capacity.snapshots:
                    self._snapshots.popitem(last=False)

    def _publish_partial_block(self, sequence: Sequence, length: int) -> None:
        """The continuations of a prompt are short beside the part of a block that each would compute again."""
        index, count = divmod(length, BLOCK_SIZE)
        if not count or self.slots.computed.item(sequence.slot) < length:
            return
        previous, tokens = self._block_at(sequence, index)
        digest = previous + repr(tokens := tokens[:count]).encode()
        for group, table in enumerate(self._entries[sequence].tables):
            if table.first <= index and not self.pool.is_shared(block := table.row.item(index)):
                self.pool.publish(block, BlockContent(group, digest, previous, tokens))

    def _find_partial_block(self, sequence: Sequence, index: int) -> tuple[list[int], int]:
        """A shared prefix seldom ends with a block. Find one for each group that starts alike, and for how many tokens.

        It is a block of the prefix cache, or the one that the sequence's parent is filling.
        """
        if self.capacity.recurrent or not self._prefix_caching:
            return [], 0
        previous, tokens = self._block_at(sequence, index)
        tokens = tokens[: self._reusable_tokens(sequence) - index * BLOCK_SIZE]
        similar = [self.pool.find_similar(group, previous, tokens) for group in range(len(self._windows))]
        blocks, count = [block for block, _ in similar], min(count for _, count in similar)
        if (parent := sequence.parent) and self.holds(parent):
            tables = self._entries[parent].tables
            computed = self.slots.computed.item(parent.slot) - index * BLOCK_SIZE
            if computed > count and all(table.first <= index for table in tables):
                parents_previous, parents_tokens = self._block_at(parent, index)
                common = common_length(tokens, parents_tokens[:computed]) if parents_previous == previous else 0
                if common > count:
                    blocks, count = [table.row.item(index) for table in tables], common
        return (blocks, count) if count else ([], 0)

    def _longest_usable(self, hashes: list[bytes], found: dict[int, list[int | None]]) -> int:
        """A prefix needs the blocks that each window still covers, and for a recurrent model a snapshot at its end."""
        length = len(hashes)
        while length:
            missing = [
                index
                for group, window in enumerate(self._windows)
                for index in (range(_first_needed(length * BLOCK_SIZE, window), length) if window else ())
                if found[group][index] is None
            ]
            if not missing and (not self.capacity.recurrent or hashes[length - 1] in self._snapshots):
                break
            length = min(missing, default=length - 1)
        return length

    def _start_states(self, sequence: Sequence, prefix: Prefix) -> None:
        """Snapshots are large, so there are two at most: where it parts from an earlier prompt, and near its end."""
        entry = self._entries[sequence]
        entry.states = {0: {}}
        if prefix.length:
            self._snapshots.move_to_end(digest := entry.hashes[prefix.length - 1])
            entry.states = {prefix.length * BLOCK_SIZE: self._snapshots[digest]}
        if self._prefix_caching:
            entry.snapshot_positions = prefix.shared_length * BLOCK_SIZE, self._reusable_blocks(sequence) * BLOCK_SIZE

    def _last_state(self, sequence: Sequence, position: int) -> int:
        """Where its last recurrent state up to `position` is."""
        return max(at for at in self._entries[sequence].states if at <= position)

    def _end_needed(self, tokens: int, position: int, window: int | None) -> int:
        """How many blocks a table needs for `tokens`. A sliding window gets them a step at a time, from `position`."""
        whole = -(-tokens // BLOCK_SIZE)
        if not window:
            return whole
        return min(whole, position // BLOCK_SIZE + 1 + -(-self.capacity.batch_tokens // BLOCK_SIZE))


def _first_needed(computed: int, window: int | None) -> int:
    """The first block that the last computed token sees, since that one may have to run again."""
    return max(0, computed - window) // BLOCK_SIZE if window else 0
