"""A helper's work: it compiles guides, keeps matchers, drafts, fills masks and validates."""

import time
import traceback
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from cachetools import LRUCache

from bulkhead.errors import GuideError
from bulkhead.fairness.queue import FairQueue, Flow
from bulkhead.guides.helper import messages
from bulkhead.guides.helper.answer import GuidedAnswer
from bulkhead.guides.helper.check_command import verdict
from bulkhead.guides.helper.layout import LayoutHabits
from bulkhead.guides.helper.messages import (
    ACCEPTED,
    Advance,
    Advanced,
    CheckAnswer,
    Close,
    Envelope,
    Failed,
    HelperReply,
    Prepare,
    Prepared,
    Receipt,
    Refused,
    Start,
)
from bulkhead.guides.matcher import CompiledGuide
from bulkhead.guides.plan import GuidePlan
from bulkhead.speculation.chain import DraftBudget, Hint
from bulkhead_render.inputs import shown

if TYPE_CHECKING:
    from bulkhead.guides.compiler import Compiler

_FLUSH_SECONDS = 0.005
_TURN_SECONDS = 0.0005
"""About ten masks. Changing turns and reading the processor time after each would add a fifth to their cost."""
_READING_ALLOWANCE = 3


class HelperService:
    def __init__(self, compiler: "Compiler", setup: messages.Setup, shared: messages.Shared) -> None:
        self._table = compiler.tokens
        self._habits = LayoutHabits()
        self._compiler = compiler
        self._shared = shared
        self._masks = shared.masks[: setup.slots * setup.masks_per_slot].reshape(setup.slots, setup.masks_per_slot, -1)
        self._answers: dict[int, GuidedAnswer] = {}
        # An entry counts as at most half the cache, so that one huge guide is kept and not compiled again and again.
        self._compiled: LRUCache[bytes, tuple[CompiledGuide, float]] = LRUCache(
            setup.cache_bytes, lambda entry: min(max(entry[0].size(), 1 << 18), setup.cache_bytes // 2)
        )
        self._turns: FairQueue[Flow] = FairQueue()
        self._orders: dict[Flow, deque[Envelope]] = {}
        """Of each flow that awaits a turn."""
        self._queued: dict[int, Envelope] = {}
        """By number: the orders that have not begun and have not been closed."""
        self._receipts: list[Receipt] = []
        self._clock = 0.0
        """The processor time at which the current turn began."""

    def serve(self, connection: Connection) -> None:
        """Raises EOFError when the connection closes."""
        while True:
            while not self._turns or connection.poll():
                for envelope in connection.recv():
                    self._receive(envelope)
                self._flush(connection)
            flush_at, tenant = time.monotonic() + _FLUSH_SECONDS, None
            while self._turns and time.monotonic() < flush_at:
                flow = self._turns.pop()
                if flow[:2] != tenant:  # a reply does not wait for another tenant's order, which may be slow
                    self._flush(connection)
                    tenant = flow[:2]
                self._take_turn(self._orders[flow])
                if self._orders[flow]:
                    self._turns.push(flow, flow)
                else:
                    del self._orders[flow]
            self._flush(connection)

    def _take_turn(self, orders: deque[Envelope]) -> None:
        """Carry out one flow's orders until its time is up. Only the last can have been slow, so it is charged."""
        self._clock, end = time.process_time(), time.monotonic() + _TURN_SECONDS
        while orders:
            number, _, order = envelope = orders.popleft()
            if self._queued.get(number) is not envelope or isinstance(order, Close):
                continue
            del self._queued[number]
            if (reply := self._carry_out(number, order)) is ACCEPTED:
                reply = None
            if time.monotonic() > end:
                self._receipts.append((number, time.process_time() - self._clock, reply))
                return
            self._receipts.append((number, 0, reply))

    def _receive(self, envelope: Envelope) -> None:
        number, flow, order = envelope
        if isinstance(order, Close):
            self._answers.pop(number, None)
            if self._queued.pop(number, None):
                self._receipts.append((number, 0, Failed("the answer was closed")))
            return
        if flow not in self._orders:
            self._orders[flow] = deque()
            self._turns.push(flow, flow)
        self._orders[flow].append(envelope)
        self._queued[number] = envelope

    def _flush(self, connection: Connection) -> None:
        if self._receipts:
            connection.send(self._receipts)
            self._receipts = []

    def _carry_out(self, number: int, order: Prepare | CheckAnswer | Advance) -> HelperReply:
        try:
            if isinstance(order, Prepare):
                return self._prepare(order)
            if isinstance(order, CheckAnswer):
                return verdict(self._table, self._compile(order.key, order.plan)[0], order.text)
            return self._advance(number, *order)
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
        # A guide is read again in each helper, which must fit the limit of one order there.
        reading = (time.process_time() - started) / _READING_ALLOWANCE
        return Prepared(plan, max(reading, self._compile(order.key, plan)[1]))

    def _compile(self, key: bytes, plan: GuidePlan) -> tuple[CompiledGuide, float]:
        """With the processor time that compiling it took, now or earlier."""
        if not (entry := self._compiled.get(key)):
            started = time.process_time()
            entry = self._compiler.compile(plan), time.process_time() - started
        self._compiled[key] = entry  # weighed again, since masks that were computed on demand make it grow
        return entry

    def _advance(
        self, slot: int, tokens: Sequence[int], budget: DraftBudget, hint: Hint, start: Start | None
    ) -> Advanced:
        self._shared.busy[slot] = 1
        try:
            if start:
                compiled, _ = self._compile(start.key, start.plan)
                self._answers[slot] = GuidedAnswer(self._table, compiled, start, self._masks[slot], self._habits)
                self._clock = time.process_time()  # compiling and replaying do not count towards a guide's debt
            return self._answers[slot].advance(tokens, budget, hint)
        finally:
            self._shared.busy[slot] = 0
