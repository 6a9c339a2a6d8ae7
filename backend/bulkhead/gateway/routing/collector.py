"""The workers' metrics. They come from the last probe, and cost a request nothing."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from bulkhead.gateway.routing.pool import WorkerPool

_LABELS = ("worker", "model")
_FROM_PROBES = (
    (GaugeMetricFamily, "waiting", "Sequences in the worker's queue"),
    (GaugeMetricFamily, "running", "Sequences in the worker's batch"),
    (CounterMetricFamily, "prompt_tokens", "Prompt tokens since the worker started"),
    (CounterMetricFamily, "cached_tokens", "Prompt tokens that its prefix cache had"),
    (CounterMetricFamily, "generated_tokens", "Tokens generated since the worker started"),
)


class WorkerCollector(Collector):
    def __init__(self, pools: Mapping[str, WorkerPool]) -> None:
        """`pools` are by their models' names."""
        self._pools = pools

    def collect(self) -> Iterator[Metric]:
        workers = [([each.address, model], each) for model, pool in self._pools.items() for each in pool.workers]
        up = GaugeMetricFamily("bulkhead_gateway_worker_up", "Whether it is in the pool", labels=_LABELS)
        held = GaugeMetricFamily("bulkhead_gateway_worker_open_requests", "Ours, on it", labels=_LABELS)
        for labels, worker in workers:
            up.add_metric(labels, not worker.trouble)
            held.add_metric(labels, worker.open_requests)
        yield from (up, held)
        for kind, key, meaning in _FROM_PROBES:
            family = kind(f"bulkhead_gateway_worker_{key}", meaning, labels=_LABELS)
            for labels, worker in workers:
                if not worker.trouble:
                    family.add_metric(labels, worker.status[key])
            yield family
