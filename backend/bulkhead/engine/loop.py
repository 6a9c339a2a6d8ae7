"""The engine's thread. It alone reads the inbox, and it calls down into the other modules, which never call back."""

import contextlib
import queue
import time
from collections.abc import Callable, Collection

from bulkhead.config.settings import Settings
from bulkhead.engine.commit import Committer
from bulkhead.engine.drafts import Drafter
from bulkhead.engine.generation import Generation
from bulkhead.engine.images import ImageEncoder
from bulkhead.engine.kv_cache import KVCacheManager
from bulkhead.engine.masks import STALL_SECONDS, MaskTracker
from bulkhead.engine.outputs import Emit, Outputs
from bulkhead.engine.requests import RequestTracker
from bulkhead.engine.sampling_rows import RowBuilder
from bulkhead.engine.scheduler import Scheduler
from bulkhead.engine.slots import MaskState, Slots
from bulkhead.engine.steps import Steps
from bulkhead.guides.pool.pool import GuidePool
from bulkhead.model.batch import Ints
from bulkhead.model.runner import Runner
from bulkhead.protocol.tokens import TokenTable
from bulkhead.speculation.throttle import StepTimes

_PATIENCE_SECONDS = 0.02
"""How long a step waits for the masks of quick guides, before it goes on without their sequences."""
_SECONDS_PER_MASK = 0.0003
"""A large batch waits longer."""
_IDLE_SECONDS = 0.25


class Loop:
    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        draft_runner: Runner | None,
        guides: GuidePool,
        images: ImageEncoder | None,
        token_table: TokenTable,
        emit: Emit,
    ) -> None:
        self.inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        """Other threads put calls here: new requests, cancellations and the helpers' replies."""
        capacity = runner.capacity
        slots, generations = Slots(capacity.sequences + settings.max_queued_seqs, capacity), dict[int, Generation]()
        cache = KVCacheManager(capacity, slots, settings.enable_prefix_caching)
        rows = RowBuilder(slots, generations, guides.masks)
        self.drafter = Drafter(settings, capacity, slots, generations, draft_runner)
        self.scheduler = Scheduler(cache, self.drafter.lookahead, images)
        self.masks = MaskTracker(guides, slots, capacity.asynchronous)
        self.outputs = Outputs(slots, generations, self.masks, token_table, emit)
        self.requests = RequestTracker(generations, self.scheduler, self.drafter, self.masks, rows, self.outputs)
        committer = Committer(cache, self.drafter, self.outputs, self.requests)
        self._steps = Steps(runner, draft_runner, images, self.scheduler, rows, committer, self.requests)
        self._stages = capacity.stages
        self._runs_ahead = capacity.asynchronous and not draft_runner

    def turn(self) -> None:
        """Launch a step if a stage is free, and otherwise finish one. It waits only briefly for anything else."""
        if len(self._steps) < self._stages:
            self._read_inbox([MaskState.DUE_BEFORE_STEP])
            if self._launch_step():
                return
        if not self._steps:
            self._take(STALL_SECONDS if self.masks.count([MaskState.LATE]) else _IDLE_SECONDS)
        elif self._stages > 1:
            self._finish_in_pipeline()
        else:
            self._finish_step()

    def _launch_step(self) -> bool:
        """False if nothing could run."""
        self.masks.mark_stalled()
        plan = self.scheduler.schedule(self._steps.max_tokens)
        self._steps.launch(plan)
        self.drafter.adapt(len(self.scheduler.running))
        return not plan.is_empty

    def _finish_step(self) -> None:
        """Where steps overlap, the next is launched first, so that the device works while the host commits this one."""
        started = time.monotonic()
        overlaps = self._steps.can_overlap and not self.drafter.awaits_drafts
        self._read_inbox([MaskState.DUE_IN_STEP, MaskState.DUE_BEFORE_STEP] if overlaps else [MaskState.DUE_IN_STEP])
        mask_wait = time.monotonic() - started
        self._steps.sample()
        if overlaps and self._steps.can_overlap:  # unless sampling has just failed
            self._launch_step()
        device_wait = self._steps.finish()
        self._flush()
        if overlaps:
            self.drafter.throttle.record(StepTimes(time.monotonic() - started, mask_wait, device_wait))

    def _finish_in_pipeline(self) -> None:
        """An asynchronous device gets the following step first, so that it works while the host commits this one."""
        self._steps.run_last_stage(0)
        self._read_inbox([MaskState.DUE_IN_STEP], self._steps.oldest_slots)
        self._steps.sample()
        if self._runs_ahead and len(self._steps) > 1:
            self._steps.run_last_stage(1)
        self._steps.finish()
        self._flush()

    def _read_inbox(self, due: Collection[MaskState], slots: Ints | None = None) -> None:
        """Take what has come, and wait briefly for the masks that are `due`, of all sequences or only of these."""
        for _ in range(self.inbox.qsize()):  # no more, or a flood of requests could keep every step from starting
            self._take(0)
        if not (awaited := self.masks.count(due, slots)):
            return
        deadline = time.monotonic() + max(_PATIENCE_SECONDS, _SECONDS_PER_MASK * awaited)
        while (left := deadline - time.monotonic()) > 0:
            self._take(left)
            if not self.masks.count(due, slots):
                return
        self.masks.stop_waiting(due, slots)

    def _take(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            self.inbox.get(timeout=timeout)()
        self._flush()

    def _flush(self) -> None:
        """Send the helpers their mask requests, and the requests their new output."""
        self.masks.flush()
        self.outputs.flush()
