"""One step at a time: schedule, run, verify, and tell each request. Only the engine's thread calls it."""

import logging
from collections.abc import Callable

from bulkhead.engine.generation import Generation
from bulkhead.engine.requests import RequestTracker
from bulkhead.engine.sampling_batch import sample_rows
from bulkhead.engine.scheduler import StepPlan
from bulkhead.errors import Failure, GuideError, InternalError, RequestError
from bulkhead.model.batch import NOT_FINITE, Batch, Sampled
from bulkhead.model.runner import DeviceLostError, Runner
from bulkhead.protocol.request import FinishReason

log = logging.getLogger(__name__)


class Stepper:
    def __init__(self, runner: Runner, ledger: RequestTracker, await_masks: Callable[[], None]) -> None:
        self._runner = runner
        self._ledger = ledger
        self._scheduler = ledger.scheduler
        self._await_masks = await_masks
        self._budget = runner.capacity.batch_tokens

    def step(self) -> bool:
        """False if nothing could run."""
        plan = self._scheduler.schedule(self._budget)
        if not plan:
            return False
        for source, target in self._scheduler.copies:  # once: a retry could find the source overwritten
            self._runner.copy_block(source, target)
            self._ledger.speculation.copy_block(source, target)
        for sample in self._run(plan):
            self._run_alone(sample, plan)
        return True

    def _run_alone(self, sample: Generation, plan: StepPlan[Generation]) -> None:
        """Only a request that fails again by itself, and without its draft, is to blame."""
        span = plan[sample]
        if drafted := max(0, span.sampled - 1):
            span = span._replace(tokens=span.tokens[:-drafted], sampled=1)
        if not sample.done:
            for failure in self._run({sample: span}).values():
                self._scheduler.distrust(sample)
                self._ledger.fail(sample.request, failure)

    def _run(self, plan: StepPlan[Generation]) -> dict[Generation, Failure]:
        """Returns the samples that failed, which are left as they were."""
        try:
            sampled = self._compute(plan)
        except DeviceLostError:
            raise
        except MemoryError:
            return self._shrink(plan)
        except Exception as error:
            log.exception("A step of %d sequences failed", len(plan))
            return dict.fromkeys(plan, InternalError(f"the model failed on this request ({type(error).__name__})"))
        self._budget = min(self._budget + 1, self._runner.capacity.batch_tokens)
        return self._commit(plan, sampled)

    def _compute(self, plan: StepPlan[Generation]) -> Sampled:
        batch = Batch.of(list(plan.values()))
        future = self._runner.submit(batch)
        if not len(batch.sampled):
            return Sampled([], [], {})
        self._await_masks()
        return future.result(sample_rows(plan, self._ledger.masks))

    def _shrink(self, plan: StepPlan[Generation]) -> dict[Generation, Failure]:
        """Out of memory: the newest sequence gives way, and steps are smaller for a while."""
        tokens = sum(len(span.tokens) for span in plan.values())
        log.warning("A step of %d tokens ran out of memory", tokens)
        if tokens == 1:
            return dict.fromkeys(plan, InternalError("out of memory, even for one token of this request alone"))
        self._budget = tokens // 2
        if len(plan) > 1 and not (newest := list(plan)[-1]).done:
            self._scheduler.preempt(newest)
        return {}

    def _commit(self, plan: StepPlan[Generation], sampled: Sampled) -> dict[Generation, Failure]:
        failures: dict[Generation, Failure] = {}
        chosen: dict[Generation, tuple[list[int], FinishReason | None]] = {}
        ran: StepPlan[Generation] = {}
        end = 0
        for sample, span in plan.items():
            rows, end = range(end, end + span.sampled), end + span.sampled
            if sample.done:
                continue
            if not rows:
                self._scheduler.advance(sample, span.start + len(span.tokens))
            elif sample.cursor and sample.mask_row is None:
                sample.ready = False  # its mask is late: the unmasked token is dropped, and it sits out
                continue
            elif sampled.tokens[rows[0]] < 0:
                failures[sample] = _no_token(sample, sampled.tokens[rows[0]])
                continue
            else:
                chosen[sample] = self._verify(sample, sampled, rows)
                self._scheduler.advance(sample, len(sample.tokens) - 1)
                self._ledger.speculation.score(sample, span, chosen[sample][0])
            ran[sample] = span

        hints = self._ledger.speculation.hints(ran, len(self._scheduler.running))
        for sample, (tokens, reason) in chosen.items():
            self._ledger.proceed(sample, tokens, reason, hints.get(sample, ()))
        self._ledger.flush()
        return failures

    def _verify(self, sample: Generation, sampled: Sampled, rows: range) -> tuple[list[int], FinishReason | None]:
        """Take each row's token for as long as the rows before it chose their draft tokens."""
        tokens: list[int] = []
        reason = None
        for depth, row in enumerate(rows):
            if sampled.tokens[row] < 0:
                break  # if the fault is real, the next step meets it in its first row
            tokens.append(sampled.tokens[row])
            reason = sample.append(tokens[-1], sampled.logprobs.get(row), self._ledger.may_end(sample, depth))
            if reason or not sampled.confirmed[row]:
                break
        return tokens, reason


def _no_token(sample: Generation, code: int) -> Failure:
    where = f"after {sample.generated} tokens"
    if code == NOT_FINITE:
        return InternalError(f"the model's logits are NaN or infinite {where}")
    if sample.cursor:
        return GuideError(f"{where}, bad_words bans every token that the guide allows")
    return RequestError(f"{where}, bad_words and min_tokens leave no token to choose")
