"""The running counts, and the frozen snapshots that are made of them."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec

MAX_LABELS = 100
OTHER_LABEL = "_other"

SIZE_BOUNDS = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000)
SECONDS_BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

#: How an attempt at a job has ended.
JobOutcome = Literal["succeeded", "failed", "rejected", "deferred", "retry_later"]


class ChannelStats(msgspec.Struct, frozen=True):
    """The counts of one channel. `enqueued` always equals `sent + failed + pending`."""

    #: Messages accepted.
    enqueued: int
    #: Messages that the destination has confirmed.
    sent: int
    #: Messages given up.
    failed: int
    #: Messages accepted, and neither sent nor given up.
    pending: int
    #: Attempts after a message's first.
    retried: int
    #: Messages refused with `BufferFull` or `SenderClosed`.
    refused: int
    #: The size of the pending messages.
    pending_bytes: int
    #: The age of the oldest pending message.
    oldest_pending_seconds: float
    #: Handler calls that are running now.
    active_workers: int


class Histogram(msgspec.Struct, frozen=True):
    """One count for each upper bound, not cumulative, and a last one for values above them all."""

    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    sum: float


class SeriesStats(ChannelStats, frozen=True):
    """The figures behind one metric label. Its counts never go down."""

    batch_size: Histogram
    handler_seconds: Histogram
    delivery_seconds: Histogram
    #: How many of its channels send only probes, and how many get no slot.
    open_circuits: int
    starved_channels: int
    #: Whether a handler of its channels has not opened.
    has_open_error: bool
    #: The limits in force. With several destinations under one label, these are the highest.
    concurrency_limit: int
    batch_size_limit: int


class Stats(ChannelStats, frozen=True):
    """The counts of a whole sender. `stats()` returns it.

    It has the fields of `ChannelStats`, as totals. They include idle channels that the sender has
    forgotten.
    """

    #: The counts of each channel, by name.
    channels: Mapping[str, ChannelStats]
    #: The figures behind the Prometheus metrics, by the value of their channel label.
    series: Mapping[str, SeriesStats]


class Backlog(msgspec.Struct, frozen=True):
    """What one channel of a queue held when it was last read. None is what the service hides."""

    pending: int  # with the delayed
    in_progress: int | None
    failed: int
    #: How long the next message had been due. It is 0 if none was.
    oldest_pending_seconds: float | None


class BacklogSeries(msgspec.Struct, frozen=True):
    """The backlog behind one metric label. None is unknown.

    While some of its channels are unread, a figure counts the others, and is never 0.
    """

    pending: int | None
    in_progress: int | None
    failed: int | None
    oldest_pending_seconds: float | None
    unread_channels: int

    @classmethod
    def of(cls, channels: list[Backlog | None]) -> Self:
        known = [each for each in channels if each is not None]

        def total(field: str, combine: Callable[[list[Any]], Any]) -> Any:
            values = [value for each in known if (value := getattr(each, field)) is not None]
            result = combine(values) if values else None
            return result if result or len(values) == len(channels) else None

        return cls(
            total("pending", sum),
            total("in_progress", sum),
            total("failed", sum),
            total("oldest_pending_seconds", max),
            len(channels) - len(known),
        )


class JobStats(msgspec.Struct, frozen=True):
    """The figures behind one job's label. Its counts never go down."""

    attempts: Mapping[JobOutcome, int]
    seconds: Histogram
    #: It fails so often that the worker lets only probes run.
    is_paused: bool


class WorkerStats(Stats, frozen=True):
    """A worker's own counts, and what it has read of its queue."""

    #: By channel. One with no recent reading is left out.
    backlog: Mapping[str, Backlog]
    backlog_series: Mapping[str, BacklogSeries]
    #: By the job's name, from its first attempt on.
    jobs: Mapping[str, JobStats]


@dataclass(slots=True)
class Load:
    """The figures that go up and down. They are worked out for each reading."""

    pending_bytes: int = 0
    oldest_pending_seconds: float = 0
    active_workers: int = 0
    open_circuits: int = 0
    starved_channels: int = 0
    has_open_error: bool = False
    concurrency_limit: int = 0
    batch_size_limit: int = 0

    def add(self, other: "Load") -> None:
        self.pending_bytes += other.pending_bytes
        self.oldest_pending_seconds = max(self.oldest_pending_seconds, other.oldest_pending_seconds)
        self.active_workers += other.active_workers
        self.open_circuits += other.open_circuits
        self.starved_channels += other.starved_channels
        self.has_open_error |= other.has_open_error
        self.concurrency_limit = max(self.concurrency_limit, other.concurrency_limit)
        self.batch_size_limit = max(self.batch_size_limit, other.batch_size_limit)


@dataclass(eq=False, slots=True)
class Tally:
    """Counts that only grow. Admission writes `enqueued` and `refused`, Completions `sent` and
    `failed`, and the channel `retried`.
    """

    enqueued: int = 0
    sent: int = 0
    failed: int = 0
    retried: int = 0
    refused: int = 0
    released: int = 0  # By a worker, to its queue.

    @property
    def pending(self) -> int:
        return self.enqueued - self.sent - self.failed - self.released

    def add(self, other: "Tally") -> None:
        self.enqueued += other.enqueued
        self.sent += other.sent
        self.failed += other.failed
        self.retried += other.retried
        self.refused += other.refused
        self.released += other.released

    def figures(self, load: Load) -> tuple[int, int, int, int, int, int, int, float, int]:
        """The fields of ChannelStats."""
        counts = (self.enqueued, self.sent, self.failed, self.pending, self.retried, self.refused)
        return *counts, load.pending_bytes, load.oldest_pending_seconds, load.active_workers


class Buckets:
    """Owns the running counts of one histogram."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def freeze(self) -> Histogram:
        return Histogram(self._bounds, tuple(self._counts), self._sum)


class Series:
    """Counts under one metric label. It outlives its channels, so that counters never reset."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.tally = Tally()
        self.batch_size = Buckets(SIZE_BOUNDS)
        self.handler_seconds = Buckets(SECONDS_BOUNDS)
        self.delivery_seconds = Buckets(SECONDS_BOUNDS)

    def freeze(self, load: Load) -> SeriesStats:
        return SeriesStats(
            *self.tally.figures(load),
            self.batch_size.freeze(),
            self.handler_seconds.freeze(),
            self.delivery_seconds.freeze(),
            load.open_circuits,
            load.starved_channels,
            load.has_open_error,
            load.concurrency_limit,
            load.batch_size_limit,
        )


class Labels:
    """Owns the series. The first channels each get one for good, and the rest share one."""

    def __init__(self) -> None:
        self.series: dict[str, Series] = {}

    def claim(self, name: str) -> Series:
        if len(self.series) < MAX_LABELS and name not in self.series:
            self.series[name] = Series(name)
        return self.find(name)

    def find(self, name: str) -> Series:
        series = self.series.get(name) or self.series.get(OTHER_LABEL)
        return series or self.series.setdefault(OTHER_LABEL, Series(OTHER_LABEL))
