"""Which metrics there are, and where in `stats()` each comes from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .._core.stats import Histogram, JobStats, SeriesStats, Stats, WorkerStats

#: The name of a sender or a worker, and then the values of the metric's other labels.
Labels = tuple[str, ...]
Combine = Callable[[Iterable[float]], float]


class OutcomeStats(NamedTuple):
    """One job's attempts that had one outcome."""

    attempts: int


#: What `stats()` has under one set of labels.
Figures = SeriesStats | JobStats | OutcomeStats


class Source(Protocol):
    """What `register` accepts: a sender, a worker, or anything else with a name and `stats()`."""

    @property
    def name(self) -> str:
        """The name that labels its metrics."""
        ...

    def stats(self) -> Stats:
        """Return the current counts. This is called from any thread."""


@dataclass(frozen=True, eq=False)
class Definition:
    label_names: tuple[str, ...]
    name: str
    field: str  # of its Figures, or of BacklogSeries
    help: str
    combine: Combine  # across sources and processes

    def combined(self, group: list[Figures]) -> float:
        return self.combine(getattr(series, self.field) for series in group)


@dataclass(frozen=True, eq=False)
class Catalog:
    """The metrics that are read from one kind of figures, and so have the same labels."""

    counters: list[Definition]
    gauges: list[Definition]
    histograms: list[Definition]


def _sender(name: str, field: str, help: str, combine: Combine = sum) -> Definition:
    return Definition(("sender", "channel"), f"batchsender_{name}", field, help, combine)


def _worker(name: str, field: str, help: str, combine: Combine = sum) -> Definition:
    return Definition(("worker", "channel"), f"batchsender_worker_{name}", field, help, combine)


def _queue(name: str, field: str, help: str) -> Definition:
    """Workers that share a queue each read all of its backlog, so a sum would multiply it."""
    return Definition(("worker", "channel"), f"batchsender_queue_{name}", field, help, max)


def _job(name: str, field: str, help: str, *labels: str, combine: Combine = sum) -> Definition:
    return Definition(("worker", "job", *labels), f"batchsender_job_{name}", field, help, combine)


SENDER = Catalog(
    counters=[
        _sender("messages_enqueued", "enqueued", "Messages accepted."),
        _sender("messages_sent", "sent", "Messages confirmed by their destination."),
        _sender("messages_failed", "failed", "Messages given up."),
        _sender("messages_retried", "retried", "Attempts to send a message, after its first."),
        _sender(
            "messages_refused",
            "refused",
            "Messages not accepted because the sender was full or closed.",
        ),
    ],
    gauges=[
        _sender("pending_messages", "pending", "Messages buffered, in flight or waiting to retry."),
        _sender("pending_bytes", "pending_bytes", "Size of the pending messages."),
        _sender(
            "oldest_pending_seconds",
            "oldest_pending_seconds",
            "Age of the oldest pending message.",
            max,
        ),
        _sender("active_workers", "active_workers", "Handler calls that are running."),
        _sender(
            "open_circuits",
            "open_circuits",
            "Channels that send only probes, because their calls fail.",
        ),
        _sender(
            "starved_channels",
            "starved_channels",
            "Channels that have had a batch ready for long, and no call.",
        ),
        _sender(
            "handler_open_failed",
            "has_open_error",
            "1 while the channel's handler cannot open.",
            max,
        ),
        _sender(
            "concurrency_limit",
            "concurrency_limit",
            "Calls that the channel's destination may have at once.",
            max,
        ),
        _sender(
            "batch_size_limit_messages",
            "batch_size_limit",
            "Messages that one call to the channel's destination may have.",
            max,
        ),
    ],
    histograms=[
        _sender("batch_size_messages", "batch_size", "Messages in each handler call."),
        _sender("handler_duration_seconds", "handler_seconds", "Time that each handler call took."),
        _sender(
            "delivery_duration_seconds",
            "delivery_seconds",
            "Time from enqueue to confirmation, for the oldest message of each batch.",
        ),
    ],
)
WORKER = Catalog(
    counters=[
        _worker("messages_taken", "enqueued", "Messages taken from the queue."),
        _worker("messages_handled", "sent", "Messages handled with success."),
        _worker("messages_failed", "failed", "Messages set aside as failed."),
        _worker("messages_released", "retried", "Messages given back for another try."),
    ],
    gauges=[
        _worker("held_messages", "pending", "Messages taken and not yet settled."),
        _worker("running_bytes", "pending_bytes", "Size of the messages being handled."),
        _worker(
            "longest_call_seconds",
            "oldest_pending_seconds",
            "Time so far of the oldest handler call that is running.",
            max,
        ),
        _worker("running_calls", "active_workers", "Handler calls that are running."),
        _worker("open_circuits", "open_circuits", "Channels paused because handling fails."),
        _worker("handler_open_failed", "has_open_error", "1 while the handler cannot open.", max),
        _worker("concurrency_limit", "concurrency_limit", "Handler calls allowed at once.", max),
        _worker(
            "batch_size_limit_messages",
            "batch_size_limit",
            "Messages that one handler call may have.",
            max,
        ),
    ],
    histograms=[
        _worker("batch_size_messages", "batch_size", "Messages in each handler call."),
        _worker("handler_duration_seconds", "handler_seconds", "Time that each handler call took."),
        _worker(
            "lease_duration_seconds",
            "delivery_seconds",
            "Time from taking messages to having handled them.",
        ),
    ],
)
JOB = Catalog(
    counters=[],
    gauges=[_job("paused", "is_paused", "1 while only probes of the job run.", combine=max)],
    histograms=[_job("duration_seconds", "seconds", "Time that each attempt at the job took.")],
)
JOB_OUTCOME = Catalog(
    counters=[_job("attempts", "attempts", "Attempts at the job that have ended.", "outcome")],
    gauges=[],
    histograms=[],
)
CATALOGS = (SENDER, WORKER, JOB, JOB_OUTCOME)
QUEUE_GAUGES = [
    _queue("pending_messages", "pending", "Messages that wait in the queue, due or delayed."),
    _queue("in_progress_messages", "in_progress", "Messages that any worker has leased."),
    _queue("failed_messages", "failed", "Messages set aside, and not yet retried or purged."),
    _queue(
        "oldest_pending_seconds",
        "oldest_pending_seconds",
        "Time for which the next message to be handled has been due.",
    ),
    _queue("unread_channels", "unread_channels", "Channels whose backlog is not known."),
]


def catalog_of(stats: Stats) -> Catalog:
    return WORKER if isinstance(stats, WorkerStats) else SENDER


def series_of(stats: Stats) -> Iterator[tuple[Catalog, tuple[str, ...], Figures]]:
    """Each set of figures, with its metrics and with what `labels_of` takes."""
    for label, series in stats.series.items():
        yield catalog_of(stats), (label,), series
    if isinstance(stats, WorkerStats):
        for label, job in stats.jobs.items():
            yield JOB, (label,), job
            for outcome, attempts in job.attempts.items():
                yield JOB_OUTCOME, (label, outcome), OutcomeStats(attempts)


def labels_of(source: Source, *values: str) -> Labels:
    # A lone surrogate in one channel's name would fail the whole scrape.
    return source.name, *(each.encode(errors="replace").decode() for each in values)


def upper_bounds(histogram: Histogram) -> list[str]:
    return [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
