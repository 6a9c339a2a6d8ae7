"""The workers' metrics. They come from the last probe, and cost a request nothing."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import fields

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from bulkhead.gateway.routing.pool import WorkerPool
from bulkhead.protocol.stats import ADAPTERS_INFO, CACHE_INFO, LOAD_GAUGES, Stats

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


class EngineCollector(Collector):
    """For a gateway that is one server with its worker: what the inference extension reads on the API's own port."""

    def __init__(self, pools: Mapping[str, WorkerPool]) -> None:
        """`pools` are by their models' names."""
        self._pools = pools

    def collect(self) -> Iterator[Metric]:
        families = {
            name: Metric(name, meaning, "gauge") for name, meaning in (*LOAD_GAUGES.values(), CACHE_INFO, ADAPTERS_INFO)
        }
        for model, pool in self._pools.items():
            for worker in pool.healthy:
                stats = Stats(**{field.name: worker.status[field.name] for field in fields(Stats)})
                samples = [(name, dict[str, str](), getattr(stats, key)) for key, (name, _) in LOAD_GAUGES.items()]
                if stats.blocks:
                    samples.append((CACHE_INFO[0], stats.cache_labels(), 1))
                if stats.max_adapters:
                    samples.append((ADAPTERS_INFO[0], stats.adapter_labels(), time.time()))
                for name, labels, value in samples:
                    families[name].add_sample(name, {"model_name": model, **labels}, value)
        yield from families.values()


def collectors(pools: Mapping[str, WorkerPool], has_own_worker: bool) -> list[Collector]:
    """Gateways that share their workers would each report the same engines, whose load would then count many times."""
    return [WorkerCollector(pools), EngineCollector(pools)] if has_own_worker else [WorkerCollector(pools)]
