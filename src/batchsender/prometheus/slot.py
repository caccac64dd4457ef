"""One process's files in prometheus-client's multiprocess directory.

A process holds slot N by locking byte N of a lock file, and the system frees that byte however the
process ends. The next holder adds to the slot's counts, so recycled workers leave no pile of files.
"""

# mypy: allow-untyped-calls

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict, mmap_key

from .._core.stats import Histogram, SeriesStats
from .metrics import (
    COUNTERS,
    GAUGES,
    HISTOGRAMS,
    LABELS,
    Definition,
    Labels,
    combined,
    upper_bounds,
)

# The start of a file's name tells MultiProcessCollector how to combine it with the others.
_GAUGE_KINDS: dict[object, str] = {sum: "gauge_livesum", max: "gauge_livemax"}


class Slot:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Workers may run as another user than their master, and could not open its files.
        self._stem = f"batchsender-{os.geteuid()}"
        self._files: dict[str, MmapedDict] = {}
        self._shown: set[Labels] = set()
        self._locks = os.open(folder / f"{self._stem}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self._number = next(number for number in count() if self._try_to_lock(number))
            self._remove_gauges(self._number)
        except OSError:
            self.close()
            raise

    @property
    def was_deleted(self) -> bool:
        return os.fstat(self._locks).st_nlink == 0

    def add_counts(self, labels: Labels, series: SeriesStats, earlier: SeriesStats | None) -> None:
        """Add what the series has counted since `earlier`."""
        counted = {key: value for _, key, value in _counts(labels, earlier)} if earlier else {}
        # Only reading can fail, as it makes room for a new key, so all is added or nothing.
        totals = [
            (kind, key, self._file(kind).read_value(key)[0] + (value - counted.get(key, 0)))
            for kind, key, value in _counts(labels, series)
        ]
        for kind, key, total in totals:
            self._file(kind).write_value(key, total, 0)

    def set_gauges(self, groups: dict[Labels, list[SeriesStats]]) -> None:
        self._shown.update(groups)
        for metric in GAUGES:
            for labels in self._shown:
                value = combined(metric, groups[labels]) if labels in groups else 0
                self._file(_GAUGE_KINDS[metric.combine]).write_value(_key(metric, labels), value, 0)

    def remove_gauges_of_the_dead(self) -> None:
        files = self._folder.glob(f"gauge_*_{self._stem}-*.db")
        for number in {int(file.stem.rpartition("-")[2]) for file in files} - {self._number}:
            if self._try_to_lock(number):
                try:
                    self._remove_gauges(number)
                finally:
                    fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, number)

    def vacate(self) -> None:
        if not self.was_deleted:  # or the files are another's by now
            with suppress(OSError):
                self._remove_gauges(self._number)
        self.close()

    def close(self) -> None:
        """Safe in a forked child too, which does not inherit the lock."""
        for file in self._files.values():
            file.close()
        os.close(self._locks)

    def _try_to_lock(self, number: int) -> bool:
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except (BlockingIOError, PermissionError):  # POSIX allows either
            return False
        return True

    def _remove_gauges(self, number: int) -> None:
        for kind in _GAUGE_KINDS.values():
            self._path(kind, number).unlink(missing_ok=True)

    def _path(self, kind: str, number: int) -> Path:
        return self._folder / f"{kind}_{self._stem}-{number}.db"

    def _file(self, kind: str) -> MmapedDict:
        if kind not in self._files:
            path = self._path(kind, self._number)
            if not path.exists():
                # A new file is empty at first, which fails a scrape on an older prometheus-client.
                draft = path.with_suffix(".new")
                MmapedDict(draft).close()
                draft.replace(path)
            self._files[kind] = MmapedDict(path)
        return self._files[kind]


def _counts(labels: Labels, series: SeriesStats) -> Iterator[tuple[str, str, float]]:
    """The kind of file, the key and the value, for each figure that only grows."""
    for metric in COUNTERS:
        yield "counter", _key(metric, labels, "_total"), getattr(series, metric.field)
    for metric in HISTOGRAMS:
        histogram: Histogram = getattr(series, metric.field)
        yield "histogram", _key(metric, labels, "_sum"), histogram.sum
        for bound, observed in zip(upper_bounds(histogram), histogram.counts, strict=True):
            yield "histogram", _key(metric, labels, "_bucket", bound), observed


@cache
def _key(metric: Definition, labels: Labels, suffix: str = "", bound: str | None = None) -> str:
    names, values = ([*LABELS, "le"], [*labels, bound]) if bound else ([*LABELS], [*labels])
    return mmap_key(metric.name, metric.name + suffix, names, values, metric.help)
