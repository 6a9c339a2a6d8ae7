"""The thread that runs an embedding model. Tenants, and each one's requests, take turns to put texts in a batch."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from bulkhead.embedding.texts import Texts
from bulkhead.engine.watchdog import Watchdog
from bulkhead.errors import BusyError, Failure, InternalError, StoppedError
from bulkhead.fairness.queue import FairQueue
from bulkhead.fairness.tenant import Tenant, find_excess
from bulkhead.model.batch import Floats
from bulkhead.protocol.stats import Stats
from bulkhead.protocol.timing import Timeline

log = logging.getLogger(__name__)

MAX_OPEN_TOKENS = 1 << 21
_TOKENS_PER_REQUEST = 256
"""What a request counts for beyond its tokens, so that their number is bounded too."""
_PIECES_PER_STEP = 4
_MOST_PADDING = 64
"""Tokens. Another forward pass costs about as much."""
_FULL = "too many texts are waiting for their embeddings; try again later"

Embed = Callable[[Sequence[Sequence[int]], int], Floats]


@dataclass(eq=False)
class EmbeddingJob:
    texts: Texts
    tenant: Tenant
    write: Callable[[Floats], bytes]
    """Each vector becomes text as it is made, so that a large response holds up no other."""
    on_end: Callable[[list[bytes] | Failure | None], None]
    """Gets the vectors in order, or None if it is cancelled. It is called once, and must not block."""
    timeline: Timeline = field(default_factory=Timeline)
    vectors: dict[int, bytes] = field(default_factory=dict)
    tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = sum(map(len, self.texts.token_ids))


class _Text(NamedTuple):
    job: EmbeddingJob
    position: int
    token_ids: Sequence[int]


class Batcher:
    def __init__(self, embed: Embed, batch_tokens: int, timeout: float) -> None:
        self.stop_reason: str | None = None
        self._embed = embed
        self._batch_tokens = batch_tokens
        self._changed = threading.Condition()
        self._queue: FairQueue[EmbeddingJob] = FairQueue()
        self._pieces: dict[EmbeddingJob, list[list[_Text]]] = {}
        """Of each open job, those that are yet to run."""
        self._held: Counter[Tenant] = Counter()
        self._running = self._tokens = 0
        self._watchdog = Watchdog(
            timeout, lambda: self.stop(f"a step has hung for {timeout:g} s (step_timeout_seconds)")
        )
        threading.Thread(target=self._run, name="embedding", daemon=True).start()

    def submit(self, job: EmbeddingJob) -> None:
        """Either raises, or sees to it that the job ends."""
        pieces = list(self._split(job))
        with self._changed:
            if self.stop_reason:
                raise StoppedError(self.stop_reason)
            size = job.tokens + _TOKENS_PER_REQUEST
            while self._held.total() + size > MAX_OPEN_TOKENS:
                if not (excess := find_excess(self._held, job.tenant, size)):
                    raise BusyError(_FULL)
                self._end(
                    next(each for each in reversed(self._pieces) if each.tenant == excess.tenant), BusyError(_FULL)
                )
            self._held[job.tenant] += size
            self._pieces[job] = pieces
            self._queue.push(job.tenant, job)
            self._changed.notify()

    def cancel(self, job: EmbeddingJob) -> None:
        self._end(job, None)

    def stats(self) -> Stats:
        return Stats(max(0, len(self._pieces) - self._running), self._running, prompt_tokens=self._tokens)

    def stop(self, reason: str = "the server is shutting down") -> None:
        """Fail every open job and every later one."""
        with self._changed:
            self.stop_reason = self.stop_reason or reason
            for job in list(self._pieces):
                self._end(job, StoppedError(self.stop_reason))
        self._watchdog.close()

    def close(self, drain_seconds: float = 0) -> None:
        deadline = time.monotonic() + drain_seconds
        while self._pieces and time.monotonic() < deadline:
            time.sleep(0.02)
        self.stop()

    def _split(self, job: EmbeddingJob) -> Iterator[list[_Text]]:
        """Into the pieces that it adds to a batch in one turn, each with texts of about one length."""
        piece, tokens = [], 0
        for position, token_ids in sorted(enumerate(job.texts.token_ids), key=lambda each: len(each[1])):
            piece.append(_Text(job, position, token_ids))
            if (tokens := tokens + len(token_ids)) * _PIECES_PER_STEP >= self._batch_tokens:
                yield piece
                piece, tokens = [], 0
        if piece:
            yield piece

    def _run(self) -> None:
        try:
            while not self.stop_reason:
                self._watchdog.beat()
                for batch in _by_length(self._take_step()):
                    self._run_batch(batch)
        except BaseException as error:
            log.exception("The embedding model stopped")
            self.stop(f"{type(error).__name__}: {error}")

    def _take_step(self) -> list[_Text]:
        texts: list[_Text] = []
        with self._changed:
            self._running = 0
            self._changed.wait_for(lambda: self._queue, timeout=0.25)
            while self._queue and sum(len(text.token_ids) for text in texts) < self._batch_tokens:
                if pieces := self._pieces.get(job := self._queue.pop()):
                    job.timeline.end("queue")
                    texts += pieces.pop()
                if pieces:
                    self._queue.push(job.tenant, job)
            self._running = len({text.job for text in texts})
        return texts

    def _run_batch(self, batch: list[_Text]) -> None:
        """Only a job that fails again by itself is to blame."""
        self._watchdog.beat()
        jobs = list(dict.fromkeys(text.job for text in batch))
        try:
            vectors = self._embed([text.token_ids for text in batch], jobs[0].texts.prompt_length)
        except Exception as error:
            log.error("A batch of %d texts failed", len(batch), exc_info=error)
            for job in jobs:
                if len(jobs) > 1:
                    self._run_batch([text for text in batch if text.job is job])
                else:
                    self._end(job, InternalError(f"the model failed on this request ({type(error).__name__})"))
            return
        for (job, position, _), vector, is_finite in zip(batch, vectors, np.isfinite(vectors).all(1), strict=True):
            if not is_finite:
                self._end(job, InternalError(f"the embedding of input[{position}] is NaN or infinite"))
                continue
            job.vectors[position] = job.write(vector)
            if len(job.vectors) == len(job.texts.token_ids):
                self._tokens += job.tokens
                self._end(job, [job.vectors[position] for position in range(len(job.vectors))])

    def _end(self, job: EmbeddingJob, outcome: list[bytes] | Failure | None) -> None:
        with self._changed:
            if self._pieces.pop(job, None) is None:
                return
            self._held[job.tenant] -= job.tokens + _TOKENS_PER_REQUEST
            if not self._held[job.tenant]:
                del self._held[job.tenant]
        job.on_end(outcome)


def _by_length(texts: list[_Text]) -> Iterator[list[_Text]]:
    """Batches with little padding. The texts of one have prompts of one length."""
    texts.sort(key=lambda text: (text.job.texts.prompt_length, -len(text.token_ids)))
    for _, alike in groupby(texts, lambda text: text.job.texts.prompt_length):
        longest, *others = alike
        batch, padding = [longest], 0
        for text in others:
            if (padding := padding + len(batch[0].token_ids) - len(text.token_ids)) > _MOST_PADDING:
                yield batch
                batch, padding = [], 0
            batch.append(text)
        yield batch
