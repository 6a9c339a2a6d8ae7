"""The KV cache's blocks: who holds each, and which prefix a full one stands for."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class BlockContent(NamedTuple):
    """What a block stands for. One with fewer tokens than it has room for is found only by `find_similar`."""

    group: int
    """Of layers."""
    digest: bytes
    parent: bytes
    """The hash of the block before it; for the first, the prompt's salt."""
    tokens: Sequence[int]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of their common prefix."""
    differences = (index for index, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differences, min(len(first), len(second)))


class BlockPool:
    """A released block stays findable by its hash until its memory is needed, oldest first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so that untouched memory stays untouched
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[tuple[int, bytes], int] = {}
        self._by_start: dict[tuple[int, bytes, int], int] = {}  # the newest after each prefix and first token
        self._contents: dict[int, BlockContent] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def is_shared(self, block: int) -> bool:
        """Whether another sequence holds it, or could find it."""
        return self._holders[block] > 1 or block in self._contents

    def find(self, group: int, digest: bytes) -> int | None:
        return self._by_hash.get((group, digest))

    def find_similar(self, group: int, parent: bytes, tokens: Sequence[int]) -> tuple[int, int]:
        """A block after `parent` that starts like `tokens`, and for how many of them, which may be none."""
        if not tokens or (block := self._by_start.get((group, parent, tokens[0]))) is None:
            return 0, 0
        return block, common_length(tokens, self._contents[block].tokens)

    def can_allocate(self, count: int, cached: Sequence[int] = (), released: Iterable[int] = ()) -> bool:
        """Whether there is room to hold `cached` and `count` new blocks, were `released` let go first."""
        freed = {block for block, times in Counter(released).items() if times == self._holders[block]}
        reclaimed = [block for block in cached if block in self._idle or block in freed]
        return count + len(reclaimed) <= self.free + len(freed)

    def allocate(self, count: int, cached: Sequence[int] = ()) -> list[int]:
        """Hold `cached` and `count` new blocks. There must be room."""
        for block in cached:
            self._idle.pop(block, None)
        taken = [*cached, *(self._new_block() for _ in range(count))]
        for block in taken:
            self._holders[block] += 1
        return taken

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix is evicted from its end
            if not self._holders[block]:
                raise RuntimeError(f"block {block} was released twice")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._contents:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, content: BlockContent) -> None:
        """It replaces an idle block of the same content, which would be evicted sooner."""
        if (older := self._by_hash.get(key := (content.group, content.digest), -1)) in self._idle:
            del self._idle[older]
            self.forget(older)
            self._blank.append(older)
        if key not in self._by_hash:
            self._by_hash[key] = self._by_start[content.group, content.parent, content.tokens[0]] = block
            self._contents[block] = content

    def forget(self, block: int) -> None:
        """Let no later sequence find this block."""
        if content := self._contents.pop(block, None):
            del self._by_hash[content.group, content.digest]
            if self._by_start.get(start := (content.group, content.parent, content.tokens[0])) == block:
                del self._by_start[start]

    def _new_block(self) -> int:
        if self._blank:
            return self._blank.pop()
        block, _ = self._idle.popitem(last=False)
        self.forget(block)
        return block
