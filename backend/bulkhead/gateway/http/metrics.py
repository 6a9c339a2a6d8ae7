"""The gateway's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class GatewayMetrics:
    def __init__(self, workers: Collector) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(workers)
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
