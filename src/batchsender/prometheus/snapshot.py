"""The figures of several senders and workers at one moment, grouped by their labels."""

from collections import defaultdict
from collections.abc import Iterator

from .._core.stats import SeriesStats, Stats, WorkerStats
from .metrics import QUEUE_GAUGES, Catalog, Definition, Labels, Source, catalog_of, labels_of

#: One series of one gauge.
GaugeKey = tuple[Definition, Labels]


class Snapshot:
    def __init__(self) -> None:
        self.series: dict[Catalog, dict[Labels, list[SeriesStats]]] = {}
        #: A figure that no worker knows is left out.
        self.queue_gauges: dict[GaugeKey, float] = {}

    def add(self, source: Source, stats: Stats) -> None:
        groups = self.series.setdefault(catalog_of(stats), defaultdict(list))
        for label, series in stats.series.items():
            groups[labels_of(source, label)].append(series)
        if isinstance(stats, WorkerStats):
            for label, backlog in stats.backlog_series.items():
                for metric in QUEUE_GAUGES:
                    if (value := getattr(backlog, metric.field)) is not None:
                        key = metric, labels_of(source, label)
                        earlier = self.queue_gauges.get(key, value)
                        self.queue_gauges[key] = metric.combine([earlier, value])

    def gauges(self) -> Iterator[tuple[GaugeKey, float]]:
        """All but the queue's."""
        for catalog, groups in self.series.items():
            for metric in catalog.gauges:
                for labels, group in groups.items():
                    yield (metric, labels), metric.combined(group)
