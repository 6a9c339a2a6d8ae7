"""What a worker probably has in its prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile


class PrefixIndex:
    """The hashes of the blocks that were sent to one worker. It forgets in the order in which the worker evicts."""

    def __init__(self, capacity: int = 0) -> None:
        self._capacity = capacity
        self._hashes: OrderedDict[bytes, None] = OrderedDict()

    def match(self, hashes: Sequence[bytes]) -> int:
        """How many blocks from the start it has."""
        return sum(1 for _ in takewhile(self._hashes.__contains__, hashes))

    def add(self, hashes: Sequence[bytes]) -> None:
        for digest in reversed(hashes):  # a prefix is evicted from its end
            self._hashes[digest] = None
            self._hashes.move_to_end(digest)
        while len(self._hashes) > self._capacity:
            self._hashes.popitem(last=False)
