"""Where a request's time in a worker went."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from bulkhead.protocol.json_text import encoded
from bulkhead_render.inputs import as_bool

TIMING_PARAMETER = "return_timing"
"""The request parameter that asks for a report in the output `status` of the first and the final response."""
PHASES = ("render", "guide", "queue", "prefill", "decode")
TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")


class Timeline:
    """The phases follow one another, so their times add up. With several samples, the first to end a phase counts."""

    def __init__(self) -> None:
        self.arrived = time.monotonic()
        self._ends: dict[str, float] = {}

    def end(self, phase: str) -> None:
        if phase not in self._ends:
            self._ends[phase] = time.monotonic()

    def seconds(self) -> dict[str, float]:
        """Of each phase that has begun. The one that is under way counts up to now."""
        seconds, start = {}, self.arrived
        for phase in PHASES:
            end = max(start, self._ends.get(phase) or time.monotonic())
            seconds[phase], start = round(end - start, 6), end
            if phase not in self._ends:
                break
        return seconds


def wants_timing(parameters: Mapping[str, Any]) -> bool:
    return as_bool(parameters.get(TIMING_PARAMETER, False), TIMING_PARAMETER)


def timing_report(counts: Sequence[int], timeline: Timeline, system_fingerprint: str) -> bytes:
    """`counts` are in the order of `TOKEN_COUNTS`."""
    tokens = dict(zip(TOKEN_COUNTS, counts, strict=True))
    return encoded({"tokens": tokens, "seconds": timeline.seconds(), "system_fingerprint": system_fingerprint})


def log_fields(tokens: dict[str, int], seconds: dict[str, float]) -> list[str]:
    counts = [f"{name}={count}" for name, count in tokens.items()]
    return counts + [f"{phase}={spent:.3f}s" for phase, spent in seconds.items()]
