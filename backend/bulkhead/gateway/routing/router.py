"""Which worker gets a request, and whether it also gets the prompt's ids."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bulkhead.gateway.routing.worker import Worker
from bulkhead.protocol.prompt import TokenPrompt

BLOCKS_PER_REQUEST = 4
"""The rate of exchange: one more open request weighs as much as this many cached blocks of 16 tokens."""
SPILL_REQUESTS = 8
"""However long a worker's prefix, it gets no more than twice the lightest load and this many."""

WriteBack = Literal["forwarded", "no_ids", "estimate", "other_fingerprint"]


@dataclass(frozen=True)
class RoutedPrompt:
    tokens: array
    hashes: list[bytes]
    exact: bool

    @classmethod
    def of(cls, prompt: TokenPrompt, exact: bool) -> "RoutedPrompt":
        return cls(prompt.packed, prompt.block_hashes, exact)


@dataclass(frozen=True)
class Placement:
    worker: Worker
    matched_blocks: int
    write_back: WriteBack
    """Anything but `forwarded` is the reason why the worker renders for itself."""


class Router:
    def __init__(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self._turn = 0

    def place(self, workers: Sequence[Worker], ids: RoutedPrompt | None) -> Placement:
        """Without ids, by load alone. Equals take turns."""
        self._turn += 1
        first = self._turn % len(workers)
        most = 2 * min(worker.load for worker in workers) + SPILL_REQUESTS
        matches = {
            worker: worker.prefixes.match(ids.hashes) if ids else 0
            for worker in (*workers[first:], *workers[:first])
            if worker.load <= most
        }
        worker = max(matches, key=lambda worker: matches[worker] - BLOCKS_PER_REQUEST * worker.load)
        if ids and len(ids.tokens) < worker.status["max_model_len"]:  # one that it will refuse evicts nothing
            worker.prefixes.add(ids.hashes)
        return Placement(worker, matches[worker], self._write_back(worker, ids))

    def _write_back(self, worker: Worker, ids: RoutedPrompt | None) -> WriteBack:
        if not ids:
            return "no_ids"
        if not ids.exact:
            return "estimate"
        return "forwarded" if worker.status.get("fingerprint") == self.fingerprint else "other_fingerprint"
