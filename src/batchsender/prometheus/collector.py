"""The metrics of this process's senders, read when a registry is scraped."""

from collections import defaultdict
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
from .metrics import (
    COUNTERS,
    GAUGES,
    HISTOGRAMS,
    LABELS,
    Source,
    combined,
    labels_of,
    upper_bounds,
)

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
        return [] if self._publisher else self.collect()

    def collect(self) -> Iterator[Metric]:
        notice_a_fork()
        if self._publisher and self._registry_reads_the_files():
            return
        groups = defaultdict(list)
        for source in list(self._sources):
            for label, series in source.stats().series.items():
                groups[labels_of(source, label)].append(series)
        for family_type, metrics in (CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES):
            for metric in metrics:
                family = family_type(metric.name, metric.help, labels=LABELS)
                for labels, group in groups.items():
                    family.add_metric(labels, combined(metric, group))
                yield family
        for metric in HISTOGRAMS:
            histogram = HistogramMetricFamily(metric.name, metric.help, labels=LABELS)
            for labels, group in groups.items():
                histogram.add_metric(labels, *_merge([getattr(s, metric.field) for s in group]))
            yield histogram

    def _registry_reads_the_files(self) -> bool:
        neighbours = list(self._registry._collector_to_names)  # it has no public list of them
        return any(isinstance(each, MultiProcessCollector) for each in neighbours)


def _merge(histograms: list[Histogram]) -> tuple[list[tuple[str, int]], float]:
    counts = map(sum, zip(*(histogram.counts for histogram in histograms), strict=True))
    buckets = list(zip(upper_bounds(histograms[0]), accumulate(counts), strict=True))
    return buckets, sum(histogram.sum for histogram in histograms)
