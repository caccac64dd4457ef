"""Prometheus metrics, read from `stats()` when scraped, so that sending pays nothing for them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from weakref import WeakKeyDictionary

from prometheus_client import REGISTRY, CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ._core.sender import QueueMessageSender
from ._core.stats import Histogram, SeriesStats

__all__ = ["register", "unregister"]

_LABELS = ("sender", "channel")
_COUNTERS = {
    "enqueued": "Messages accepted.",
    "sent": "Messages confirmed by their destination.",
    "failed": "Messages given up.",
    "retried": "Attempts to send a message, after its first.",
    "refused": "Messages not accepted because the sender was full or closed.",
}
# The metric's name: its field in stats(), how senders of one name combine, and its help.
_GAUGES: dict[str, tuple[str, Callable[[list[float]], float], str]] = {
    "pending_messages": ("pending", sum, "Messages buffered, in flight or waiting to retry."),
    "pending_bytes": ("pending_bytes", sum, "Size of the pending messages."),
    "oldest_pending_seconds": ("oldest_pending_seconds", max, "Age of the oldest pending message."),
    "active_workers": ("active_workers", sum, "Handler calls that are running."),
}
_HISTOGRAMS = {
    "batch_size_messages": ("batch_size", "Messages in each handler call."),
    "handler_duration_seconds": ("handler_seconds", "Time that each handler call took."),
    "delivery_duration_seconds": (
        "delivery_seconds",
        "Time from enqueue to confirmation, for the oldest message of each batch.",
    ),
}


class _SenderCollector(Collector):
    def __init__(self) -> None:
        self.senders: dict[QueueMessageSender, None] = {}

    def describe(self) -> Iterator[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        groups: defaultdict[tuple[str, str], list[SeriesStats]] = defaultdict(list)
        for sender in list(self.senders):
            for label, series in sender.stats().series.items():
                # A lone surrogate in one channel's name would fail the whole scrape.
                groups[sender.name, label.encode(errors="replace").decode()].append(series)

        for field, text in _COUNTERS.items():
            counter = CounterMetricFamily(f"batchsender_messages_{field}", text, labels=_LABELS)
            for labels, group in groups.items():
                counter.add_metric(labels, sum(getattr(series, field) for series in group))
            yield counter
        for name, (field, combine, text) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"batchsender_{name}", text, labels=_LABELS)
            for labels, group in groups.items():
                gauge.add_metric(labels, combine([getattr(series, field) for series in group]))
            yield gauge
        for name, (field, text) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"batchsender_{name}", text, labels=_LABELS)
            for labels, group in groups.items():
                histogram.add_metric(labels, *_merge([getattr(series, field) for series in group]))
            yield histogram


def _merge(histograms: list[Histogram]) -> tuple[list[tuple[str, int]], float]:
    bounds = [*(str(float(bound)) for bound in histograms[0].bounds), "+Inf"]
    counts = map(sum, zip(*(histogram.counts for histogram in histograms), strict=True))
    buckets = list(zip(bounds, accumulate(counts), strict=True))
    return buckets, sum(histogram.sum for histogram in histograms)


_collectors: WeakKeyDictionary[CollectorRegistry, _SenderCollector] = WeakKeyDictionary()


def register(sender: QueueMessageSender, registry: CollectorRegistry = REGISTRY) -> None:
    """Add the sender's metrics to the registry. Senders that share a name are summed."""
    if registry not in _collectors:
        collector = _SenderCollector()
        registry.register(collector)
        _collectors[registry] = collector
    _collectors[registry].senders[sender] = None


def unregister(sender: QueueMessageSender, registry: CollectorRegistry = REGISTRY) -> None:
    """Remove the sender's metrics. A registry keeps its senders alive until then."""
    if registry in _collectors:
        _collectors[registry].senders.pop(sender, None)
