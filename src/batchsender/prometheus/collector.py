"""The metrics of this process's senders and workers, read when a registry is scraped."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING
from weakref import proxy

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from .._core.forks import notice_a_fork
from .._core.stats import Histogram
from .metrics import CATALOGS, QUEUE_GAUGES, WORKER, Source, upper_bounds
from .snapshot import Snapshot

if TYPE_CHECKING:
    from .publisher import MetricsPublisher


class SenderCollector(Collector):
    def __init__(self, registry: CollectorRegistry, publisher: "MetricsPublisher | None") -> None:
        self._registry: CollectorRegistry = proxy(registry)
        self._publisher = publisher
        self._sources: dict[Source, None] = {}

    def add(self, source: Source) -> None:
        if source not in self._sources:
            self._sources[source] = None
            if self._publisher:
                self._publisher.add(source)

    def remove(self, source: Source) -> None:
        if source in self._sources:
            del self._sources[source]
            if self._publisher:
                self._publisher.remove(source)

    def describe(self) -> Iterable[Metric]:
        # A registry refuses a MultiProcessCollector whose names another collector has claimed.
        if self._publisher:
            return []
        empty = Snapshot()
        empty.series = {catalog: {} for catalog in CATALOGS}
        return _families_of(empty)

    def collect(self) -> Iterator[Metric]:
        notice_a_fork()
        if self._publisher and self._registry_reads_the_files():
            return
        snapshot = Snapshot()
        for source in list(self._sources):
            snapshot.add(source, source.stats())
        yield from _families_of(snapshot)

    def _registry_reads_the_files(self) -> bool:
        neighbours = list(self._registry._collector_to_names)  # it has no public list of them
        return any(isinstance(each, MultiProcessCollector) for each in neighbours)


def _families_of(snapshot: Snapshot) -> Iterator[Metric]:
    for catalog, groups in snapshot.series.items():
        kinds = (CounterMetricFamily, catalog.counters), (GaugeMetricFamily, catalog.gauges)
        for family_type, metrics in kinds:
            for metric in metrics:
                family = family_type(metric.name, metric.help, labels=metric.label_names)
                for labels, group in groups.items():
                    family.add_metric(labels, metric.combined(group))
                yield family
        for metric in catalog.histograms:
            histogram = HistogramMetricFamily(metric.name, metric.help, labels=metric.label_names)
            for labels, group in groups.items():
                histogram.add_metric(labels, *_merge([getattr(s, metric.field) for s in group]))
            yield histogram
    if WORKER in snapshot.series:
        gauges = {m: GaugeMetricFamily(m.name, m.help, labels=m.label_names) for m in QUEUE_GAUGES}
        for (metric, labels), value in snapshot.queue_gauges.items():
            gauges[metric].add_metric(labels, value)
        yield from gauges.values()


def _merge(histograms: list[Histogram]) -> tuple[list[tuple[str, int]], float]:
    counts = map(sum, zip(*(histogram.counts for histogram in histograms), strict=True))
    buckets = list(zip(upper_bounds(histograms[0]), accumulate(counts), strict=True))
    return buckets, sum(histogram.sum for histogram in histograms)
