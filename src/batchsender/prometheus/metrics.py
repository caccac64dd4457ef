"""Which metrics there are, and where in `stats()` each comes from."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from .._core.stats import Histogram, SeriesStats, Stats

LABELS = ("sender", "channel")
Labels = tuple[str, str]


class Source(Protocol):
    """Anything with a sender's figures."""

    @property
    def name(self) -> str: ...

    def stats(self) -> Stats:
        """Called from any thread."""


class Definition(NamedTuple):
    name: str
    field: str  # of SeriesStats
    help: str
    combine: Callable[[Iterable[float]], float] = sum  # across senders and processes


COUNTERS = [
    Definition(f"batchsender_messages_{field}", field, text)
    for field, text in {
        "enqueued": "Messages accepted.",
        "sent": "Messages confirmed by their destination.",
        "failed": "Messages given up.",
        "retried": "Attempts to send a message, after its first.",
        "refused": "Messages not accepted because the sender was full or closed.",
    }.items()
]
GAUGES = [
    Definition(
        "batchsender_pending_messages",
        "pending",
        "Messages buffered, in flight or waiting to retry.",
    ),
    Definition("batchsender_pending_bytes", "pending_bytes", "Size of the pending messages."),
    Definition(
        "batchsender_oldest_pending_seconds",
        "oldest_pending_seconds",
        "Age of the oldest pending message.",
        combine=max,
    ),
    Definition("batchsender_active_workers", "active_workers", "Handler calls that are running."),
    Definition(
        "batchsender_open_circuits",
        "open_circuits",
        "Channels that send only probes, because their calls fail.",
    ),
    Definition(
        "batchsender_starved_channels",
        "starved_channels",
        "Channels that have had a batch ready for long, and no call.",
    ),
    Definition(
        "batchsender_handler_open_failed",
        "has_open_error",
        "1 while the channel's handler cannot open.",
        combine=max,
    ),
    Definition(
        "batchsender_concurrency_limit",
        "concurrency_limit",
        "Calls that the channel's destination may have at once.",
        combine=max,
    ),
    Definition(
        "batchsender_batch_size_limit_messages",
        "batch_size_limit",
        "Messages that one call to the channel's destination may have.",
        combine=max,
    ),
]
HISTOGRAMS = [
    Definition("batchsender_batch_size_messages", "batch_size", "Messages in each handler call."),
    Definition(
        "batchsender_handler_duration_seconds",
        "handler_seconds",
        "Time that each handler call took.",
    ),
    Definition(
        "batchsender_delivery_duration_seconds",
        "delivery_seconds",
        "Time from enqueue to confirmation, for the oldest message of each batch.",
    ),
]


def labels_of(source: Source, label: str) -> Labels:
    # A lone surrogate in one channel's name would fail the whole scrape.
    return source.name, label.encode(errors="replace").decode()


def combined(metric: Definition, group: list[SeriesStats]) -> float:
    return metric.combine(getattr(series, metric.field) for series in group)


def upper_bounds(histogram: Histogram) -> list[str]:
    return [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
