"""What the metrics count of requests, as their tokens come. As in vLLM, each sample counts as a request."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass

from bulkhead.protocol.request import Update

SECONDS = [round(scale * step, 4) for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5, 7.5)]
"""The bounds of the histograms of times."""


class Traffic:
    """One thread at a time writes it, and the metrics' thread reads it."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.token_gaps = [0] * (len(SECONDS) + 1)
        """How many tokens followed the one before within each bound of `SECONDS`, and how many later."""
        self.gap_seconds = 0.0
        self.actions: Counter[str] = Counter()
        self.observations: deque[tuple[str, float]] = deque(maxlen=1 << 15)
        """For the other histograms, by their keys. The reader takes them out."""

    def note_embedding(self, tokens: int, seconds: float) -> None:
        self.prompt_tokens += tokens
        self.observations.extend([("first_token", seconds), ("latency", seconds), ("prompt", tokens)])


@dataclass(slots=True)
class _Sample:
    first_seconds: float
    last_seconds: float
    tokens: int = 0


class RequestRecord:
    def __init__(self, traffic: Traffic, prompt_tokens: int) -> None:
        self._traffic = traffic
        self._prompt_tokens = prompt_tokens
        self._samples: dict[int, _Sample] = {}

    def note(self, update: Update, seconds: float) -> None:
        """`seconds` have passed since the request arrived. Tokens that come together share the time since the last."""
        traffic = self._traffic
        for output in update.outputs:
            sample = self._samples.get(output.index) or self._begin(output.index, update.cached_tokens, seconds)
            if (count := output.generated) > 0:
                if later := count if sample.tokens else count - 1:
                    traffic.gap_seconds += (gap := seconds - sample.last_seconds)
                    traffic.token_gaps[bisect_left(SECONDS, gap / later)] += later
                traffic.generated_tokens += count
                sample.tokens += count
                sample.last_seconds = seconds
            if output.adjustments:
                traffic.actions.update(each.action for each in output.adjustments)
            if output.finish_reason:
                self._end(sample, seconds)
        if update.final:
            traffic.observations.append(("samples", len(self._samples)))

    def _begin(self, index: int, cached_tokens: int, seconds: float) -> _Sample:
        self._traffic.prompt_tokens += self._prompt_tokens
        self._traffic.cached_tokens += self._prompt_tokens if self._samples else cached_tokens  # they share the first's
        self._traffic.observations.append(("first_token", seconds))
        sample = self._samples[index] = _Sample(seconds, seconds)
        return sample

    def _end(self, sample: _Sample, seconds: float) -> None:
        observations = self._traffic.observations
        observations.extend([("latency", seconds), ("prompt", self._prompt_tokens), ("generated", sample.tokens)])
        if sample.tokens > 1:
            observations.append(("per_token", (sample.last_seconds - sample.first_seconds) / (sample.tokens - 1)))
