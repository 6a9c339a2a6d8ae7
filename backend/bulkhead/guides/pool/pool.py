"""Gets the engine's masks from helper processes, on a thread of its own. No call here waits for a helper."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from bulkhead.errors import BusyError, Failure, GuideError, InternalError
from bulkhead.guides.helper.messages import Advance, Advanced, Close, Failed, HelperReply, Refused, Setup, Shared, Start
from bulkhead.guides.pool.compile_cache import DEADLINE_SECONDS, CachedGuide, CompileCache
from bulkhead.guides.pool.handles import MaskReplies, MaskRequest, Masks, MatcherHandle
from bulkhead.guides.pool.process import Helper, Lost, Zygote
from bulkhead.guides.pool.slow_helpers import SlowHelpers
from bulkhead.system import memory_file

# Each is multiplied by `Setup.time_scale`.
_QUICK_CPU_SECONDS = 0.25
"""For one order in a shared helper, where it holds up the others."""
_MASK_ALLOWANCE_SECONDS = 0.003
_MAX_DEBT_SECONDS = 0.15


@dataclass
class _MatcherState:
    slot: int
    tokens: list[int] = field(default_factory=list)
    """The answer so far, from which the matcher can be rebuilt."""
    guide: CachedGuide | None = None
    helper: Helper | None = None
    isolated: bool = False
    """Whether `helper` is a slow one."""
    has_open_request: bool = False
    closed: bool = False
    losses: int = 0
    """How often a helper was lost while it worked on this answer."""
    placing: asyncio.Task[None] | None = None

    @property
    def needs_isolation(self) -> bool:
        return bool(self.losses or (self.guide and self.guide.slow))


class GuidePool:
    def __init__(self, setup: Setup) -> None:
        """Starts the helpers in the background. Call `connect` before `send`."""
        self._setup = setup
        self._descriptor = memory_file("masks")
        self._shared = Shared(setup, self._descriptor)
        self.masks = self._shared.masks
        self._zygote = Zygote(setup, self._descriptor)
        self._slow_helpers = SlowHelpers(self._zygote)
        self.compile_cache = CompileCache(setup, self._zygote, self._slow_helpers)
        self._quick: list[Helper | None] = [None]
        self._forking = asyncio.Lock()
        self._matchers: dict[MatcherHandle, _MatcherState] = {}
        self._free_slots = list(reversed(range(setup.slots)))
        self._replies: MaskReplies = []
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
            if request.matcher not in self._matchers:
                if not self._free_slots:
                    self._reply(request.matcher, BusyError("too many guided answers are open; try again later"))
                    continue
                self._matchers[request.matcher] = _MatcherState(self._free_slots.pop())
            state = self._matchers[request.matcher]
            state.has_open_request = True
            self._dispatch(request, state)
        for matcher in closed:
            if matcher in self._matchers:
                self._close_matcher(matcher, self._matchers[matcher])

    def _close_matcher(self, matcher: MatcherHandle, state: _MatcherState) -> None:
        state.closed = True
        if state.placing:
            state.placing.cancel()
        if state.placing or not state.has_open_request:
            self._vacate(matcher, state)
        elif state.helper:  # it may still write to the slot, which is freed once it replies
            state.helper.send(Close(state.slot))

    def _dispatch(self, request: MaskRequest, state: _MatcherState) -> None:
        if state.helper and state.helper.alive and state.isolated == state.needs_isolation:
            self._advance(state.helper, request, state, None)
        else:
            self._leave_helper(state)
            state.placing = self._loop.create_task(self._place(request, state))

    async def _place(self, request: MaskRequest, state: _MatcherState) -> None:
        """Build the matcher in the helper where it belongs, by replaying its tokens."""
        deadline, matcher = self._loop.time() + DEADLINE_SECONDS + 1, request.matcher
        try:
            guide = state.guide = state.guide or await self.compile_cache.get(matcher)
            state.isolated = state.needs_isolation
            async with asyncio.timeout_at(deadline):
                if state.isolated:
                    helper = await self._slow_helpers.helper(guide.key, matcher.tenant)
                else:
                    helper = await self._quick_helper(state.slot)
        except (GuideError, BusyError, InternalError) as error:
            self._conclude(request, state, error)
        except TimeoutError:
            self._conclude(request, state, BusyError("too many slow guides are in use; try again later"))
        except Exception as error:
            self._conclude(request, state, InternalError(f"the guide helpers failed: {error}"))
        else:
            state.helper, state.placing = helper, None
            helper.answers += 1
            own = matcher.guide
            start = Start(
                guide.key,
                guide.plan,
                matcher.prompt,
                matcher.max_tokens,
                matcher.has_bans,
                own.must_close,
                own.prefill,
                own.sources,
                state.tokens,
            )
            self._advance(helper, request, state, start)

    def _advance(self, helper: Helper, request: MaskRequest, state: _MatcherState, start: Start | None) -> None:
        order = Advance(state.slot, request.tokens, request.budget, request.hint, start)
        # Guides that are on their way to being slow share one turn, which also protects a client of the same tenant.
        in_debt = bool(state.guide and state.guide.debt)
        flow = (*request.matcher.tenant, in_debt, request.matcher.request)
        helper.send(order, flow, partial(self._replied, request, state))

    def _replied(self, request: MaskRequest, state: _MatcherState, reply: HelperReply | Lost) -> None:
        guide, was_at_work = state.guide, bool(self._shared.busy[state.slot])
        self._shared.busy[state.slot] = 0
        if state.closed or not guide:
            self._vacate(request.matcher, state)
        elif isinstance(reply, Advanced):
            self._charge(guide, reply)
            state.tokens += request.tokens
            del state.tokens[len(state.tokens) - reply.retracted :]
            row, quick = state.slot * self._setup.masks_per_slot, not state.needs_isolation
            masks = Masks(
                row, reply.draft, reply.complete, quick, guide.plan.parsed, reply.retracted, reply.refusal, reply.held
            )
            self._conclude(request, state, masks)
        elif isinstance(reply, Refused):
            self._conclude(request, state, GuideError(reply.reason))
        elif isinstance(reply, Failed):
            self._conclude(request, state, InternalError(reply.reason))
        elif isinstance(reply, Lost) and reply is not Lost.EVICTED and was_at_work:
            self._suspect(request, state, guide, reply)
        else:
            self._dispatch(request, state)

    def _charge(self, guide: CachedGuide, reply: Advanced) -> None:
        allowance = _MASK_ALLOWANCE_SECONDS * self._setup.time_scale * (1 + reply.draft.length)
        guide.debt = max(0.0, guide.debt + reply.seconds - allowance)
        if guide.debt > _MAX_DEBT_SECONDS * self._setup.time_scale:
            self.compile_cache.mark_slow(guide, f"its masks took {guide.debt:.2f} s more than their allowance")

    def _suspect(self, request: MaskRequest, state: _MatcherState, guide: CachedGuide, how: Lost) -> None:
        """Being at work when a helper was lost proves nothing. So the answer is first tried again, alone."""
        state.losses += 1
        if how is Lost.TOO_SLOW or state.losses > 1:
            self.compile_cache.mark_slow(guide, f"its helper {how.value}")
        if state.isolated and (how is Lost.TOO_SLOW or state.losses > 1):
            reason = (
                f"following or validating the guide {how.value} after {len(state.tokens) + len(request.tokens)} tokens"
            )
            self._conclude(request, state, GuideError(reason))
        else:
            self._dispatch(request, state)

    def _conclude(self, request: MaskRequest, state: _MatcherState, reply: Masks | Failure) -> None:
        state.has_open_request, state.placing = False, None
        self._reply(request.matcher, reply)

    def _reply(self, matcher: MatcherHandle, reply: Masks | Failure) -> None:
        if not self._replies:
            self._loop.call_soon(self._flush)
        self._replies.append((matcher, reply))

    def _flush(self) -> None:
        replies, self._replies = self._replies, []
        self._deliver(replies)

    def _vacate(self, matcher: MatcherHandle, state: _MatcherState) -> None:
        self._leave_helper(state)
        self._free_slots.append(state.slot)
        del self._matchers[matcher]

    def _leave_helper(self, state: _MatcherState) -> None:
        if state.helper:
            state.helper.send(Close(state.slot))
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
