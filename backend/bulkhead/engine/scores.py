"""The logprobs of a prompt's own tokens, and a cache of them that lets a scored prompt reuse its prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.protocol.request import Logprobs

_CACHED_LOGPROBS = 1 << 18
"""With their alternatives. That is about 30 MB."""


@dataclass(slots=True)
class PromptScores:
    """Of the tokens at the positions from `first` up to `end`. Each comes from the logits of the position before."""

    first: int
    end: int
    alternatives: int
    logprobs: list[Logprobs] = field(default_factory=list)

    @property
    def position(self) -> int:
        """Of the next token to score."""
        return self.first + len(self.logprobs)

    @property
    def are_complete(self) -> bool:
        return self.position >= self.end

    def extend(self, logprobs: Sequence[Logprobs]) -> None:
        """They may have more alternatives than are wanted."""
        self.logprobs += [each._replace(top=each.top[: self.alternatives]) for each in logprobs]


class ScoreCache:
    """By the hash of a block, which covers all that decides the logprobs of its tokens."""

    def __init__(self) -> None:
        self._blocks: LRUCache[bytes, list[Logprobs]] = LRUCache(
            _CACHED_LOGPROBS, lambda logprobs: len(logprobs) * (1 + len(logprobs[0].top))
        )

    def fill(self, scores: PromptScores, hashes: Sequence[bytes]) -> None:
        """Add those that are known, except the last, so that the sequence still has a token to run."""
        for index in range(scores.position // BLOCK_SIZE, len(hashes)):
            known = self._blocks.get(hashes[index])
            if not known or len(known[0].top) < scores.alternatives:
                return
            rest = known[scores.position - (index + 1) * BLOCK_SIZE :]
            scores.extend(rest[: scores.end - 1 - scores.position])
            if scores.position < (index + 1) * BLOCK_SIZE:
                return

    def keep(self, scores: PromptScores, hashes: Sequence[bytes], since: int) -> None:
        """The blocks whose scores have become whole since that position."""
        for index in range(since // BLOCK_SIZE, scores.position // BLOCK_SIZE):
            start = max(1, index * BLOCK_SIZE)  # nothing predicts the first token
            if start >= scores.first:
                self._blocks[hashes[index]] = scores.logprobs[
                    start - scores.first : (index + 1) * BLOCK_SIZE - scores.first
                ]
