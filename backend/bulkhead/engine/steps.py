"""The steps in flight: it launches each plan on the runner, samples it, and hands its result on.

A step's rows are never removed. Whoever rolls a sequence back raises its epoch in `Slots`, and its rows then no longer
count in any step that was planned before.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from bulkhead.engine.commit import Committer, Failures
from bulkhead.engine.images import ImageEncoder
from bulkhead.engine.plan import StepPlan
from bulkhead.engine.requests import RequestTracker
from bulkhead.engine.sampling_rows import RowBuilder
from bulkhead.engine.scheduler import Scheduler
from bulkhead.engine.slots import MaskState
from bulkhead.errors import InternalError
from bulkhead.model.batch import Batch, Features, Ints, Sampled
from bulkhead.model.runner import DeviceLostError, Forward, PendingTokens, Pipeline, Runner
from bulkhead.protocol.request import Logprobs

log = logging.getLogger(__name__)


@dataclass
class _Step:
    plan: StepPlan
    batch: Batch
    forward: Forward | None = None
    tokens: PendingTokens | None = None
    scores: list[Logprobs] = field(default_factory=list)
    """Of the batch's targets."""
    features: Features = None
    """For a draft head."""
    unrun_copies: list[tuple[int, int]] | None = None
    """In a pipeline, until the last stage runs the step: the blocks to copy first."""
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


class Steps:
    def __init__(
        self,
        runner: Runner,
        draft_runner: Runner | None,
        images: ImageEncoder | None,
        scheduler: Scheduler,
        rows: RowBuilder,
        committer: Committer,
        requests: RequestTracker,
    ) -> None:
        capacity = runner.capacity
        self.max_tokens = self._usual_tokens = capacity.batch_tokens - capacity.bidirectional_tokens
        """For the next step. It is lower for a while after a step has run out of memory."""
        self._runner = runner
        self._draft_runner = draft_runner
        self._images = images
        self._scheduler = scheduler
        self._slots = scheduler.cache.slots
        self._rows = rows
        self._committer = committer
        self._requests = requests
        self._in_flight: deque[_Step] = deque()
        self._pipeline = cast(Pipeline, runner) if capacity.stages > 1 else None
        self._copies: list[tuple[int, int]] = []
        """In a pipeline, copies wait for the next batch."""
        # RoPE that follows the length needs a step's result before the next is planned.
        self._overlaps = capacity.feeds_tokens and not capacity.rope_scaling

    def __len__(self) -> int:
        return len(self._in_flight)

    @property
    def can_overlap(self) -> bool:
        """Whether the next step may be launched before the one in flight is finished."""
        step = self._in_flight[-1]
        return self._overlaps and not (step.error or step.plan.is_retry or self._scheduler.suspects)

    @property
    def oldest_slots(self) -> Ints:
        return self._in_flight[0].plan.slots

    def launch(self, plan: StepPlan) -> None:
        if self._pipeline:
            self._send_ahead(self._pipeline, plan)
        else:
            self._copy_blocks(plan.copies)
            if plan.batch:
                self._in_flight.append(step := _Step(plan, plan.batch))
                self._run(step)
        self._run_tower(plan)

    def _send_ahead(self, pipeline: Pipeline, plan: StepPlan) -> None:
        self._copies += plan.copies
        if plan.batch:
            copies, self._copies = self._copies, []
            self._in_flight.append(_Step(plan, plan.batch, unrun_copies=copies))
            pipeline.send_ahead(copies, plan.batch)

    def run_last_stage(self, index: int) -> None:
        """In a pipeline: for the step with that many older ones in flight, unless it has had its turn."""
        if (step := self._in_flight[index]).unrun_copies is not None:
            self._copy_blocks(step.unrun_copies)
            step.unrun_copies = None
            self._run(step)

    def _copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            self._runner.copy_block(source, target)
            if self._draft_runner:
                self._draft_runner.copy_block(source, target)

    def _run(self, step: _Step) -> None:
        with step.in_model():
            step.forward = self._runner.forward(step.batch)
            if self._draft_runner and self._draft_runner.capacity.is_head:
                step.features = step.forward.features()

    def sample(self) -> None:
        """Begin to sample the oldest step. A sequence whose mask has not come is taken out of it."""
        step, state = self._in_flight[0], self._slots
        plan = step.plan
        wants_token = plan.live_spans(state) & (plan.samples > 0)
        has_mask = state.mask_state[plan.slots] == MaskState.READY.value
        state.roll_back(plan.slots[wants_token & ~has_mask])
        if step.forward and (wants_token & has_mask).any():
            rows = self._rows.rows(plan, step.batch)
            with step.in_model():
                step.tokens = step.forward.sample(rows)
        if step.forward and len(step.batch.scored):
            with step.in_model():
                step.scores = step.forward.logprobs()
        step.forward = None  # its logits can go before the next step needs the memory

    def finish(self) -> float:
        """Wait for the oldest step, and commit it. Returns the seconds of waiting."""
        step, sampled, started = self._in_flight.popleft(), Sampled([], {}), time.monotonic()
        if step.tokens:
            with step.in_model():
                sampled = step.tokens.wait()
        waited = time.monotonic() - started
        if step.error:
            failures = self._recover(step.plan, step.error)
        else:
            self.max_tokens = min(self.max_tokens + 1, self._usual_tokens)
            failures = self._committer.commit(step.plan, step.batch, sampled, step.scores, step.features)
        self._blame(step.plan, failures)
        return waited

    def _recover(self, plan: StepPlan, error: Exception) -> Failures:
        """After the model raised, every sequence of the step is as it was before."""
        spans = np.flatnonzero(plan.live_spans(self._slots)).tolist()
        self._slots.roll_back(plan.slots[spans])
        if not isinstance(error, MemoryError):
            log.error("A step of %d sequences failed", len(plan.sequences), exc_info=error)
            return {span: InternalError(f"the model failed on this request ({type(error).__name__})") for span in spans}
        tokens = int(plan.lengths.sum())
        log.warning("A step of %d tokens ran out of memory", tokens)
        if len(plan.sequences) == 1 and (tokens == 1 or self.max_tokens == 1):
            return dict.fromkeys(spans, InternalError("out of memory, even for one token of this request alone"))
        self.max_tokens = max(1, min(tokens, self.max_tokens) // 2)
        if len(spans) > 1:
            self._scheduler.preempt(max((plan.sequences[span] for span in spans), key=lambda each: each.arrival))
        return {}

    def _blame(self, plan: StepPlan, failures: Failures) -> None:
        """Only a request that fails again by itself, and without its draft, is to blame."""
        for span, failure in failures.items():
            sequence = plan.sequences[span]
            if plan.is_retry:
                self._scheduler.cache.distrust(sequence)
                self._requests.fail(self._requests.generations[sequence.slot].request, failure)
            else:
                self._scheduler.suspects[sequence] = plan.lengths.item(span)

    def _run_tower(self, plan: StepPlan) -> None:
        for sequence, tokens in plan.tower_tokens.items():
            if not self._images or not (error := self._images.advance(sequence, tokens)):
                continue
            if isinstance(error, DeviceLostError):
                raise error
            log.error("The vision tower failed", exc_info=error)
            reason = f"the vision tower failed on an image of this request ({type(error).__name__})"
            self._requests.fail(self._requests.generations[sequence.slot].request, InternalError(reason))
