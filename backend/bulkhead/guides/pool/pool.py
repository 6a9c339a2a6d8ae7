"""Gets the engine's masks from helper processes, on a thread of its own. No call here waits for a helper."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from bulkhead.errors import BusyError, Failure, GuideError, InternalError
from bulkhead.guides.helper.messages import (
    ACCEPTED,
    Advanced,
    Failed,
    HelperReply,
    Progress,
    Refused,
    Setup,
    Shared,
    Start,
)
from bulkhead.guides.pool.compile_cache import DEADLINE_SECONDS, CachedGuide, CompileCache
from bulkhead.guides.pool.handles import MaskReplies, MaskRequest, Masks, MatcherHandle
from bulkhead.guides.pool.process import Callback, Helper, Lost, Zygote, flow_of
from bulkhead.guides.pool.slow_helpers import SlowHelpers
from bulkhead.system import memory_file
from bulkhead_render.child import PythonChild

# Each is multiplied by `Setup.time_scale`.
_QUICK_CPU_SECONDS = 0.25
"""For one order in a shared helper, where it holds up the others."""
_MASK_ALLOWANCE_SECONDS = 0.003
_MAX_DEBT_SECONDS = 0.15


@dataclass(slots=True)
class _MatcherState:
    matcher: MatcherHandle
    slot: int
    on_reply: Callback = field(init=False)
    request: MaskRequest | None = None
    """The one that is open."""
    progress: Progress = field(default_factory=Progress)
    guide: CachedGuide | None = None
    helper: Helper | None = None
    isolated: bool = False
    """Whether `helper` is a slow one."""
    placing: asyncio.Task[None] | None = None
    reported_quick: bool | None = None
    """The `Masks.is_quick` that the engine has last been told."""
    closed: bool = False
    losses: int = 0
    """How often a helper was lost while it worked on this answer."""

    @property
    def needs_isolation(self) -> bool:
        return self.losses > 0 or (self.guide is not None and self.guide.slow)


class GuidePool:
    def __init__(self, setup: Setup, zygote: PythonChild | None = None) -> None:
        """Starts the helpers in the background. Call `connect` before `send`."""
        self._setup = setup
        self._descriptor = memory_file("masks")
        self._shared = Shared(setup, self._descriptor)
        self.masks = self._shared.masks
        self._zygote = Zygote(setup, self._descriptor, zygote)
        self._slow_helpers = SlowHelpers(self._zygote)
        self.compile_cache = CompileCache(setup, self._zygote, self._slow_helpers)
        self._quick: list[Helper | None] = [None]
        self._forking = asyncio.Lock()
        self._matchers: dict[MatcherHandle, _MatcherState] = {}
        self._free_slots = list(reversed(range(setup.slots)))
        self._replies: MaskReplies | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="guides", daemon=True)
        self._thread.start()
        self._started = asyncio.run_coroutine_threadsafe(self._warm_up(), self._loop)

    @property
    def matchers(self) -> int:
        return len(self._matchers)

    def connect(self, deliver: Callable[[MaskReplies], None], quick_helpers: int) -> None:
        """Waits for the first helpers, and raises OSError if there can be none."""
        self._started.result()
        self._deliver = deliver
        self._quick += [None] * (quick_helpers - 1)

    def precompile(self, matchers: Sequence[MatcherHandle]) -> None:
        """Begin on one request's guide while the engine is still in a step. Any thread may call it."""
        asyncio.run_coroutine_threadsafe(self._precompile(matchers), self._loop)

    def send(self, requests: Sequence[MaskRequest], closed: Sequence[MatcherHandle]) -> None:
        self._loop.call_soon_threadsafe(self._receive, requests, closed)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        os.close(self._descriptor)

    async def _warm_up(self) -> None:
        self._releasing = asyncio.create_task(self._slow_helpers.release_idle())
        await self.compile_cache.warm_up()
        await self._quick_helper(0)

    async def _precompile(self, matchers: Sequence[MatcherHandle]) -> None:
        with contextlib.suppress(Exception):  # the first mask request meets the same error, and reports it
            guide = await self.compile_cache.get(matchers[0])
            for matcher in matchers:
                matcher.is_quick = not guide.slow and not guide.debt

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._zygote.close()

    def _receive(self, requests: Sequence[MaskRequest], closed: Sequence[MatcherHandle]) -> None:
        for request in requests:
            if state := self._matchers.get(request[0]) or self._open(request[0]):
                state.request = request
                self._dispatch(state, request)
        for matcher in closed:
            if state := self._matchers.get(matcher):
                self._close_matcher(state)

    def _open(self, matcher: MatcherHandle) -> _MatcherState | None:
        if not self._free_slots:
            self._outgoing().changed.append((matcher, BusyError("too many guided answers are open; try again later")))
            return None
        state = self._matchers[matcher] = _MatcherState(matcher, self._free_slots.pop())
        state.on_reply = partial(self._replied, state)
        return state

    def _close_matcher(self, state: _MatcherState) -> None:
        state.closed = True
        if state.placing:
            state.placing.cancel()
        if state.placing or not state.request:
            self._vacate(state)
        elif state.helper:  # it may still write to the slot, which is freed once it replies
            state.helper.close_answer(state.slot)

    def _dispatch(self, state: _MatcherState, request: MaskRequest) -> None:
        if state.helper and state.helper.alive and state.isolated == state.needs_isolation:
            self._advance(state.helper, state, request, None)
        else:
            self._leave_helper(state)
            state.placing = self._loop.create_task(self._place(state, request))

    async def _place(self, state: _MatcherState, request: MaskRequest) -> None:
        """Build the matcher in the helper where it belongs, by replaying its tokens."""
        deadline, matcher = self._loop.time() + DEADLINE_SECONDS + 1, state.matcher
        try:
            guide = state.guide = state.guide or await self.compile_cache.get(matcher)
            state.isolated = state.needs_isolation
            async with asyncio.timeout_at(deadline):
                if state.isolated:
                    helper = await self._slow_helpers.helper(guide.key, matcher.tenant)
                else:
                    helper = await self._quick_helper(state.slot)
        except (GuideError, BusyError, InternalError) as error:
            self._conclude(state, error)
        except TimeoutError:
            self._conclude(state, BusyError("too many slow guides are in use; try again later"))
        except Exception as error:
            self._conclude(state, InternalError(f"the guide helpers failed: {error}"))
        else:
            state.helper, state.placing = helper, None
            helper.answers += 1
            start = Start(
                key=guide.key,
                plan=guide.plan,
                prompt=matcher.prompt,
                max_tokens=matcher.max_tokens,
                has_bans=matcher.has_bans,
                favoured=matcher.favoured,
                earlier=matcher.earlier,
                must_close=matcher.guide.must_close,
                prefill=matcher.guide.prefill,
                sources=matcher.guide.sources,
                locale=matcher.guide.locale,
                progress=state.progress,
            )
            self._advance(helper, state, request, start)

    def _advance(self, helper: Helper, state: _MatcherState, request: MaskRequest, start: Start | None) -> None:
        matcher, tokens, budget, hint = request
        in_debt = state.guide is not None and state.guide.debt > 0
        helper.send(
            state.slot, flow_of(matcher.tenant, in_debt, matcher.turn), (tokens, budget, hint, start), state.on_reply
        )

    def _replied(self, state: _MatcherState, reply: HelperReply | Lost, seconds: float) -> None:
        guide, request = state.guide, state.request
        if state.closed or not guide or not request:
            self._vacate(state)
        elif reply is None or isinstance(reply, Advanced):  # None: the tokens were accepted, and that is all
            if guide.debt or seconds > _MASK_ALLOWANCE_SECONDS:
                self._charge(guide, seconds, masks=1 + (reply or ACCEPTED).draft.length)
            state.progress.tokens += request[1]
            self._report_masks(state, reply)
        elif isinstance(reply, Refused):
            self._conclude(state, GuideError(reply.reason))
        elif isinstance(reply, Failed):
            self._conclude(state, InternalError(reply.reason))
        elif isinstance(reply, Lost) and reply is not Lost.EVICTED and self._shared.busy[state.slot]:
            self._suspect(state, request, guide, reply)
        else:
            self._dispatch(state, request)

    def _report_masks(self, state: _MatcherState, advanced: Advanced | None) -> None:
        is_quick = not state.needs_isolation
        if advanced is None and is_quick == state.reported_quick:
            state.request, state.progress.held = None, 0
            self._outgoing().unchanged.append(state.matcher)
            return
        state.reported_quick, advanced = is_quick, advanced or ACCEPTED
        state.progress.follow(advanced)
        row = state.slot * self._setup.masks_per_slot
        self._conclude(state, Masks(row, is_quick, advanced))

    def _charge(self, guide: CachedGuide, seconds: float, masks: int) -> None:
        guide.debt = max(0.0, guide.debt + seconds - _MASK_ALLOWANCE_SECONDS * self._setup.time_scale * masks)
        if guide.debt > _MAX_DEBT_SECONDS * self._setup.time_scale:
            self.compile_cache.mark_slow(guide, f"its masks took {guide.debt:.2f} s more than their allowance")

    def _suspect(self, state: _MatcherState, request: MaskRequest, guide: CachedGuide, how: Lost) -> None:
        """Being at work when a helper was lost proves nothing. So the answer is first tried again, alone."""
        state.losses += 1
        is_guilty = how is Lost.TOO_SLOW or state.losses > 1
        if is_guilty:
            self.compile_cache.mark_slow(guide, f"its helper {how.value}")
        if is_guilty and state.isolated:
            tokens = len(state.progress.tokens) + len(request[1])
            self._conclude(state, GuideError(f"following or validating the guide {how.value} after {tokens} tokens"))
        else:
            self._dispatch(state, request)

    def _conclude(self, state: _MatcherState, reply: Masks | Failure) -> None:
        state.request = state.placing = None
        self._outgoing().changed.append((state.matcher, reply))

    def _outgoing(self) -> MaskReplies:
        """The replies that go to the engine together, at the end of this turn of the event loop."""
        if self._replies is None:
            self._replies = MaskReplies([], [])
            self._loop.call_soon(self._flush, self._replies)
        return self._replies

    def _flush(self, replies: MaskReplies) -> None:
        self._replies = None
        self._deliver(replies)

    def _vacate(self, state: _MatcherState) -> None:
        self._leave_helper(state)
        self._free_slots.append(state.slot)
        del self._matchers[state.matcher], state.on_reply  # which refers back to it

    def _leave_helper(self, state: _MatcherState) -> None:
        self._shared.busy[state.slot] = 0  # a helper that was lost has left it set
        if state.helper:
            state.helper.close_answer(state.slot)
            state.helper.answers -= 1
            state.helper = None

    async def _quick_helper(self, slot: int) -> Helper:
        index = slot % len(self._quick)
        async with self._forking:
            helper = self._quick[index]
            if not helper or not helper.alive:
                helper = self._quick[index] = await self._zygote.fork()
                helper.cpu_limit = _QUICK_CPU_SECONDS * self._setup.time_scale
            return helper
