"""The figures of several senders and workers at one moment, grouped by their labels."""

from collections.abc import Iterator

from .._core.stats import Stats, WorkerStats
from .metrics import (
    QUEUE_GAUGES,
    Catalog,
    Definition,
    Figures,
    Labels,
    Source,
    catalog_of,
    labels_of,
    series_of,
)

#: One series of one gauge.
GaugeKey = tuple[Definition, Labels]


class Snapshot:
    def __init__(self) -> None:
        self.series: dict[Catalog, dict[Labels, list[Figures]]] = {}
        #: A figure that no worker knows is left out.
        self.queue_gauges: dict[GaugeKey, float] = {}

    def add(self, source: Source, stats: Stats) -> None:
        self.series.setdefault(catalog_of(stats), {})  # Its metrics show before it has a channel.
        for catalog, values, figures in series_of(stats):
            groups = self.series.setdefault(catalog, {})
            groups.setdefault(labels_of(source, *values), []).append(figures)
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
