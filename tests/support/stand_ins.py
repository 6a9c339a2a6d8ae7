"""A model and guide helpers that cost nothing, for tests of the engine's own logic."""

import random
import threading
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.errors import GuideError
from bulkhead.guides.pool.handles import Masks
from bulkhead.model.batch import NOT_FINITE, Sampled
from bulkhead.model.runner import Capacity, StepFuture
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.speculation.chain import Draft

VOCABULARY = 32
EOS, NAN_TOKEN, CRASH_TOKEN = 0, 30, 31
ALL_TOKENS = (1 << 30) - 2


def next_token(context, mask=ALL_TOKENS):
    """Depends on the whole context, and repeats often enough for drafts to be tried."""
    allowed = [token for token in range(VOCABULARY) if mask >> token & 1][:4]
    return allowed[zlib.crc32(bytes(context)) % len(allowed)]


def guide_mask(position):
    return ALL_TOKENS & (0b11110 << position % 20)


def reference(prompt, count, kind):
    tokens = list(prompt)
    for position in range(count):
        mask = guide_mask(position) if kind else ALL_TOKENS
        if kind == "picky" and position % 3 == 0:
            mask &= ~(1 << next_token(tokens, mask))
        tokens.append(next_token(tokens, mask))
    return tokens[len(prompt) :]


class CacheReadingRunner:
    """Reads each context back from its paged cache, so a block that is lost or mixed up changes the answer."""

    def __init__(self, blocks=64, sequences=4, batch_tokens=32, asynchronous=False, overlap=False):
        sizes = VOCABULARY, blocks * BLOCK_SIZE, blocks, batch_tokens, sequences
        self.capacity = Capacity(*sizes, 0 if overlap else 12, 100, 60, asynchronous or overlap, overlap)
        self.fed = 0
        self._last_tokens = np.zeros(0, int)
        self.fault = lambda batch: None
        self._cache = np.zeros((blocks, BLOCK_SIZE), np.uint8)

    def copy_block(self, source, target):
        self._cache[target] = self._cache[source]

    def submit(self, batch):
        assert len(batch.tokens) <= self.capacity.batch_tokens and len(batch.block_tables) <= self.capacity.sequences
        batch.tokens[batch.fed[0]] = self._last_tokens[batch.fed[1]]
        self.fed += batch.fed.shape[1]
        self._cache.flat[batch.slots] = batch.tokens
        self.fault(batch)
        if CRASH_TOKEN in batch.tokens:
            raise ValueError("injected")
        contexts = [
            self._cache[batch.block_tables[batch.sequences[row]]].ravel()[: batch.positions[row] + 1].tolist()
            for row in batch.sampled
        ]

        def queue(rows):
            masks = [ALL_TOKENS if row < 0 else int(rows.masks[row, 0]) for row in rows.mask_rows]
            tokens = [
                NOT_FINITE if NAN_TOKEN in context else next_token(context, mask)
                for context, mask in zip(contexts, masks, strict=True)
            ]
            self._last_tokens = np.maximum(tokens, 0)
            return lambda: Sampled(tokens, (np.array(tokens) == rows.drafts).tolist(), {})

        return StepFuture.queued(queue)


class Overlapping:
    """A real runner that feeds its tokens as a GPU's does. With no free rows, no step waits for drafts."""

    def __init__(self, runner, free_rows=0):
        self.capacity = replace(runner.capacity, asynchronous=True, feeds_tokens=True, free_rows=free_rows)
        self.copy_block, self.tower = runner.copy_block, runner.tower
        self.fed = self.fed_with_drafts = 0
        self._runner = runner
        self._last_tokens = np.zeros(0, int)

    def submit(self, batch):
        batch.tokens[batch.fed[0]] = self._last_tokens[batch.fed[1]]
        self.fed += batch.fed.shape[1]
        self.fed_with_drafts += sum(span.fed_row >= 0 and span.sampled > 1 for span in batch.spans)
        future = self._runner.submit(batch)

        def queue(rows):
            sampled = future.result(rows)
            self._last_tokens = np.maximum(sampled.tokens, 0)
            return lambda: sampled

        return StepFuture.queued(queue)


class DelayedGuides:
    """A guide's source is "quick", "late", "never" (after its first mask), "fails" (at its third token)
    or "picky" (it refuses the first choice at every third position)."""

    def __init__(self, seed=0):
        self.masks = np.zeros((4096, 1), np.int32)
        self.compile_cache = SimpleNamespace(slow_guides=0)
        self._random = random.Random(seed)
        self._open = {}
        self._rows = iter(range(len(self.masks)))

    @property
    def matchers(self):
        return len(self._open)

    def connect(self, deliver, quick_helpers):
        self._deliver = deliver

    def precompile(self, matchers):
        pass

    def send(self, requests, closed):
        for matcher, tokens, *_ in requests:
            row, position = self._open.get(matcher) or (next(self._rows), 0)
            kind, refused = matcher.guide.source, 0
            if kind == "picky" and tokens and position % 3 == 0 and self.masks[row] == guide_mask(position):
                refused, tokens = 1 << tokens[0], []
            self._open[matcher] = row, (position := position + len(tokens))
            if kind == "never" and position:
                continue
            delay = self._random.choice([0, 0, 0.002, 0.012]) if kind in ("late", "picky") else 0
            threading.Timer(delay, self._reply, [matcher, row, position, refused]).start()
        for matcher in closed:
            del self._open[matcher]

    def close(self):
        pass

    def _reply(self, matcher, row, position, refused):
        self.masks[row] = guide_mask(position) & ~refused
        masks = Masks(row, Draft(), False, True, matcher.guide.source == "picky", int(bool(refused)), None, 0)
        fails = matcher.guide.source == "fails" and position >= 3
        self._deliver([(matcher, GuideError("injected") if fails else masks)])


def stand_in_engine(runner=None, seed=0, **settings):
    tokenizer = Tokenizer(models.BPE({chr(65 + token): token for token in range(VOCABULARY)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    runner = runner or CacheReadingRunner()
    return Engine(Settings(model="stand-in", **settings), runner, tokenizer, (EOS,), guides=DelayedGuides(seed))
