"""A helper's work: it compiles guides, keeps matchers, drafts, fills masks and validates."""

import time
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from cachetools import LRUCache

from bulkhead.errors import GuideError
from bulkhead.fairness.queue import FairQueue
from bulkhead.guides.helper import messages
from bulkhead.guides.helper.answer import Answer
from bulkhead.guides.helper.layout import LayoutHabits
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
from bulkhead.guides.matcher import CompiledGuide
from bulkhead.guides.plan import GuidePlan
from bulkhead_render.inputs import shown

if TYPE_CHECKING:
    from bulkhead.guides.compiler import Compiler

_FLUSH_SECONDS = 0.005
_READING_ALLOWANCE = 3


class HelperService:
    def __init__(self, compiler: "Compiler", setup: messages.Setup, shared: messages.Shared) -> None:
        self.tokens = compiler.tokens
        self._habits = LayoutHabits()
        self._compiler = compiler
        self._shared = shared
        self._masks = shared.masks.reshape(setup.slots, setup.masks_per_slot, -1)
        self._answers: dict[int, Answer] = {}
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
        started = time.process_time()
        plan = self._compiler.prepare(order.guide)
        # A parsed guide is read again wherever it is compiled, which must fit the limit of one order there.
        reading = (time.process_time() - started) / _READING_ALLOWANCE if plan.parsed else 0
        return Prepared(plan, max(reading, self._compile(order.key, plan)[1]))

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
                masks = self._masks[order.slot]
                self._answers[order.slot] = Answer(self.tokens, compiled, start, masks, self._habits)
            started = time.process_time()
            return self._answers[order.slot].advance(order)._replace(seconds=time.process_time() - started)
        finally:
            self._shared.busy[order.slot] = 0
