"""Takes a step's tokens: verifies the drafts, and tells each request. Only the engine's thread calls it."""

from bulkhead.engine.drafts import Drafter
from bulkhead.engine.generation import Generation
from bulkhead.engine.kv_cache import KVCacheManager
from bulkhead.engine.masks import MaskTracker
from bulkhead.engine.requests import RequestTracker
from bulkhead.engine.scheduler import StepPlan
from bulkhead.errors import Failure, GuideError, InternalError, RequestError
from bulkhead.model.batch import NOT_FINITE, Sampled
from bulkhead.protocol.request import FinishReason

Failures = dict[Generation, Failure]


class Committer:
    def __init__(self, cache: KVCacheManager, drafter: Drafter, masks: MaskTracker, requests: RequestTracker) -> None:
        self._cache = cache
        self._drafter = drafter
        self._masks = masks
        self._requests = requests

    def commit(self, plan: StepPlan[Generation], sampled: Sampled) -> Failures:
        """Returns the generations that got no token, which are left as they were."""
        failures: Failures = {}
        chosen: list[tuple[Generation, list[int], FinishReason | None]] = []
        ran: StepPlan[Generation] = {}
        end = 0
        for generation, span in plan.items():
            row, end, in_flight = end, end + span.sampled, generation.in_flight
            if not in_flight or in_flight[0] is not span:
                continue
            del in_flight[0]
            if row == end:
                self._cache.advance(generation, span.start + len(span.tokens))
            elif sampled.tokens[row] < 0:
                failures[generation] = _no_token(generation, sampled.tokens[row])
                in_flight.clear()
                continue
            else:
                tokens, ends_early, reason = self._verify(generation, sampled, row, end)
                if ends_early:
                    in_flight.clear()
                self._cache.advance(generation, len(generation.tokens) - 1)
                self._drafter.score(generation, span, tokens)
                chosen.append((generation, tokens, reason))
            ran[generation] = span

        hints = self._drafter.hints(ran)
        for generation, tokens, reason in chosen:
            self._requests.after_tokens(generation, tokens, reason, hints.get(generation, ()))
        self._requests.flush()
        return failures

    def _verify(
        self, generation: Generation, sampled: Sampled, first: int, end: int
    ) -> tuple[list[int], bool, FinishReason | None]:
        """Take each row's token for as long as the rows before it chose their draft tokens.

        Also says whether the generation will not go on from the last row, as a step in flight expects.
        """
        row = first
        while True:
            may_end = not generation.has_stops or self._masks.may_end(generation, row - first)
            reason = generation.append(sampled.tokens[row], sampled.logprobs.get(row), may_end)
            row += 1
            if reason or generation.has_thought_enough:
                return sampled.tokens[first:row], True, reason
            # If a later row's fault is real, the next step meets it in its first row.
            if row == end or not sampled.confirmed[row - 1] or sampled.tokens[row] < 0:
                return sampled.tokens[first:row], row < end, None


def _no_token(generation: Generation, code: int) -> Failure:
    where = f"after {generation.generated} tokens"
    if code == NOT_FINITE:
        return InternalError(f"the model's logits are NaN or infinite {where}")
    if generation.matcher:
        return GuideError(f"{where}, bad_words bans every token that the guide allows")
    return RequestError(f"{where}, bad_words and min_tokens leave no token to choose")
