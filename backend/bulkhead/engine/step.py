"""One step: schedule, run, verify, and tell each request. Only the engine's thread calls it."""

import logging
from collections.abc import Callable
from typing import TypeVar

from bulkhead.engine.drafts import Drafter
from bulkhead.engine.generation import Generation
from bulkhead.engine.masks import MaskTracker
from bulkhead.engine.requests import RequestTracker
from bulkhead.engine.sampling_batch import sample_rows
from bulkhead.engine.scheduler import Scheduler, StepPlan
from bulkhead.engine.sequence import MaskState
from bulkhead.errors import Failure, GuideError, InternalError, RequestError
from bulkhead.model.batch import NOT_FINITE, Batch, Sampled
from bulkhead.model.runner import DeviceLostError, Runner
from bulkhead.protocol.request import FinishReason

log = logging.getLogger(__name__)

T = TypeVar("T")
Failures = dict[Generation, Failure]


class _ModelError(Exception):
    """The model raised its `__cause__`. Any other exception in a step is a fault of the engine, and stops it."""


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
        self._runner = runner
        self._scheduler = scheduler
        self._drafter = drafter
        self._masks = masks
        self._requests = requests
        self._await_masks = await_masks
        self._budget = self._full_budget = runner.capacity.batch_tokens - runner.capacity.bidirectional_tokens

    def step(self) -> bool:
        """False if nothing could run."""
        plan = self._scheduler.schedule(self._budget)
        for source, target in self._scheduler.cache.copies:  # once: a retry could find the source overwritten
            self._runner.copy_block(source, target)
            self._drafter.copy_block(source, target)
        for generation in self._run(plan) if plan else ():
            self._run_alone(generation, plan)
        self._run_tower()
        return bool(plan or self._scheduler.tower_tokens)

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

    def _run_alone(self, generation: Generation, plan: StepPlan[Generation]) -> None:
        """Only a request that fails again by itself, and without its draft, is to blame."""
        span = plan[generation]
        if drafted := max(0, span.sampled - 1):
            span = span._replace(tokens=span.tokens[:-drafted], sampled=1)
        if not generation.done:
            for failure in self._run({generation: span}).values():
                self._scheduler.cache.distrust(generation)
                self._requests.fail(generation.request, failure)

    def _run(self, plan: StepPlan[Generation]) -> Failures:
        """Returns the generations that failed, which are left as they were."""
        try:
            sampled = self._compute(plan)
        except _ModelError as failure:
            if isinstance(error := failure.__cause__, MemoryError):
                return self._shrink(plan)
            log.error("A step of %d sequences failed", len(plan), exc_info=error)
            reason = f"the model failed on this request ({type(error).__name__})"
            return {generation: InternalError(reason) for generation in plan}
        self._budget = min(self._budget + 1, self._full_budget)
        return self._commit(plan, sampled)

    def _compute(self, plan: StepPlan[Generation]) -> Sampled:
        future = _in_model(lambda: self._runner.submit(Batch.of(list(plan.values()))))
        if not any(span.sampled for span in plan.values()):
            return Sampled([], [], {})
        self._await_masks()
        return _in_model(lambda: future.result(sample_rows(plan, self._masks.rows)))

    def _shrink(self, plan: StepPlan[Generation]) -> Failures:
        """Out of memory: the newest sequence is preempted, and steps are smaller for a while."""
        tokens = sum(len(span.tokens) for span in plan.values())
        log.warning("A step of %d tokens ran out of memory", tokens)
        if tokens == 1 or (self._budget == 1 and len(plan) == 1):
            return dict.fromkeys(plan, InternalError("out of memory, even for one token of this request alone"))
        self._budget = max(1, min(tokens, self._budget) // 2)
        if len(plan) > 1 and not (newest := max(plan, key=lambda generation: generation.arrival)).done:
            self._scheduler.preempt(newest)
        return {}

    def _commit(self, plan: StepPlan[Generation], sampled: Sampled) -> Failures:
        failures: Failures = {}
        chosen: dict[Generation, tuple[list[int], FinishReason | None]] = {}
        ran: StepPlan[Generation] = {}
        end = 0
        for generation, span in plan.items():
            rows, end = range(end, end + span.sampled), end + span.sampled
            if generation.done:
                continue
            if not rows:
                self._scheduler.cache.advance(generation, span.start + len(span.tokens))
            elif generation.mask_state is not MaskState.READY:
                continue  # its mask is late, so the unmasked token is dropped
            elif sampled.tokens[rows[0]] < 0:
                failures[generation] = _no_token(generation, sampled.tokens[rows[0]])
                continue
            else:
                chosen[generation] = self._verify(generation, sampled, rows)
                self._scheduler.cache.advance(generation, len(generation.tokens) - 1)
                self._drafter.score(generation, span, chosen[generation][0])
            ran[generation] = span

        hints = self._drafter.hints(ran, len(self._scheduler.running))
        for generation, (tokens, reason) in chosen.items():
            self._requests.after_tokens(generation, tokens, reason, hints.get(generation, ()))
        self._requests.flush()
        return failures

    def _verify(self, generation: Generation, sampled: Sampled, rows: range) -> tuple[list[int], FinishReason | None]:
        """Take each row's token for as long as the rows before it chose their draft tokens."""
        tokens: list[int] = []
        reason = None
        for depth, row in enumerate(rows):
            if sampled.tokens[row] < 0:
                break  # if the fault is real, the next step meets it in its first row
            tokens.append(sampled.tokens[row])
            reason = generation.append(tokens[-1], sampled.logprobs.get(row), self._masks.may_end(generation, depth))
            if reason or not sampled.confirmed[row] or generation.has_thought_enough:
                break
        return tokens, reason


def _in_model(call: Callable[[], T]) -> T:
    try:
        return call()
    except DeviceLostError:
        raise
    except Exception as error:
        raise _ModelError from error


def _no_token(generation: Generation, code: int) -> Failure:
    where = f"after {generation.generated} tokens"
    if code == NOT_FINITE:
        return InternalError(f"the model's logits are NaN or infinite {where}")
    if generation.matcher:
        return GuideError(f"{where}, bad_words bans every token that the guide allows")
    return RequestError(f"{where}, bad_words and min_tokens leave no token to choose")
