"""Answers the engine's asks from helper processes, on a thread of its own. No call here waits for a helper."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bulkhead.errors import BusyError, Failure, GuideError, InternalError
from bulkhead.guides.helper.messages import Advance, Advanced, Close, HelperReply, Refused, Setup, Shared, Start
from bulkhead.guides.pool.compile_cache import DEADLINE_SECONDS, CachedGuide, CompileCache
from bulkhead.guides.pool.handles import MaskRequest, Masks, MatcherHandle
from bulkhead.guides.pool.process import Helper, Lost, Zygote
from bulkhead.guides.pool.slow_helpers import SlowHelpers

Answers = list[tuple[MatcherHandle, Masks | Failure]]

_QUICK_CPU_SECONDS = 0.25
"""For one order in a shared helper, where it holds up the others."""
_MASK_ALLOWANCE_SECONDS = 0.003
_MAX_DEBT_SECONDS = 0.15


@dataclass
class _Seat:
    """Where a cursor's matcher is."""

    slot: int
    entry: CachedGuide | None = None
    helper: Helper | None = None
    isolated: bool = False
    asking: bool = False
    closed: bool = False
    losses: int = 0
    """How often an isolated helper was lost while it worked on this answer."""
    placing: asyncio.Task[None] | None = None


class GuidePool:
    def __init__(self, setup: Setup) -> None:
        """Starts the helpers in the background. Call `connect` before `send`."""
        self._setup = setup
        self._descriptor = os.memfd_create("masks")
        self._shared = Shared(setup, self._descriptor)
        self.masks = self._shared.masks
        self._zygote = Zygote(setup, self._descriptor)
        self._isolation = SlowHelpers(self._zygote)
        self.planner = CompileCache(self._zygote, self._isolation, setup.cache_bytes // 4)
        self._quick: list[Helper | None] = [None]
        self._forking = asyncio.Lock()
        self._seats: dict[MatcherHandle, _Seat] = {}
        self._free_slots = list(reversed(range(setup.slots)))
        self._answers: Answers = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="guides", daemon=True)
        self._thread.start()
        self._started = asyncio.run_coroutine_threadsafe(self._warm_up(), self._loop)

    @property
    def matchers(self) -> int:
        return len(self._seats)

    def connect(self, deliver: Callable[[Answers], None], quick_helpers: int) -> None:
        """Waits for the first helpers, and raises OSError if there can be none."""
        self._started.result()
        self._deliver = deliver
        self._quick += [None] * (quick_helpers - 1)

    def send(self, asks: Sequence[MaskRequest], closed: Sequence[MatcherHandle]) -> None:
        self._loop.call_soon_threadsafe(self._receive, asks, closed)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        os.close(self._descriptor)

    async def _warm_up(self) -> None:
        await self.planner.warm_up()
        await self._quick_helper(0)

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._zygote.close()

    def _receive(self, asks: Sequence[MaskRequest], closed: Sequence[MatcherHandle]) -> None:
        for ask in asks:
            if ask.cursor not in self._seats:
                if not self._free_slots:
                    self._answer(ask.cursor, BusyError("too many guided answers are open"))
                    continue
                self._seats[ask.cursor] = _Seat(self._free_slots.pop())
            ask.cursor.tokens += ask.tokens
            self._seats[ask.cursor].asking = True
            self._dispatch(ask, self._seats[ask.cursor])
        for cursor in closed:
            if seat := self._seats.get(cursor):
                seat.closed = True
                if seat.placing:
                    seat.placing.cancel()
                if seat.placing or not seat.asking:  # else a helper may still write to its slot
                    self._vacate(cursor, seat)

    def _dispatch(self, ask: MaskRequest, seat: _Seat) -> None:
        if seat.helper and seat.entry and seat.helper.alive and seat.isolated == seat.entry.slow:
            order = Advance(seat.slot, ask.tokens, ask.budget, ask.hint, None)
            seat.helper.send(order, partial(self._replied, ask, seat))
        else:
            self._leave_helper(seat)
            ask.cursor.quick = False
            seat.placing = self._loop.create_task(self._place(ask, seat))

    async def _place(self, ask: MaskRequest, seat: _Seat) -> None:
        """Build the cursor's matcher in the helper where it belongs, by replaying its tokens."""
        deadline = self._loop.time() + DEADLINE_SECONDS + 1
        try:
            entry = seat.entry = seat.entry or await self.planner.entry(ask.cursor.guide)
            seat.isolated = entry.slow
            async with asyncio.timeout_at(deadline):
                helper = await (self._isolation.helper(entry.key) if entry.slow else self._quick_helper(seat.slot))
        except (GuideError, BusyError) as error:
            self._conclude(ask, seat, error)
        except TimeoutError:
            self._conclude(ask, seat, BusyError("too many slow guides are in use"))
        except Exception as error:
            self._conclude(ask, seat, InternalError(f"the guide helpers failed: {error}"))
        else:
            seat.helper, seat.placing = helper, None
            helper.answers += 1
            start = Start(entry.key, entry.plan, ask.cursor.prompt)
            order = Advance(seat.slot, ask.cursor.tokens, ask.budget, ask.hint, start)
            helper.send(order, partial(self._replied, ask, seat))

    def _replied(self, ask: MaskRequest, seat: _Seat, reply: HelperReply | Lost) -> None:
        entry, suspect = seat.entry, bool(self._shared.busy[seat.slot])
        self._shared.busy[seat.slot] = 0
        if seat.closed or not entry:
            self._vacate(ask.cursor, seat)
        elif isinstance(reply, Advanced):
            allowance = _MASK_ALLOWANCE_SECONDS * (1 + reply.draft.length)
            entry.debt = max(0.0, entry.debt + reply.seconds - allowance)
            entry.slow |= entry.debt > _MAX_DEBT_SECONDS
            ask.cursor.quick = not entry.slow
            self._conclude(ask, seat, Masks(seat.slot * self._setup.masks_per_slot, reply.draft, reply.complete))
        elif isinstance(reply, Refused):
            self._conclude(ask, seat, GuideError(reply.reason))
        else:
            # Being at work when a shared helper was lost proves nothing: the suspect is tried again, alone.
            seat.losses += suspect and seat.isolated
            entry.slow |= suspect
            if suspect and seat.isolated and (seat.losses > 1 or str(reply) == "took too long"):
                where = f"after {len(ask.cursor.tokens)} tokens"
                self._conclude(ask, seat, GuideError(f"following or validating the guide {reply} {where}"))
            else:
                self._dispatch(ask, seat)

    def _conclude(self, ask: MaskRequest, seat: _Seat, answer: Masks | Failure) -> None:
        seat.asking, seat.placing = False, None
        self._answer(ask.cursor, answer)

    def _answer(self, cursor: MatcherHandle, answer: Masks | Failure) -> None:
        if not self._answers:
            self._loop.call_soon(self._flush)
        self._answers.append((cursor, answer))

    def _flush(self) -> None:
        answers, self._answers = self._answers, []
        self._deliver(answers)

    def _vacate(self, cursor: MatcherHandle, seat: _Seat) -> None:
        self._leave_helper(seat)
        self._free_slots.append(seat.slot)
        del self._seats[cursor]

    def _leave_helper(self, seat: _Seat) -> None:
        if seat.helper:
            seat.helper.send(Close(seat.slot))
            seat.helper.answers -= 1
            seat.helper = None

    async def _quick_helper(self, slot: int) -> Helper:
        index = slot % len(self._quick)
        async with self._forking:
            helper = self._quick[index]
            if not helper or not helper.alive:
                helper = self._quick[index] = await self._zygote.fork()
                helper.cpu_limit = _QUICK_CPU_SECONDS
            return helper
