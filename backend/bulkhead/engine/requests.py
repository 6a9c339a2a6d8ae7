"""The open requests, and every way that a sample goes on or ends. Only the engine's thread calls it."""

import logging
from collections.abc import Sequence

from bulkhead.engine.drafts import Drafter
from bulkhead.engine.generation import Generation
from bulkhead.engine.scheduler import Scheduler
from bulkhead.errors import Failure
from bulkhead.guides.matcher import has
from bulkhead.guides.pool.handles import MaskRequest, Masks, MatcherHandle
from bulkhead.guides.pool.pool import Answers, GuidePool
from bulkhead.protocol.request import FinishReason, Request, Update

log = logging.getLogger(__name__)


class RequestTracker:
    def __init__(
        self, scheduler: Scheduler[Generation], speculation: Drafter, guides: GuidePool, overlap: bool
    ) -> None:
        """With `overlap`, a sample that needs no draft runs while its mask is being filled."""
        self.scheduler = scheduler
        self.speculation = speculation
        self.masks = guides.masks
        self.requests: dict[Request, list[Generation]] = {}
        self.expected: set[Generation] = set()
        """Those whose masks should come at any moment."""
        self.retired = self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._guides = guides
        self._overlap = overlap
        self._owners: dict[MatcherHandle, Generation] = {}
        self._asks: list[MaskRequest] = []
        self._closed: list[MatcherHandle] = []
        self._news: dict[Request, None] = {}

    def open(self, request: Request, samples: list[Generation]) -> None:
        self.requests[request] = samples
        for sample in samples:
            self.scheduler.add(sample)
            if request.guide:
                sample.cursor = MatcherHandle(request.guide, request.prompt)
                self._owners[sample.cursor] = sample
            self.proceed(sample, [], None, ())

    def proceed(self, sample: Generation, chosen: list[int], reason: FinishReason | None, hint: Sequence[int]) -> None:
        """After `chosen` was appended: end the sample, or get its next draft and masks."""
        if chosen:
            self._news[sample.request] = None
        running = max(1, len(self.scheduler.running))
        if sample.cursor:
            # Even after its last token: only the helper's validation can make a guided answer finish with "stop".
            if reason == "stop":  # by EOS, or by a stop word in free text; either stands where the guide could end
                chosen = [*chosen[:-1], min(sample.eos_ids)]
            budget = self.speculation.budget(sample, running)
            self._asks.append(MaskRequest(sample.cursor, chosen, budget, hint))
            sample.mask_row = None
            sample.ready = self._overlap and sample.cursor.quick and not reason and not budget.length
            if sample.cursor.quick:
                self.expected.add(sample)
        elif reason:
            self._finish(sample, reason)
        else:
            self.speculation.draft_unguided(sample, chosen, hint, running)

    def take(self, answers: Answers) -> None:
        for cursor, answer in answers:
            if not (sample := self._owners.get(cursor)):
                continue
            self.expected.discard(sample)
            if not isinstance(answer, Masks):
                self.fail(sample.request, answer)
            elif answer.complete or not sample.room:
                self._finish(sample, "stop" if answer.complete else "length")
            else:
                sample.mask_row, sample.ready = answer.row, True
                self.speculation.adopt(sample, answer.draft)

    def may_end(self, sample: Generation, depth: int) -> bool:
        """Whether the guide, if any, is satisfied after `depth` draft tokens."""
        if sample.mask_row is None:
            return True
        return any(has(self.masks[sample.mask_row + depth], token) for token in sample.eos_ids)

    def fail(self, request: Request, error: Failure) -> None:
        self._abandon(request, Update(final=True, error=error))

    def cancel(self, request: Request) -> None:
        self._abandon(request, Update(final=True, cancelled=True))

    def flush(self) -> None:
        """Send the helpers their asks, and the requests their news."""
        if self._asks or self._closed:
            self._guides.send(self._asks, self._closed)
            self._asks, self._closed = [], []
        news, self._news = self._news, {}
        for request in news:
            samples = self.requests[request]
            final = all(sample.done for sample in samples)
            outputs = [
                sample.take_output() for sample in samples if sample.output.token_ids or sample.output.finish_reason
            ]
            if final:
                self._close(request)
            _emit(request, Update(tuple(outputs), final, cached_tokens=samples[0].cached or 0))

    def _finish(self, sample: Generation, reason: FinishReason) -> None:
        sample.finish(reason)
        self._retire(sample)
        self._news[sample.request] = None

    def _abandon(self, request: Request, update: Update) -> None:
        if request not in self.requests:
            return
        for sample in self.requests[request]:
            if not sample.done:
                self._retire(sample)
        self._news.pop(request, None)
        self._close(request)
        _emit(request, update)

    def _retire(self, sample: Generation) -> None:
        sample.done = True
        self.scheduler.remove(sample)
        self.expected.discard(sample)
        if sample.cursor:
            del self._owners[sample.cursor]
            self._closed.append(sample.cursor)

    def _close(self, request: Request) -> None:
        samples = self.requests.pop(request)
        self.retired += len(samples)
        self.generated_tokens += sum(sample.generated for sample in samples)
        if samples[0].cached is not None:
            self.prompt_tokens += len(request.prompt)
            self.cached_tokens += samples[0].cached


def _emit(request: Request, update: Update) -> None:
    try:
        request.emit(update)
    except Exception:
        log.exception("A request's listener failed")
