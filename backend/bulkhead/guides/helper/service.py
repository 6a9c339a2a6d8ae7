"""A helper's work: it compiles guides, keeps matchers, drafts, fills masks and validates."""

import time
import traceback
from collections.abc import Sequence
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache

from bulkhead.errors import GuideError
from bulkhead.fairness.queue import FairQueue
from bulkhead.guides.helper import messages
from bulkhead.guides.helper.messages import (
    Advance,
    Advanced,
    Close,
    Envelope,
    Failed,
    HelperReply,
    Prepare,
    Prepared,
    Refused,
)
from bulkhead.guides.matcher import CompiledGuide, has
from bulkhead.guides.plan import GuidePlan
from bulkhead.speculation.chain import Draft, propose
from bulkhead.speculation.ngram import Ngrams
from bulkhead_render.inputs import shown

if TYPE_CHECKING:
    from bulkhead.guides.compiler import Compiler

_FLUSH_SECONDS = 0.005
_FORCED_CHARACTERS = 256


class HelperService:
    def __init__(self, compiler: "Compiler", setup: messages.Setup, shared: messages.Shared) -> None:
        self.tokens = compiler.tokens
        self.encode = lru_cache(4096)(self._encode)
        self._compiler = compiler
        self._shared = shared
        self._masks = shared.masks.reshape(setup.slots, setup.masks_per_slot, -1)
        self._answers: dict[int, _Answer] = {}
        # An entry counts as at most half the cache, so that one huge guide is kept and not compiled again and again.
        self._compiled: LRUCache[bytes, tuple[CompiledGuide, float]] = LRUCache(
            setup.cache_bytes, lambda entry: min(max(entry[0].size(), 1 << 18), setup.cache_bytes // 2)
        )
        self._queue: FairQueue[Envelope] = FairQueue()
        self._queued_slots: dict[int, int] = {}
        """The number of each slot's `Advance` that has not begun."""
        self._replies: list[tuple[int, HelperReply]] = []

    def serve(self, connection: Connection) -> None:
        """Raises EOFError when the connection closes."""
        while True:
            while not self._queue or connection.poll():
                for envelope in connection.recv():
                    self._receive(envelope)
                self._flush(connection)
            flush_at, tenant = time.monotonic() + _FLUSH_SECONDS, None
            while self._queue and time.monotonic() < flush_at:
                number, flow, order = self._queue.pop()
                if isinstance(order, Advance):
                    if self._queued_slots.get(order.slot) != number:
                        continue
                    del self._queued_slots[order.slot]
                if flow[:2] != tenant:  # a reply does not wait for another tenant's order, which may be slow
                    self._flush(connection)
                    tenant = flow[:2]
                if not isinstance(order, Close):
                    self._replies.append((number, self._carry_out(order)))
            self._flush(connection)

    def _receive(self, envelope: Envelope) -> None:
        order = envelope.order
        if isinstance(order, Close):
            self._answers.pop(order.slot, None)
            if (number := self._queued_slots.pop(order.slot, None)) is not None:
                self._replies.append((number, Failed("the answer was closed")))
            return
        if isinstance(order, Advance):
            self._queued_slots[order.slot] = envelope.number
        self._queue.push(envelope.flow, envelope)

    def _flush(self, connection: Connection) -> None:
        if self._replies:
            connection.send(self._replies)
            self._replies = []

    def _carry_out(self, order: Prepare | Advance) -> HelperReply:
        try:
            return self._prepare(order) if isinstance(order, Prepare) else self._advance(order)
        except GuideError as error:
            return Refused(error.reason)
        except MemoryError:
            return Refused("the guide needs more memory than guide_memory_mb allows", lasting=False)
        except Exception as error:
            traceback.print_exc()
            return Failed(f"the guide helper failed ({type(error).__name__}: {shown(str(error))})")

    def _prepare(self, order: Prepare) -> Prepared:
        plan = self._compiler.prepare(order.guide)
        return Prepared(plan, self._compile(order.key, plan)[1])

    def _compile(self, key: bytes, plan: GuidePlan) -> tuple[CompiledGuide, float]:
        """With the processor time that compiling it took, now or earlier."""
        if not (entry := self._compiled.get(key)):
            started = time.process_time()
            entry = self._compiler.compile(plan), time.process_time() - started
        self._compiled[key] = entry  # weighed again, since masks that were computed on demand make it grow
        return entry

    def _advance(self, order: Advance) -> Advanced:
        self._shared.busy[order.slot] = 1
        try:
            if start := order.start:
                compiled, _ = self._compile(start.key, start.plan)
                self._answers[order.slot] = _Answer(self, compiled, start.prompt, self._masks[order.slot])
            started = time.process_time()
            draft = self._answers[order.slot].advance(order)
            return Advanced(draft or Draft(), draft is None, time.process_time() - started)
        finally:
            self._shared.busy[order.slot] = 0

    def _encode(self, text: str) -> tuple[int, ...]:
        """As in mid-text: after a NUL, which takes the space that some tokenizers put before a text."""
        tokens = self.tokens.tokenizer.encode("\0" + text, add_special_tokens=False).ids
        wanted = text.encode()
        for skipped in range(min(3, len(tokens))):
            if self.tokens.join(tokens[skipped:]) == wanted:
                return tuple(tokens[skipped:])
        return ()


class _Answer:
    """One matcher. It is also the `Walk` of its own drafts."""

    def __init__(self, service: HelperService, guide: CompiledGuide, prompt: Sequence[int], masks: np.ndarray) -> None:
        self._service = service
        self._guide = guide
        self._matcher = guide.matcher()
        self._ngrams = Ngrams(prompt)
        self._masks = masks
        self._tokens: list[int] = []
        self._depth = 0

    def advance(self, order: Advance) -> Draft | None:
        """Fill the masks and return the draft; or return None, for an answer that is complete and valid."""
        for token in order.tokens:
            if token in self._service.tokens.eos_ids:
                self._guide.validate(self._tokens)
                return None
            self._accept(token)
            self._tokens.append(token)
        self._ngrams.extend(order.tokens)

        mask = self._masks[0]
        self._matcher.fill_mask(mask)
        if self._nothing_but_eos(mask):
            if not mask.any():
                raise GuideError(f"no token can continue the answer after {self._tail()}: the guide has a dead end")
            self._guide.validate(self._tokens)
            return None
        self._depth = 0
        draft = propose(order.budget, self._ngrams, order.hint, self)
        if self._depth:
            self._matcher.rollback(self._depth)
        if self._depth and self._nothing_but_eos(self._masks[self._depth]):
            # Nothing is chosen after the last token, so it needs no row; the next order finds the end, or the dead end.
            return draft._replace(length=self._depth - 1)
        return draft

    def forced(self) -> Sequence[int]:
        text = self._matcher.forced_text()[:_FORCED_CHARACTERS]
        return self._service.encode(text) if text else ()

    def allows(self, token: int) -> bool:
        return token not in self._service.tokens.eos_ids and has(self._masks[self._depth], token)

    def step(self, token: int) -> None:
        self._accept(token)
        self._depth += 1
        self._matcher.fill_mask(self._masks[self._depth])

    def _accept(self, token: int) -> None:
        if not self._matcher.accept(token):
            raise GuideError(f"the guide refused token {token} after {self._tail()}, though its mask allowed it")

    def _nothing_but_eos(self, mask: np.ndarray) -> bool:
        eos_ids = self._service.tokens.eos_ids
        if np.count_nonzero(mask) > len(eos_ids):
            return False
        allowed = sum(word.bit_count() for word in mask[mask != 0].view(np.uint32).tolist())
        return allowed == sum(has(mask, token) for token in eos_ids)

    def _tail(self) -> str:
        return shown(self._service.tokens.join(self._tokens[-8:]).decode(errors="replace"))
