"""The `llm` model's series on Triton's metrics port.

Each update is a blocking round trip to the server, so a thread of its own sends what has changed once a second.
"""

import ctypes
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import triton_python_backend_utils as pb_utils

from bulkhead.errors import TIERS
from bulkhead.protocol.adjustments import ACTIONS
from bulkhead.protocol.request import Update
from bulkhead.protocol.stats import Stats
from bulkhead.server.outbox import Outbox

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 1.0
_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5, 7.5)]
_COUNTS = [10**power * step for power in range(6) for step in (1, 2, 5)]

# The `vllm:` series have the names and labels that Triton's vLLM backend gives them.
_STATS = {
    "prompt_tokens": ("vllm:prompt_tokens_total", "Prompt tokens of the requests that have ended."),
    "generated_tokens": ("vllm:generation_tokens_total", "Tokens generated for the requests that have ended."),
    "cached_tokens": ("bulkhead:cached_prompt_tokens_total", "Prompt tokens found in the prefix cache."),
    "drafted_tokens": ("bulkhead:draft_tokens_total", "Draft tokens verified."),
    "accepted_tokens": ("bulkhead:accepted_draft_tokens_total", "Draft tokens accepted."),
    "preemptions": ("bulkhead:preemptions_total", "Sequences that gave up their place and cache blocks to others."),
    "slow_guides": ("bulkhead:slow_guides_total", "Times that a guide was moved to low priority."),
    "encoded_images": ("bulkhead:encoded_images_total", "Images that went through the vision tower."),
    "image_cache_bytes": ("bulkhead:image_cache_bytes", "Bytes of the vision tower's output in its cache."),
    "adapters": ("bulkhead:loaded_adapters", "LoRA adapters in memory."),
    "waiting": ("bulkhead:waiting_sequences", "Sequences in the queue."),
    "running": ("bulkhead:running_sequences", "Sequences that hold cache blocks."),
    "blocks_used": ("bulkhead:kv_cache_used_blocks", "KV cache blocks that running sequences hold."),
    "blocks": ("bulkhead:kv_cache_blocks", "KV cache blocks in all."),
}
_HISTOGRAMS = {
    "first_token": ("vllm:time_to_first_token_seconds", "From arrival to the first token.", _SECONDS),
    "per_token": ("vllm:time_per_output_token_seconds", "A request's mean time for each later token.", _SECONDS),
    "latency": ("vllm:e2e_request_latency_seconds", "From arrival to the last token.", _SECONDS),
    "prompt": ("vllm:request_prompt_tokens", "A request's prompt tokens.", _COUNTS),
    "generated": ("vllm:request_generation_tokens", "A request's generated tokens.", _COUNTS),
    "samples": ("vllm:request_params_n", "A request's n.", [1, 2, 5, 10, 20]),
    "compile": ("bulkhead:guide_compile_seconds", "Until a guide that was not cached is ready or refused.", _SECONDS),
}


@dataclass
class Record:
    """What the histograms need of one request."""

    prompt_tokens: int
    samples: int
    generated_tokens: int = 0
    first_seconds: float = 0.0
    last_seconds: float = 0.0
    actions: Counter[str] = field(default_factory=Counter)

    def note(self, update: Update, seconds: float) -> None:
        for output in update.outputs:
            self.generated_tokens += output.generated
            if output.adjustments:
                self.actions.update(each.action for each in output.adjustments)
        self.first_seconds = self.first_seconds or seconds
        self.last_seconds = seconds

    def observations(self) -> Iterator[tuple[str, float]]:
        yield "first_token", self.first_seconds
        yield "latency", self.last_seconds
        yield "prompt", self.prompt_tokens
        yield "generated", self.generated_tokens
        yield "samples", self.samples
        if (later_tokens := self.generated_tokens / self.samples - 1) > 0:
            yield "per_token", (self.last_seconds - self.first_seconds) / later_tokens


class EngineMetrics:
    def __init__(self, labels: Mapping[str, str], outbox: Outbox) -> None:
        self.finished: deque[Record] = deque(maxlen=4096)
        """Any thread may append."""
        self._labels = labels
        self._outbox = outbox
        self._families: dict[str, Any] = {}
        self._series: dict[str, Any] = {}
        self._published: dict[str, int] = {}
        self._closing = threading.Event()

    def start(self, stats: Callable[[], Stats], compile_seconds: deque[float] | None = None) -> None:
        """It takes each guide's time out of `compile_seconds`."""
        self._stats = stats
        self._compile_seconds = deque[float]() if compile_seconds is None else compile_seconds
        try:
            self._create_all()
        except pb_utils.TritonModelException as error:
            log.warning("Metrics are off: %s", error)
            self._closing.set()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """The series outlive this instance, so it takes its part out of the gauges."""
        self._closing.set()
        self._thread.join()
        for key, (name, _) in _STATS.items():
            if not name.endswith("_total") and (part := self._published.pop(key, 0)):
                self._series[key].increment(-part)

    def _create_all(self) -> None:
        kinds = pb_utils.MetricFamily
        for key, (name, description) in _STATS.items():
            self._create(key, name, description, kinds.COUNTER if name.endswith("_total") else kinds.GAUGE)
        for key, (name, description, buckets) in _HISTOGRAMS.items():
            self._create(key, name, description, kinds.HISTOGRAM, buckets=[round(bound, 4) for bound in buckets])
        for key, tier in TIERS.items():
            self._create(key, "bulkhead:failed_requests_total", "Requests that failed.", kinds.COUNTER, tier=tier.label)
        for action in ACTIONS:
            description = "Values that a guide converted or replaced, in the requests that have ended."
            self._create(action, "bulkhead:adjusted_values_total", description, kinds.COUNTER, action=action)
        self._create("cancelled", "bulkhead:cancelled_requests_total", "Requests cancelled or stopped.", kinds.COUNTER)

    def _create(
        self, key: str, name: str, description: str, kind: Any, buckets: list[float] | None = None, **labels: str
    ) -> None:
        if name not in self._families:
            self._families[name] = _never_freed(pb_utils.MetricFamily(name=name, description=description, kind=kind))
        self._series[key] = _never_freed(
            self._families[name].Metric(labels={**self._labels, **labels}, buckets=buckets)
        )

    def _run(self) -> None:
        closing = self._closing.is_set()
        while not closing:
            closing = self._closing.wait(_PERIOD_SECONDS)
            try:
                self._publish()
            except Exception:
                log.exception("The metrics could not be updated")

    def _publish(self) -> None:
        stats = self._stats()
        values = {key: getattr(stats, key) for key in _STATS}
        values |= {prefix: self._outbox.failures[prefix] for prefix in TIERS}
        values["cancelled"] = self._outbox.cancellations
        for key, value in values.items():
            # Gauges too move by differences: `set` would hold the GIL, and this way several instances add up.
            if change := value - self._published.get(key, 0):
                self._series[key].increment(change)
                self._published[key] = value
        for _ in range(len(self.finished)):
            record = self.finished.popleft()
            for key, observed in record.observations():
                self._series[key].observe(observed)
            for action, count in record.actions.items():
                self._series[action].increment(count)
        for _ in range(len(self._compile_seconds)):
            self._series["compile"].observe(self._compile_seconds.popleft())


def _never_freed(metric: Any) -> Any:
    """Instances with the same labels share one series, and Triton 2.51 frees it when the first of them lets go.

    A reload overlaps two instances, so the new one would write to freed memory. docs/triton.md has a minimal case.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(metric))
    return metric
