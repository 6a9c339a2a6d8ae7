"""A model and guide helpers that cost nothing, for tests of the engine's own logic."""

import random
import threading
import zlib
from collections import deque
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer, decoders, models

from bulkhead.config.settings import Settings
from bulkhead.engine.engine import Engine
from bulkhead.errors import GuideError
from bulkhead.guides.helper.messages import Advanced, Edit, Retraction
from bulkhead.guides.pool.handles import MaskReplies, Masks
from bulkhead.model.batch import NOT_FINITE, Sampled
from bulkhead.model.runner import Capacity, already
from bulkhead.protocol.prompt import BLOCK_SIZE
from bulkhead.protocol.request import Logprobs
from bulkhead.speculation.chain import Draft

VOCABULARY = 32
EOS, NAN_TOKEN, CRASH_TOKEN = 0, 30, 31
ALL_TOKENS = (1 << 30) - 2
REGRET = 19
_PERIODS = {"picky": 3, "regretful": REGRET}
_ROWS = 5


def next_token(context, mask=ALL_TOKENS):
    """Depends on the whole context, and repeats often enough for drafts to be tried."""
    allowed = [token for token in range(VOCABULARY) if mask >> token & 1][:4]
    return allowed[zlib.crc32(bytes(context)) % len(allowed)]


def score_of(context, target):
    return Logprobs(-float(zlib.crc32(bytes([*context, target]))), 1, [])


def guide_mask(position):
    return ALL_TOKENS & (0b11110 << position % 20)


def is_respelt(kind, position):
    return kind == "respelling" and position % 5 == 2


def reference(prompt, count, kind):
    tokens = list(prompt)
    for position in range(count):
        mask = guide_mask(position) if kind else ALL_TOKENS
        if kind in _PERIODS and position % _PERIODS[kind] == 0 and (kind == "picky" or position + REGRET <= count):
            mask &= ~(1 << next_token(tokens, mask))
        tokens.append(next_token(tokens, mask) + is_respelt(kind, position))
    return tokens[len(prompt) :]


class CacheReadingRunner:
    """Reads each context back from its paged cache, so a block that is lost or mixed up changes the answer."""

    def __init__(self, blocks=64, sequences=4, batch_tokens=32, asynchronous=False, overlap=False, stages=1):
        sizes = VOCABULARY, blocks * BLOCK_SIZE, blocks, batch_tokens, sequences
        self.capacity = Capacity(*sizes, 0 if overlap else 12, 100, 60, asynchronous or overlap, overlap, stages=stages)
        self.most_in_flight = 0
        self._sent = deque()
        self.fed = self.fed_with_drafts = 0
        self._last_tokens = np.zeros(0, int)
        self.fault = lambda batch: None
        self._cache = np.zeros((blocks, BLOCK_SIZE), np.uint8)

    def send_ahead(self, copies, batch):
        self._sent.extend([*copies, batch])
        self.most_in_flight = max(self.most_in_flight, sum(not isinstance(each, tuple) for each in self._sent))

    def copy_block(self, source, target):
        assert self.capacity.stages == 1 or self._sent.popleft() == (source, target)
        self._cache[target] = self._cache[source]

    def forward(self, batch):
        assert self.capacity.stages == 1 or (self._sent.popleft() is batch and not batch.fed.size)
        assert len(batch.tokens) <= self.capacity.batch_tokens and len(batch.starts) <= self.capacity.sequences + 1
        batch.tokens[batch.fed[0]] = self._last_tokens[batch.fed[1]]
        self.fed += batch.fed.shape[1]
        self.fed_with_drafts += fed_with_drafts(batch)
        self._cache.flat[batch.cache_slots()] = batch.tokens
        self.fault(batch)
        if CRASH_TOKEN in batch.tokens:
            raise ValueError("injected")

        def context_of(row):
            return self._cache[batch.block_tables[0, batch.sequences[row]]].ravel()[: batch.positions[row] + 1].tolist()

        contexts = list(map(context_of, batch.sampled))
        scores = list(map(score_of, map(context_of, batch.scored), batch.targets))

        def sample(rows):
            masks = [ALL_TOKENS if row < 0 else int(rows.masks[row, 0]) for row in rows.mask_rows]
            tokens = [
                NOT_FINITE if NAN_TOKEN in context else next_token(context, mask or ALL_TOKENS)
                for context, mask in zip(contexts, masks, strict=True)
            ]
            self._last_tokens = np.maximum(tokens, 0)
            return already(Sampled(tokens, {}))

        return SimpleNamespace(sample=sample, logprobs=lambda: scores)


def fed_with_drafts(batch):
    return np.count_nonzero(np.diff(batch.starts)[batch.sequences[batch.fed[0]]] > 1)


