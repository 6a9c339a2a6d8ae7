"""What each sequence holds of the cache, and what it can take from the prefixes that others have computed."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from bulkhead.engine.blocks import BlockContent, BlockPool
from bulkhead.engine.sequence import BlockTable, Sequence
from bulkhead.model.batch import RecurrentState, Span
from bulkhead.model.runner import Capacity, blocks_needed
from bulkhead.protocol.prompt import BLOCK_SIZE


class Prefix(NamedTuple):
    """What a waiting sequence can reuse, and what it needs besides."""

    length: int
    """In blocks."""
    tables: list[BlockTable]
    new_blocks: int
    shared_length: int
    """How far another sequence was the same. A recurrent model can reuse that only up to a snapshot of its state."""

    @property
    def cached(self) -> list[int]:
        return [block for table in self.tables for block in table.held]


@dataclass
class KVCacheManager:
    capacity: Capacity
    prefix_caching: bool

    def __post_init__(self) -> None:
        self.pool = BlockPool(self.capacity.blocks)
        self.copies: list[tuple[int, int]] = []
        """Blocks to copy, from and to and in this order, before the next step runs."""
        self._windows = self.capacity.windows
        self._has_windows = any(self._windows)
        self._snapshots: OrderedDict[bytes, RecurrentState] = OrderedDict()

    def blocks_needed(self, tokens: int) -> int:
        return blocks_needed(tokens, self._windows, self.capacity.batch_tokens)

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """The longest that all layers still have. The last token is always computed, since its logits are needed."""
        if self.prefix_caching:
            sequence.prompt.extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
        hashes, found = sequence.hashes[: (len(sequence.tokens) - 1) // BLOCK_SIZE], {}
        for group, window in sorted(enumerate(self._windows), key=lambda each: each[1] is not None):
            blocks = (self.pool.find(group, digest) for digest in hashes)
            found[group] = list(blocks if window else takewhile(lambda block: block is not None, blocks))
            del hashes[len(found[group]) :]
        length = self._longest_usable(hashes, found)
        tables = []
        for group, window in enumerate(self._windows):
            first = _first_needed(length * BLOCK_SIZE, window)
            held = [block or 0 for block in found[group][first:length]]
            tables.append(BlockTable(array("i", [0] * first + held), first))
        ends = (self._end_needed(len(sequence.tokens), length * BLOCK_SIZE, window) for window in self._windows)
        return Prefix(length, tables, sum(end - length for end in ends), len(hashes))

    def has_room(self, prefix: Prefix, leaving: Iterable[Sequence] = ()) -> bool:
        released = (block for sequence in leaving for table in sequence.tables for block in table.held)
        return self.pool.can_allocate(prefix.new_blocks, prefix.cached, released)

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        """There must be room."""
        # A shared prefix seldom ends with a block. The rest of it is copied from a block that starts alike.
        start, groups = prefix.length * BLOCK_SIZE, range(len(self._windows))
        similar = [self.pool.find_similar(group, *_block_at(sequence, prefix.length)) for group in groups]
        alike = (
            0 if self.capacity.recurrent else min(len(sequence.tokens) - 1 - start, *(count for _, count in similar))
        )
        sequence.tables, sequence.computed, sequence.reused_blocks = prefix.tables, start + alike, prefix.length
        self.pool.allocate(0, prefix.cached)
        self._grow(sequence, len(sequence.tokens))
        targets = [table.blocks[prefix.length] for table in sequence.tables]
        copies = [(source, target) for (source, _), target in zip(similar, targets, strict=True) if source != target]
        if any(source in targets for source, _ in copies):  # one copy would overwrite the source of another
            sequence.computed = start
        elif alike:
            self.copies += copies
        if self.capacity.recurrent:
            self._start_states(sequence, prefix)

    def grow(self, sequence: Sequence) -> bool:
        """Give up the blocks behind its windows, and take those for its next step. False if there is no room."""
        if not self._has_windows and len(sequence.tokens) <= len(sequence.tables[0].blocks) * BLOCK_SIZE:
            return True
        for table, window in zip(sequence.tables, self._windows, strict=True):
            if window and (first := _first_needed(sequence.computed, window)) > table.first:
                self.pool.release(table.blocks[table.first : first])
                table.first = first
        return self._grow(sequence, len(sequence.tokens))

    def grow_ahead(self, sequence: Sequence) -> bool:
        """As `grow`, for the step after the one in flight."""
        start = sequence.next_position
        if not self._has_windows and start < len(sequence.tables[0].blocks) * BLOCK_SIZE:
            return True
        return self.grow(sequence) and self._grow(sequence, start + 1)

    def span(self, sequence: Sequence, count: int, lookahead: int) -> Span:
        """Its next `count` tokens. A draft is not worth a preemption: it makes do with the blocks that are free."""
        start, fed_row = sequence.next_position, -1
        known = len(sequence.tokens)
        if start < known:
            tokens = sequence.tokens[start : start + count]
        else:
            tokens, known, fed_row = [0], start + 1, sequence.last_row
        sampled = int(start + count >= known)
        if sampled and (lookahead or start + count > known):
            draft = sequence.next_draft[: start + count - known]
            self._grow(sequence, known + len(draft) + lookahead)
            draft = draft[: min(len(table.blocks) for table in sequence.tables) * BLOCK_SIZE - known]
            tokens, sampled = tokens + draft, 1 + len(draft)
        if self.capacity.recurrent:
            end = start + len(tokens)
            later = [position for position in (*sequence.snapshot_positions, known, end) if start < position <= end]
            sequence.states = {start: sequence.states[start]} | {position: {} for position in later}
        tables = sequence.tables
        others = [table.blocks for table in tables[1:]] if len(tables) > 1 else ()
        span = Span(tokens, start, tables[0].blocks, sampled, others, sequence.states, 0, (), None, fed_row)
        if not sequence.prompt.images:
            return span
        images = sequence.image_rows(len(tokens), bidirectional=bool(self.capacity.bidirectional_tokens))
        return span._replace(images=images, prompt_positions=sequence.prompt_positions)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record that a step succeeded. Only now can others find what it computed."""
        if self.capacity.recurrent:  # a draft that was right only in part is computed again
            computed = _go_back(sequence, computed)
        if self.prefix_caching and sequence.computed // BLOCK_SIZE < computed // BLOCK_SIZE:
            self._publish(sequence, computed)
        sequence.computed = computed

    def _publish(self, sequence: Sequence, computed: int) -> None:
        for index in range(sequence.computed // BLOCK_SIZE, computed // BLOCK_SIZE):
            digest = sequence.prompt.extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)[index]
            for group, table in enumerate(sequence.tables):
                self.pool.publish(table.blocks[index], BlockContent(group, digest, *_block_at(sequence, index)))
            if (end := (index + 1) * BLOCK_SIZE) in sequence.snapshot_positions:
                self._snapshots[digest] = sequence.states[end]
                if len(self._snapshots) > self.capacity.snapshots:
                    self._snapshots.popitem(last=False)

    def rewind(self, sequence: Sequence) -> bool:
        """So that its last token is computed again. False if what it holds does not reach back that far."""
        sequence.in_flight.clear()
        computed = len(sequence.tokens) - 1
        if sequence.computed <= computed:
            return True
        if sequence.computed > len(sequence.tokens):  # others may already share the blocks with those tokens
            return False
        if self.capacity.recurrent:
            if min(sequence.states) > computed:
                return False
            computed = _go_back(sequence, computed)
        sequence.computed = computed
        pairs = zip(sequence.tables, self._windows, strict=True)
        return all(table.first <= _first_needed(computed + 1, window) for table, window in pairs)

    def distrust(self, sequence: Sequence) -> None:
        """What it computed itself may be corrupt: keep that from later sequences."""
        for digest in sequence.hashes[sequence.reused_blocks : sequence.computed // BLOCK_SIZE]:
            self._snapshots.pop(digest, None)
            for group in range(len(self._windows)):
                if (block := self.pool.find(group, digest)) is not None:
                    self.pool.forget(block)

    def release(self, sequence: Sequence) -> None:
        """The blocks of its last positions are the first to be evicted, in every group."""
        places = (
            (index, table.blocks[index]) for table in sequence.tables for index in range(table.first, len(table.blocks))
        )
        self.pool.release([block for _, block in sorted(places)])
        sequence.tables, sequence.states, sequence.computed = [], {}, 0
        sequence.in_flight.clear()

    def _longest_usable(self, hashes: list[bytes], found: dict[int, list[int | None]]) -> int:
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
        sequence.states = {0: {}}
        if prefix.length:
            self._snapshots.move_to_end(digest := sequence.hashes[prefix.length - 1])
            sequence.states = {sequence.computed: self._snapshots[digest]}
        last = (len(sequence.tokens) - 1) // BLOCK_SIZE
        sequence.snapshot_positions = (
            (prefix.shared_length * BLOCK_SIZE, last * BLOCK_SIZE) if self.prefix_caching else ()
        )

    def _end_needed(self, tokens: int, computed: int, window: int | None) -> int:
        """A sliding window gets its blocks a step at a time."""
        whole = -(-tokens // BLOCK_SIZE)
        return (
            min(whole, computed // BLOCK_SIZE + 1 + -(-self.capacity.batch_tokens // BLOCK_SIZE)) if window else whole
        )

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        pairs = zip(sequence.tables, self._windows, strict=True)
        start = sequence.next_position
        counts = [self._end_needed(tokens, start, window) - len(table.blocks) for table, window in pairs]
        if max(counts) <= 0:
            return True
        if not self.pool.can_allocate(sum(count for count in counts if count > 0)):
            return False
        for table, count in zip(sequence.tables, counts, strict=True):
            table.blocks.extend(self.pool.allocate(max(0, count)) or ())
        return True


def _first_needed(computed: int, window: int | None) -> int:
    """The first block that the last computed token sees, since that one may have to run again."""
    return max(0, computed - window) // BLOCK_SIZE if window else 0


def _go_back(sequence: Sequence, position: int) -> int:
    """To its last state at or before `position`."""
    sequence.states = {at: state for at, state in sequence.states.items() if at <= position}
    return max(sequence.states)


def _block_at(sequence: Sequence, index: int) -> tuple[bytes, list[int]]:
    """The hash of the block before, and this block's tokens."""
    parent = sequence.hashes[index - 1] if index else sequence.salt
    return parent, sequence.prompt.block(sequence.tokens, index)
