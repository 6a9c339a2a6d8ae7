"""The `llm` model's series on Triton's metrics port.

Each update is a blocking round trip to the server, so a thread of its own sends what has changed once a second.
"""

import ctypes
import json
import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import triton_python_backend_utils as pb_utils

from bulkhead.errors import TIERS
from bulkhead.protocol.adjustments import ACTIONS
from bulkhead.protocol.stats import ADAPTERS_INFO, CACHE_INFO, LOAD_GAUGES, Stats
from bulkhead.server.outbox import Outbox
from bulkhead.server.traffic import SECONDS, Traffic

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 1.0
_PROCESS = uuid.uuid4().hex[:8]
_COUNTS = [10**power * step for power in range(6) for step in (1, 2, 5)]
_FRACTION_STEPS = 1 << 20
"""A fraction is rounded to these, so that its changes add up exactly."""

# The `vllm:` series have the labels that Triton's vLLM backend gives them.
_TRAFFIC = {
    "prompt_tokens": ("vllm:prompt_tokens_total", "Prompt tokens that have been read."),
    "generated_tokens": ("vllm:generation_tokens_total", "Tokens that have been generated."),
    "cached_tokens": ("bulkhead:cached_prompt_tokens_total", "Prompt tokens found in the prefix cache."),
}
_STATS = {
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
    "first_token": ("vllm:time_to_first_token_seconds", "From arrival to the first token.", SECONDS),
    "per_token": ("vllm:request_time_per_output_token_seconds", "A request's mean time for a later token.", SECONDS),
    "latency": ("vllm:e2e_request_latency_seconds", "From arrival to the last token.", SECONDS),
    "prompt": ("vllm:request_prompt_tokens", "A request's prompt tokens.", _COUNTS),
    "generated": ("vllm:request_generation_tokens", "A request's generated tokens.", _COUNTS),
    "samples": ("vllm:request_params_n", "A request's n.", [1, 2, 5, 10, 20]),
    "compile": ("bulkhead:guide_compile_seconds", "Until a guide that was not cached is ready or refused.", SECONDS),
}
_TOKEN_GAPS = "vllm:time_per_output_token_seconds", "For each token after a request's first, the time since the last."
"""Triton's histograms take one value a round trip, which a GPU's tokens outrun. So this one is made of plain series."""

_Series = tuple[str, tuple[tuple[str, str], ...]]
"""A name, and labels beside the model's."""


