"""The workers' metrics. They come from the last probe, and cost a request nothing."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from bulkhead.gateway.routing.pool import WorkerPool

_FROM_PROBES = (
    (GaugeMetricFamily, "waiting", "Sequences in the worker's queue"),
    (GaugeMetricFamily, "running", "Sequences in the worker's batch"),
    (CounterMetricFamily, "prompt_tokens", "Prompt tokens since the worker started"),
    (CounterMetricFamily, "cached_tokens", "Prompt tokens that its prefix cache had"),
    (CounterMetricFamily, "generated_tokens", "Tokens generated since the worker started"),
)


class WorkerCollector(Collector):
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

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
