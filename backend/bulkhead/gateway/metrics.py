"""The gateway's Prometheus metrics. Those of a worker come from its last probe, and cost a request nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from bulkhead.gateway.routing.pool import WorkerPool

_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_FROM_PROBES = (
    (GaugeMetricFamily, "waiting", "Sequences in the worker's queue"),
    (GaugeMetricFamily, "running", "Sequences in the worker's batch"),
    (CounterMetricFamily, "prompt_tokens", "Prompt tokens since the worker started"),
    (CounterMetricFamily, "cached_tokens", "Prompt tokens that its prefix cache had"),
    (CounterMetricFamily, "generated_tokens", "Tokens generated since the worker started"),
)


class Metrics(Collector):
    def __init__(self, pool: "WorkerPool") -> None:
        self._pool = pool
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self.requests = Counter(
            "bulkhead_gateway_requests", "Finished requests", ["route", "status", "error"], registry=registry
        )
        self.seconds = Histogram(
            "bulkhead_gateway_request_seconds", "Time to the last byte", ["route"], buckets=_SECONDS, registry=registry
        )
        self.first_chunk_seconds = Histogram(
            "bulkhead_gateway_first_chunk_seconds",
            "Time to a stream's first chunk",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.placements = Counter(
            "bulkhead_gateway_placements", "Requests sent to a worker", ["write_back"], registry=registry
        )
        self.failovers = Counter(
            "bulkhead_gateway_failovers", "Requests whose first worker was dead or full", registry=registry
        )

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("bulkhead_gateway_worker_up", "Whether it is in the pool", labels=["worker"])
        held = GaugeMetricFamily("bulkhead_gateway_worker_open_requests", "Ours, on it", labels=["worker"])
        for worker in self._pool.workers:
            up.add_metric([worker.address], not worker.trouble)
            held.add_metric([worker.address], worker.open_requests)
        yield from (up, held)
        for kind, key, meaning in _FROM_PROBES:
            family = kind(f"bulkhead_gateway_worker_{key}", meaning, labels=["worker"])
            for worker in self._pool.healthy:
                family.add_metric([worker.address], worker.status[key])
            yield family
