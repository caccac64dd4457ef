"""One process's files in prometheus-client's multiprocess directory.

A process holds slot N by locking byte N of a lock file, and the system frees that byte however the
process ends. The next holder adds to the slot's counts, so recycled workers leave no pile of files.
"""

# mypy: allow-untyped-calls

import fcntl
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from itertools import count
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict, mmap_key

from .._core.stats import Histogram
from .metrics import Catalog, Definition, Figures, Labels, upper_bounds
from .snapshot import GaugeKey

# The start of a file's name tells MultiProcessCollector how to combine it with the others.
_GAUGE_KINDS: dict[object, str] = {sum: "gauge_livesum", max: "gauge_livemax"}
_QUEUE_KIND = "gauge_livemax_queue"


class Slot:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Workers may run as another user than their master, and could not open its files.
        self._stem = f"batchsender-{os.geteuid()}"
        self._files: dict[str, MmapedDict] = {}
        #: What the files hold.
        self._gauges: dict[GaugeKey, float] = {}
        self._queue_gauges: dict[GaugeKey, float] = {}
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

    def add_counts(
        self, catalog: Catalog, labels: Labels, series: Figures, earlier: Figures | None
    ) -> None:
        """Add what the series has counted since `earlier`."""
        counts = _counts(catalog, labels, earlier) if earlier else ()
        counted = {key: value for _, key, value in counts}
        # Only reading can fail, as it makes room for a new key, so all is added or nothing.
        totals = [
            (kind, key, self._file(kind).read_value(key)[0] + (value - counted.get(key, 0)))
            for kind, key, value in _counts(catalog, labels, series)
        ]
        for kind, key, total in totals:
            self._file(kind).write_value(key, total, 0)

    def set_gauges(self, values: dict[GaugeKey, float]) -> None:
        """One that is left out goes to zero."""
        for key, value in (dict.fromkeys(self._gauges, 0.0) | values).items():
            if self._gauges.get(key) != value:
                self._file(_GAUGE_KINDS[key[0].combine]).write_value(_key(*key), value, 0)
                self._gauges[key] = value

    def set_queue_gauges(self, values: dict[GaugeKey, float]) -> None:
        """One that is left out is unknown, and must not read as zero.

        A file cannot drop a key, and shows a new one as zero at first. So then it is replaced.
        """
        if values.keys() != self._queue_gauges.keys():
            self._replace(_QUEUE_KIND, values)
        else:
            for key, value in values.items():
                if self._queue_gauges[key] != value:
                    self._file(_QUEUE_KIND).write_value(_key(*key), value, 0)
        self._queue_gauges = values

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
        for kind in *_GAUGE_KINDS.values(), _QUEUE_KIND:
            self._path(kind, number).unlink(missing_ok=True)

    def _path(self, kind: str, number: int) -> Path:
        return self._folder / f"{kind}_{self._stem}-{number}.db"

    def _file(self, kind: str) -> MmapedDict:
        if kind not in self._files:
            path = self._path(kind, self._number)
            if not path.exists():
                # A new file is empty at first, which fails a scrape on an older prometheus-client.
                self._replace(kind, {})
            self._files[kind] = MmapedDict(path)
        return self._files[kind]

    def _replace(self, kind: str, values: dict[GaugeKey, float]) -> None:
        path = self._path(kind, self._number)
        draft = path.with_suffix(".new")
        draft.unlink(missing_ok=True)
        with closing(MmapedDict(draft)) as file:
            for key, value in values.items():
                file.write_value(_key(*key), value, 0)
        draft.replace(path)
        if replaced := self._files.pop(kind, None):
            replaced.close()


def _counts(catalog: Catalog, labels: Labels, series: Figures) -> Iterator[tuple[str, str, float]]:
    """The kind of file, the key and the value, for each figure that only grows."""
    for metric in catalog.counters:
        yield "counter", _key(metric, labels, "_total"), getattr(series, metric.field)
    for metric in catalog.histograms:
        histogram: Histogram = getattr(series, metric.field)
        yield "histogram", _key(metric, labels, "_sum"), histogram.sum
        for bound, observed in zip(upper_bounds(histogram), histogram.counts, strict=True):
            yield "histogram", _key(metric, labels, "_bucket", bound), observed


@cache
def _key(metric: Definition, labels: Labels, suffix: str = "", bound: str | None = None) -> str:
    names, values = [*metric.label_names], [*labels]
    if bound:
        names.append("le")
        values.append(bound)
    return mmap_key(metric.name, metric.name + suffix, names, values, metric.help)
