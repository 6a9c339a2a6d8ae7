"""Every way that a generation goes on or ends. Only the engine's thread calls it."""

from collections.abc import Callable, Sequence

from bulkhead.engine.drafts import Drafter
from bulkhead.engine.generation import Generation
from bulkhead.engine.masks import MaskTracker
from bulkhead.engine.scheduler import Scheduler
from bulkhead.errors import Failure
from bulkhead.guides.pool.handles import MaskReplies, Masks
from bulkhead.protocol.request import FinishReason, Request, Update


class RequestTracker:
    def __init__(
        self,
        scheduler: Scheduler[Generation],
        drafter: Drafter,
        masks: MaskTracker,
        emit: Callable[[Request, Update], None],
    ) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._scheduler = scheduler
        self._drafter = drafter
        self._masks = masks
        self._emit = emit
        self._requests: dict[Request, list[Generation]] = {}
        self._dirty: dict[Request, None] = {}

    def add(self, request: Request, generations: list[Generation]) -> None:
        self._requests[request] = generations
        for generation in generations:
            self._scheduler.add(generation)
            self.after_tokens(generation, [], None, ())

    def after_tokens(
        self, generation: Generation, chosen: list[int], reason: FinishReason | None, hint: Sequence[int]
    ) -> None:
        """After `chosen` was appended: end the generation, or get its next draft and masks."""
        if not reason and generation.has_thought_enough:
            reason, hint, generation.draft = generation.end_thinking(chosen), (), []
        generation.has_last_token = reason is not None
        if chosen:
            self._dirty[generation.request] = None
            generation.timeline.end("prefill")
        if generation.matcher:
            # Even after its last token: only the helper's validation can make a guided answer finish with "stop".
            if reason == "stop":  # by EOS, or by a stop word in free text; either stands where the guide could end
                chosen = [*chosen[:-1], min(generation.eos_ids)]
            budget = self._drafter.budget(generation)
            awaits_draft = self._drafter.awaits_drafts and budget.length > 0
            self._masks.request(generation, generation.matcher, chosen, budget, hint, awaits_draft)
        elif reason:
            self._finish(generation, reason)
        else:
            self._drafter.draft_unguided(generation, hint)

    def on_masks(self, replies: MaskReplies) -> None:
        for matcher, reply in replies:
            if not (generation := self._masks.owner(matcher)):
                continue
            if not isinstance(reply, Masks):
                self.fail(generation.request, reply)
                continue
            generation.timeline.end("guide")
            if generation.unconfirmed:
                self._dirty[generation.request] = None
            generation.confirm(reply)
            if reply.retracted:
                self._scheduler.rewind(generation)
            if reply.complete or not generation.room:
                self._finish(generation, "stop" if reply.complete and not generation.steered else "length")
            else:
                self._masks.receive(generation, reply)
                self._drafter.adopt(generation, reply.draft)

    def fail(self, request: Request, error: Failure) -> None:
        self._abort(request, Update(final=True, error=error))

    def cancel(self, request: Request) -> None:
        self._abort(request, Update(final=True, cancelled=True))

    def flush(self) -> None:
        """Send the helpers their mask requests, and the requests their new output."""
        self._masks.flush()
        dirty, self._dirty = self._dirty, {}
        for request in dirty:
            outputs, final, generations = [], True, self._requests[request]
            for each in generations:
                # A last token waits for its finish reason, so that a stream and a whole answer treat it alike.
                output = each.output
                if output.finish_reason or (output.token_ids and not each.has_last_token and not each.unconfirmed):
                    outputs.append(each.take_output())
                final = final and each.done
            if final:
                self._close(request)
            if outputs:
                self._emit(request, Update(tuple(outputs), final, None, False, _cached_tokens(generations) or 0))

    def _finish(self, generation: Generation, reason: FinishReason) -> None:
        generation.finish(reason)
        self._retire(generation)
        self._dirty[generation.request] = None

    def _abort(self, request: Request, update: Update) -> None:
        if request not in self._requests:
            return
        for generation in self._requests[request]:
            if not generation.done:
                self._retire(generation)
        self._dirty.pop(request, None)
        self._close(request)
        self._emit(request, update)

    def _retire(self, generation: Generation) -> None:
        generation.done = True
        self._scheduler.remove(generation)
        self._masks.close(generation)

    def _close(self, request: Request) -> None:
        generations = self._requests.pop(request)
        self.generated_tokens += sum(generation.generated for generation in generations)
        if (cached := _cached_tokens(generations)) is not None:
            self.prompt_tokens += len(request.prompt.token_ids)
            self.cached_tokens += cached


def _cached_tokens(generations: Sequence[Generation]) -> int | None:
    """Of the first that ran, from which the others took the prompt."""
    if len(generations) == 1:
        return generations[0].cached
    return min((each.cached for each in generations if each.cached is not None), default=None)
