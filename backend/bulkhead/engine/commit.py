"""Takes a step's result: verifies the drafts, and appends the accepted tokens to their answers."""

import math

import numpy as np

from bulkhead.engine.drafts import Drafter
from bulkhead.engine.kv_cache import KVCacheManager
from bulkhead.engine.outputs import Outputs
from bulkhead.engine.plan import StepPlan
from bulkhead.engine.requests import RequestTracker
from bulkhead.errors import Failure, GuideError, InternalError, RequestError
from bulkhead.model.batch import NOT_FINITE, Batch, Features, Ints, Sampled, ranges
from bulkhead.protocol.request import Logprobs

Failures = dict[int, Failure]
"""By the index of the span in its plan."""


class Committer:
    def __init__(self, cache: KVCacheManager, drafter: Drafter, outputs: Outputs, requests: RequestTracker) -> None:
        self._cache = cache
        self._slots = cache.slots
        self._drafter = drafter
        self._outputs = outputs
        self._requests = requests

    def commit(
        self, plan: StepPlan, batch: Batch, sampled: Sampled, scores: list[Logprobs], features: Features
    ) -> Failures:
        """Returns the spans that got no token, whose sequences are left as they were before the step."""
        state, tokens = self._slots, np.array(sampled.tokens, np.int32)
        failures = self._take_scores(plan, batch, scores) if scores else {}
        succeeded = plan.live_spans(state)
        spans = np.flatnonzero(succeeded & (plan.samples > 0))
        first_tokens = tokens[plan.first_rows[spans]]
        for span in spans[first_tokens < 0].tolist():
            failures[span] = self._no_token(plan.slots.item(span), tokens.item(plan.first_rows[span]))
            succeeded[span] = False
            state.roll_back(plan.slots.item(span))

        spans = spans[first_tokens >= 0]
        slots, first_rows, samples = plan.slots[spans], plan.first_rows[spans], plan.samples[spans]
        verified = self._verify(plan, batch, tokens, first_rows) if np.count_nonzero(samples > 1) else samples
        counts, interrupted = self._outputs.append(slots, first_rows, verified, sampled)
        state.append(slots, counts, tokens[ranges(first_rows, counts)])

        # A rejected draft token's keys and values stay behind in the cache, where the next step overwrites them.
        ends = plan.starts + plan.lengths
        computed = ends.copy()
        computed[spans] -= samples - counts
        ran = plan.slots[succeeded]
        self._cache.advance(ran, computed[succeeded])
        state.roll_back(slots[state.computed[slots] < ends[spans]])  # the step in flight counted on the whole draft

        self._drafter.score(slots, samples, counts)
        hints = self._drafter.hints(ran, plan.starts[succeeded], batch.starts[:-1][succeeded], features)
        self._requests.go_on(slots, interrupted, hints)
        if scores:
            self._requests.finish_scored(ran[state.max_length[ran] == state.prompt_length[ran]])
        return failures

    def _take_scores(self, plan: StepPlan, batch: Batch, scores: list[Logprobs]) -> Failures:
        """A span whose scores are not finite is rolled back."""
        failures: Failures = {}
        owners, is_live = batch.sequences[batch.scored], plan.live_spans(self._slots)
        for span in np.unique(owners[is_live[owners]]).tolist():
            own = scores[owners.searchsorted(span) : owners.searchsorted(span, "right")]
            if any(math.isnan(each.logprob) for each in own):
                failures[span] = InternalError("the model's logits are NaN or infinite in the prompt")
                self._slots.roll_back(plan.slots.item(span))
            else:
                self._cache.add_scores(plan.sequences[span], own)
        return failures

    def _verify(self, plan: StepPlan, batch: Batch, tokens: Ints, first_rows: Ints) -> Ints:
        """How many rows of each span count: a row does if all rows before it sampled the draft token that followed."""
        state, slots = self._slots, plan.slots.repeat(plan.samples)
        rows = np.flatnonzero(slots[:-1] == slots[1:])  # those that a draft token follows
        slots, following = slots[rows], batch.sampled[rows] + 1
        draft, positions = batch.tokens[following], batch.positions[following]
        # A draft that ran before its masks came counts only as far as they were filled for the same tokens.
        has_mask = (positions < state.draft_end[slots]) & (state.tokens[slots, positions] == draft)
        goes_on = np.zeros(len(tokens), np.bool_)
        # If a later row's fault is real, the next step meets it in its first row.
        goes_on[rows] = (tokens[rows] == draft) & (tokens[rows + 1] >= 0) & (has_mask | (state.mask_row[slots] < 0))
        last_rows = np.flatnonzero(~goes_on).astype(np.int32)
        return last_rows[last_rows.searchsorted(first_rows)] - first_rows + 1

    def _no_token(self, slot: int, code: int) -> Failure:
        where = f"after {self._slots.generated(slot)} tokens"
        if code == NOT_FINITE:
            return InternalError(f"the model's logits are NaN or infinite {where}")
        if self._requests.generations[slot].matcher:
            return GuideError(f"{where}, bad_words bans every token that the guide allows")
        return RequestError(f"{where}, bad_words, min_tokens and allowed_token_ids leave no token to choose")
