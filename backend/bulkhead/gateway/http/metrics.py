"""The gateway's Prometheus metrics."""

from collections.abc import Iterable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class GatewayMetrics:
    def __init__(self, collectors: Iterable[Collector]) -> None:
        self._registry = registry = CollectorRegistry()
        for collector in collectors:
            registry.register(collector)
        counter = partial(Counter, namespace="bulkhead_gateway", registry=registry)
        by_route = partial(Histogram, labelnames=["route"], namespace="bulkhead_gateway", registry=registry)
        self.requests = counter("requests", "Finished requests", ["route", "status", "error", "model"])
        self.seconds = by_route("request_seconds", "Time to the last byte", buckets=_SECONDS)
        self.first_chunk_seconds = by_route("first_chunk_seconds", "Time to a stream's first chunk", buckets=_SECONDS)
        self.placements = counter("placements", "Requests sent to a worker", ["write_back"])
        self.failovers = counter("failovers", "Requests whose first worker was dead or full")

    def text(self) -> bytes:
        return generate_latest(self._registry)
