"""Reads the catalogue when Prometheus asks, so that the shards spend nothing on metrics."""

from collections.abc import Iterator
from importlib import metadata

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from occfm_worker.monitoring.catalogue import ASSIGNED, INFO, MODEL_METRICS, SHARD_METRICS, WORKER_METRICS
from occfm_worker.monitoring.status import FixedSettings, WorkerStatus
from occfm_worker.monitoring.views import ModelView, ShardView, WorkerView


class StatusCollector(Collector):
    def __init__(self, fixed: FixedSettings, status: WorkerStatus) -> None:
        self._fixed = fixed
        self._status = status
        try:
            self._version = metadata.version("occfm")
        except metadata.PackageNotFoundError:
            self._version = "checkout"

    def collect(self) -> Iterator[Family]:
        fixed = self._fixed
        worker = WorkerView(fixed, self._status)
        own = {"application": fixed.application}
        build = {"version": self._version, "task": fixed.task, "solver": fixed.solver}
        of_shard = [own | {"shard": str(number)} for number in range(fixed.shards)]
        held = [(own | {"shard": str(number)}, status) for number, status in worker.shards.items()]
        shards = [(labels, ShardView(fixed, status)) for labels, status in held]
        models = [
            (labels, ModelView(fixed, status, status.statistics))
            for labels, status in held
            if status.statistics is not None
        ]

        yield INFO.family([(own | build, worker)])
        yield ASSIGNED.family((labels, number in worker.shards) for number, labels in enumerate(of_shard))
        yield from (metric.family([(own, worker)]) for metric in WORKER_METRICS)
        yield from (metric.family(shards) for metric in SHARD_METRICS)
        yield from (metric.family(models) for metric in MODEL_METRICS)


def new_registry(fixed: FixedSettings, status: WorkerStatus) -> CollectorRegistry:
    """A registry of this worker's own, so that several can live in one process."""
    registry = CollectorRegistry()
    registry.register(StatusCollector(fixed, status))
    ProcessCollector(registry=registry)
    return registry
