"""Runs the steps: schedule, submit, sample and commit. Only the engine's thread calls it.

Where the runner feeds tokens on the device, steps overlap: the next is submitted before the last is committed, as if
each sequence will go on and accept all of its draft. Where one does not, its part of the next step is discarded. What
that part wrote lies past the sequence's end, and the device runs steps in order, so nobody ever reads it.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bulkhead.engine.commit import Committer, Failures
from bulkhead.engine.drafts import Drafter
from bulkhead.engine.generation import Generation
from bulkhead.engine.masks import MaskTracker
from bulkhead.engine.requests import RequestTracker
from bulkhead.engine.sampling_batch import sample_rows
from bulkhead.engine.scheduler import Scheduler, StepPlan
from bulkhead.engine.sequence import MaskState
from bulkhead.errors import InternalError
from bulkhead.model.batch import Batch, Sampled
from bulkhead.model.runner import DeviceLostError, Runner, StepFuture
from bulkhead.speculation.throttle import StepTimes

log = logging.getLogger(__name__)


@dataclass
class _Step:
    plan: StepPlan[Generation]
    rows: int
    future: StepFuture | None = None
    read: Callable[[], Sampled] | None = None
    mask_wait: float = 0
    device_wait: float = 0
    error: Exception | None = None
    """What the model raised. Any other exception in a step is a fault of the engine, and stops it."""

    @contextmanager
    def in_model(self) -> Iterator[None]:
        try:
            yield
        except DeviceLostError:
            raise
        except Exception as error:
            self.error = error


class StepExecutor:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler[Generation],
        drafter: Drafter,
        masks: MaskTracker,
        requests: RequestTracker,
        await_masks: Callable[[], None],
    ) -> None:
        capacity = runner.capacity
        self._runner = runner
        self._scheduler = scheduler
        self._drafter = drafter
        self._masks = masks
        self._requests = requests
        self._committer = Committer(scheduler.cache, drafter, masks, requests)
        self._await_masks = await_masks
        self._budget = self._full_budget = capacity.batch_tokens - capacity.bidirectional_tokens
        # A recurrent state, and RoPE that follows the length, need a step's result before the next is planned.
        self._overlaps = capacity.feeds_tokens and not capacity.recurrent and not capacity.rope_scaling
        self._in_flight: _Step | None = None

    def step(self) -> bool:
        """False if nothing could run."""
        last, self._in_flight, started = self._in_flight, None, time.monotonic()
        if last:
            self._sample(last)
        overlaps = self._overlaps and not self._drafter.awaits_drafts
        schedules = not last or (overlaps and not last.error)
        plan = self._schedule() if schedules else {}
        step = self._submit(plan) if plan else None
        self._drafter.plan_step(len(self._scheduler.running))

        suspects = {generation: last.plan[generation] for generation in self._finish(last)} if last else {}
        if last:
            self._drafter.throttle.record(StepTimes(time.monotonic() - started, last.mask_wait, last.device_wait))
        if step and overlaps and not step.error and not suspects:
            self._in_flight = step
        elif step:
            self._sample(step)
            suspects |= {generation: plan[generation] for generation in self._finish(step)}
        self._run_each_alone(suspects)
        if schedules:
            self._run_tower()
        return bool(last or step or self._scheduler.tower_tokens)

    def _schedule(self) -> StepPlan[Generation]:
        plan = self._scheduler.schedule(self._budget)
        for source, target in self._scheduler.cache.copies:  # once: a retry could find the source overwritten
            self._runner.copy_block(source, target)
            self._drafter.copy_block(source, target)
        return plan

    def _submit(self, plan: StepPlan[Generation]) -> _Step:
        rows = 0
        for generation, span in plan.items():
            rows += span.sampled
            generation.in_flight.append(span)
            generation.last_row = rows - 1
        step = _Step(plan, rows)
        with step.in_model():
            step.future = self._runner.submit(Batch.of(list(plan.values())))
        return step

    def _sample(self, step: _Step) -> None:
        if not step.future or not step.rows:
            return
        started = time.monotonic()
        self._await_masks()
        step.mask_wait = time.monotonic() - started
        discarded = set()
        for generation, span in step.plan.items():
            if span.sampled and generation.mask_state is not MaskState.READY:
                generation.in_flight.clear()  # its mask is late
            if not generation.in_flight:
                discarded.add(generation)
        if len(discarded) < len(step.plan):
            with step.in_model():
                step.read = step.future.begin(sample_rows(step.plan, discarded, self._masks.rows))

    def _finish(self, step: _Step) -> Failures:
        """Returns the generations that failed, which are left as they were."""
        sampled, started = Sampled([], [], {}), time.monotonic()
        if step.read:
            with step.in_model():
                sampled = step.read()
        step.device_wait = time.monotonic() - started
        if not step.error:
            self._budget = min(self._budget + 1, self._full_budget)
            return self._committer.commit(step.plan, sampled)
        lost = [each for each, span in step.plan.items() if each.in_flight and each.in_flight[0] is span]
        for generation in lost:
            generation.in_flight.clear()
        if isinstance(step.error, MemoryError):
            return self._shrink(step.plan)
        log.error("A step of %d sequences failed", len(step.plan), exc_info=step.error)
        return {each: InternalError(f"the model failed on this request ({type(step.error).__name__})") for each in lost}

    def _run_each_alone(self, suspects: StepPlan[Generation]) -> None:
        """Only a request that fails again by itself, and without its draft, is to blame."""
        for generation, span in suspects.items():
            if not generation.is_running or generation.computed != span.start:
                continue
            end = span.start + len(span.tokens) - max(0, span.sampled - 1)
            alone = span._replace(tokens=generation.tokens[span.start : end], sampled=min(1, span.sampled), fed_row=-1)
            self._sample(step := self._submit({generation: alone}))
            for failure in self._finish(step).values():
                self._scheduler.cache.distrust(generation)
                self._requests.fail(generation.request, failure)

    def _shrink(self, plan: StepPlan[Generation]) -> Failures:
        """Out of memory: the newest sequence is preempted, and steps are smaller for a while."""
        tokens = sum(len(span.tokens) for span in plan.values())
        log.warning("A step of %d tokens ran out of memory", tokens)
        if tokens == 1 or (self._budget == 1 and len(plan) == 1):
            return dict.fromkeys(plan, InternalError("out of memory, even for one token of this request alone"))
        self._budget = max(1, min(tokens, self._budget) // 2)
        if len(plan) > 1 and (newest := max(plan, key=lambda generation: generation.arrival)).is_running:
            self._scheduler.preempt(newest)
        return {}

    def _run_tower(self) -> None:
        images = self._scheduler.images
        for generation, tokens in self._scheduler.tower_tokens.items():
            if not images or not (error := images.advance(generation, tokens)):
                continue
            if isinstance(error, DeviceLostError):
                raise error
            log.error("The vision tower failed", exc_info=error)
            reason = f"the vision tower failed on an image of this request ({type(error).__name__})"
            self._requests.fail(generation.request, InternalError(reason))