class EngineMetrics:
    def __init__(self, args: Mapping[str, str], outbox: Outbox) -> None:
        """`args` are those of `initialize`."""
        self.traffic = Traffic()
        self._labels = {"model": args["model_name"], "version": args["model_version"]}
        groups = json.loads(args["model_config"])["instance_group"]
        self._instances = sum(group["count"] * max(1, len(group["gpus"])) for group in groups)
        self._outbox = outbox
        self._families: dict[str, Any] = {}
        self._histograms: dict[str, Any] = {}
        self._series: dict[_Series, Any] = {}
        self._published: dict[_Series, float] = {}
        self._adapters: tuple[dict[str, str], Any] | None = None
        """The labels of the adapters' series, and its family. A series lasts until its family is freed."""
        self._closing = threading.Event()

    def start(self, stats: Callable[[], Stats], compile_seconds: deque[float] | None = None) -> None:
        """It takes each guide's time out of `compile_seconds`."""
        self._stats = stats
        self._compile_seconds = deque[float]() if compile_seconds is None else compile_seconds
        try:
            for key, (name, description, buckets) in _HISTOGRAMS.items():
                family = self._family(name, description, pb_utils.MetricFamily.HISTOGRAM)
                self._histograms[key] = _never_freed(family.Metric(labels=self._labels, buckets=buckets))
            self._publish()
        except pb_utils.TritonModelException as error:
            log.warning("Metrics are off: %s", error)
            self._closing.set()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """The series outlive this instance, so it takes its part out of the gauges."""
        self._closing.set()
        self._thread.join()
        self._adapters = None
        for series, part in self._published.items():
            if part and not series[0].endswith(("_total", "_bucket", "_sum", "_count")):
                self._series[series].increment(-part)

    def _run(self) -> None:
        closing = self._closing.is_set()
        while not closing:
            closing = self._closing.wait(_PERIOD_SECONDS)
            try:
                self._publish()
            except Exception:
                log.exception("The metrics could not be updated")

    def _publish(self) -> None:
        stats, observations = self._stats(), self.traffic.observations
        for name, description, labels, value in self._values(stats):
            self._move(name, description, labels, value)
        if stats.max_adapters:
            self._name_adapters(stats)
        for _ in range(len(observations)):
            key, observed = observations.popleft()
            self._histograms[key].observe(observed)
        for _ in range(len(self._compile_seconds)):
            self._histograms["compile"].observe(self._compile_seconds.popleft())

    def _values(self, stats: Stats) -> Iterator[tuple[str, str, dict[str, str], float]]:
        """This instance's part of each counter and gauge."""
        for source, table in ((self.traffic, _TRAFFIC), (stats, _STATS)):
            for key, (name, description) in table.items():
                yield name, description, {}, getattr(source, key)
        for key, (name, description) in LOAD_GAUGES.items():
            value = getattr(stats, key)
            yield name, description, {}, self._share(value) if key == "cache_usage" else value
        if stats.blocks:
            yield *CACHE_INFO, stats.cache_labels(), self._share(1)
        for prefix, tier in TIERS.items():
            failures = self._outbox.failures[prefix]
            yield "bulkhead:failed_requests_total", "Requests that failed.", {"tier": tier.label}, failures
        for action in ACTIONS:
            description = "Values that a guide converted or replaced."
            yield "bulkhead:adjusted_values_total", description, {"action": action}, self.traffic.actions[action]
        yield "bulkhead:cancelled_requests_total", "Requests cancelled or stopped.", {}, self._outbox.cancellations
        (name, description), counts = _TOKEN_GAPS, list(accumulate(self.traffic.token_gaps))
        for bound, count in zip([*(f"{bound:g}" for bound in SECONDS), "+Inf"], counts, strict=True):
            yield f"{name}_bucket", description, {"le": bound}, count
        yield f"{name}_count", description, {}, counts[-1]
        yield f"{name}_sum", description, {}, self.traffic.gap_seconds

    def _share(self, value: float) -> float:
        """The instances' shares add up to their mean."""
        return round(value / self._instances * _FRACTION_STEPS) / _FRACTION_STEPS

    def _move(self, name: str, description: str, labels: dict[str, str], value: float) -> None:
        """Gauges too move by differences: `set` would hold the GIL, and this way several instances add up."""
        if (series := (name, tuple(labels.items()))) not in self._series:
            kinds = pb_utils.MetricFamily
            family = self._family(name, description, kinds.COUNTER if name.endswith("_total") else kinds.GAUGE)
            self._series[series] = _never_freed(family.Metric(labels=self._labels | labels))
        if change := value - self._published.get(series, 0):
            self._series[series].increment(change)
            self._published[series] = value

    def _name_adapters(self, stats: Stats) -> None:
        """Each set of names is a new series. A label of its own keeps it from other instances, so it can be freed."""
        labels = stats.adapter_labels()
        if not self._adapters or self._adapters[0] != labels:
            name, description = ADAPTERS_INFO
            family = pb_utils.MetricFamily(name=name, description=description, kind=pb_utils.MetricFamily.GAUGE)
            family.Metric(labels=self._labels | labels | {"engine": _PROCESS}).increment(time.time())
            self._adapters = labels, family

    def _family(self, name: str, description: str, kind: Any) -> Any:
        if name not in self._families:
            self._families[name] = _never_freed(pb_utils.MetricFamily(name=name, description=description, kind=kind))
        return self._families[name]


def _never_freed(metric: Any) -> Any:
    """Instances with the same labels share one series, and Triton 2.51 frees it when the first of them lets go.

    A reload overlaps two instances, so the new one would write to freed memory. docs/triton.md has a minimal case.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(metric))
    return metric
