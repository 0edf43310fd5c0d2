"""Prometheus metrics, read at each scrape from counts that the device keeps anyway."""

import itertools
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nnhal.server.device.device import Device
from nnhal.server.device.statistics import Durations
from nnhal.server.rpc.routing import Router

_BUCKETS = range(4, 27, 2)  # powers of two microseconds: 16 µs to 67 s


def serve_metrics(host: str, port: int, device: Device, router: Router) -> None:
    registry = CollectorRegistry()
    registry.register(_DeviceCollector(device, router))
    ProcessCollector(registry=registry)
    start_http_server(port, host, registry)


class _DeviceCollector(Collector):
    """Runs on the HTTP server's threads, so it copies each table before it walks it."""

    def __init__(self, device: Device, router: Router) -> None:
        self._device = device
        self._router = router

    def collect(self) -> Iterator[Metric]:
        device, counts = self._device, self._device.statistics
        models = dict(counts.models)
        executions = CounterMetricFamily("nnhal_executions", "Executions ended.", labels=["model", "status"])
        for name, model in models.items():
            executions.add_metric([name, "NONE"], model.successes)
            for status, count in dict(model.failures).items():
                executions.add_metric([name, status.name], count)
        yield executions
        yield _histogram("nnhal_queue_seconds", "Waits to run.", {k: m.queue for k, m in models.items()})
        yield _histogram("nnhal_run_seconds", "Times of running.", {k: m.run for k, m in models.items()})

        calls = CounterMetricFamily("nnhal_call_failures", "Failed gRPC calls.", labels=["method", "code"])
        for labels, count in dict(self._router.failures).items():
            calls.add_metric(labels, count)
        yield calls
        lookups = CounterMetricFamily("nnhal_cache_lookups", "Cache tokens looked up.", labels=["result"])
        for result, count in dict(counts.cache_lookups).items():
            lookups.add_metric([result], count)
        yield lookups
        yield _gauge("nnhal_objects", "Live handles.", "kind", device.registry.census())
        roles = device.engines.by_role().items()
        yield _gauge("nnhal_engine_processes", "Live processes.", "role", {k: len(each) for k, each in roles})
        by_role = {role: sum(each.lease.nbytes for each in processes) for role, processes in roles}
        yield _gauge("nnhal_engine_memory_bytes", "Their part of the ledger.", "role", by_role)
        by_model = device.engines.memory_by_model(models)
        yield _gauge("nnhal_model_memory_bytes", "Each model with its workers.", "model", by_model)
        most = max([caller.account.used for caller in list(device.callers.values())], default=0)
        yield GaugeMetricFamily("nnhal_largest_caller_memory_bytes", "The largest caller's part.", most)
        crashes = CounterMetricFamily("nnhal_engine_crashes", "Workers that died running.", labels=["model"])
        for name, model in models.items():
            crashes.add_metric([name], model.crashes)
        yield crashes

        yield CounterMetricFamily("nnhal_compiles", "Models compiled.", counts.compiles)
        yield CounterMetricFamily("nnhal_uploaded_bytes", "Bytes of models received.", counts.uploaded_bytes)
        yield GaugeMetricFamily("nnhal_executions_waiting", "Queued or running.", device.scheduler.waiting)
        yield GaugeMetricFamily("nnhal_memory_used_bytes", "Bytes on the ledger.", device.ledger.used)
        yield GaugeMetricFamily("nnhal_memory_limit_bytes", "The ledger's limit.", device.ledger.limit)


def _gauge(name: str, description: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histogram(name: str, description: str, by_model: Mapping[str, Durations]) -> Metric:
    family = HistogramMetricFamily(name, description, labels=["model"])
    for model, durations in by_model.items():
        below = list(itertools.accumulate(durations.buckets))
        buckets = [(str(2**power / 1e6), below[power]) for power in _BUCKETS]
        family.add_metric([model], [*buckets, ("+Inf", below[-1])], durations.seconds)
    return family