class Overlapping:
    """A real runner that feeds its tokens as a GPU's does. With no free rows, no step waits for drafts."""

    def __init__(self, runner, free_rows=0):
        self.capacity = replace(runner.capacity, asynchronous=True, feeds_tokens=True, free_rows=free_rows)
        self.copy_block, self.tower = runner.copy_block, runner.tower
        self.fed = self.fed_with_drafts = 0
        self._runner = runner
        self._last_tokens = np.zeros(0, int)

    def forward(self, batch):
        batch.tokens[batch.fed[0]] = self._last_tokens[batch.fed[1]]
        self.fed += batch.fed.shape[1]
        self.fed_with_drafts += fed_with_drafts(batch)
        forward = self._runner.forward(batch)

        def sample(rows):
            sampled = forward.sample(rows).wait()
            self._last_tokens = np.maximum(sampled.tokens, 0)
            return already(sampled)

        return SimpleNamespace(sample=sample)


@dataclass
class _Matcher:
    row: int
    tokens: list = field(default_factory=list)
    refused: dict = field(default_factory=dict)
    """By position: the token that it took back there."""


class DelayedGuides:
    """Its drafts are right, or wrong from some point on. A guide's source is one of:

    "quick", "late", "never" (after its first mask), "fails" (at its third token), "picky" (it refuses the first choice
    at every third position), "regretful" (it takes back the first try at each run of `REGRET` tokens), or "respelling"
    (it replaces every fifth token).
    """

    def __init__(self, seed=0):
        self.masks = np.zeros((4096 * _ROWS, 1), np.int32)
        self.compile_cache = SimpleNamespace(slow_guides=0)
        self.most_retracted = self.unanswered = 0
        self._random = random.Random(seed)
        self._open = {}
        self._rows = iter(range(0, len(self.masks), _ROWS))

    @property
    def matchers(self):
        return len(self._open)

    def connect(self, deliver, quick_helpers):
        self._deliver = deliver

    def precompile(self, matchers):
        pass

    def send(self, requests, closed):
        for matcher, tokens, budget, _ in requests:
            state, kind = self._open.get(matcher) or _Matcher(next(self._rows)), matcher.guide.source
            self._open[matcher] = state
            edit = self._take(state, kind, tokens)
            self.most_retracted = max(self.most_retracted, edit.retracted if edit else 0)
            if kind == "never" and state.tokens:
                self.unanswered += 1
                continue
            delay = 0 if kind in ("quick", "fails") else self._random.choice([0, 0, 0.002, 0.012])
            draft = self._draft(matcher, state, self._random.randrange(min(_ROWS, budget.length + 1)))
            threading.Timer(delay, self._reply, [matcher, state, edit, draft, not tokens]).start()
        for matcher in closed:
            del self._open[matcher]

    def close(self):
        pass

    def _take(self, state, kind, tokens):
        """Returns its edit, if any."""
        length = len(state.tokens) + len(tokens)
        for token in tokens:
            state.tokens.append(token)
            place = len(state.tokens) - (REGRET if kind == "regretful" else 1)
            if kind in _PERIODS and place % _PERIODS[kind] == 0 and place not in state.refused:
                state.refused[place] = state.tokens[place]
                del state.tokens[place:]
                return Edit.retracting(length - place, Retraction.INVALID)
            if is_respelt(kind, place):
                state.tokens[place] += 1
                return Edit(Retraction.RESPELT, length - place, [token + 1], length - place, [token + 1])
        return None

    def _mask(self, state, position):
        return guide_mask(position) & ~(1 << state.refused.get(position, 0))

    def _draft(self, matcher, state, length):
        tokens, start = [], len(state.tokens)
        for depth in range(length):
            right = next_token([*matcher.prompt, *state.tokens, *tokens], self._mask(state, start + depth))
            tokens.append(right if self._random.random() < 0.8 else 1)
        return Draft(tokens, ["forced"] * length, length)

    def _reply(self, matcher, state, edit, draft, is_first):
        kind, position = matcher.guide.source, len(state.tokens)
        for depth in range(draft.length + 1):
            self.masks[state.row + depth] = self._mask(state, position + depth)
        held = position % REGRET if kind == "regretful" else 0
        news = Masks(state.row, True, Advanced(draft, edit=edit, held=held))
        if kind == "fails" and position >= 3:
            news = GuideError("injected")
        elif not (is_first or draft.length or edit or kind in _PERIODS):
            self._deliver(MaskReplies([matcher], []))
            return
        self._deliver(MaskReplies([], [(matcher, news)]))


def stand_in_engine(runner=None, seed=0, **settings):
    tokenizer = Tokenizer(models.BPE({chr(65 + token): token for token in range(VOCABULARY)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    runner = runner or CacheReadingRunner()
    return Engine(Settings(model="stand-in", **settings), runner, tokenizer, (EOS,), guides=DelayedGuides(seed))
