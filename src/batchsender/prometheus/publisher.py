"""Copies this process's figures to the files that a MultiProcessCollector reads."""

import logging
import os
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

from .._core.errors import ConfigurationError
from .._core.forks import notice_a_fork, renew_after_fork
from .._core.runtime.exits import at_any_exit
from .._core.runtime.session import after_each_close
from .metrics import Figures, Source, labels_of, series_of
from .slot import Slot
from .snapshot import Snapshot

INTERVAL_SECONDS = 1.0
PATIENCE_SECONDS = 5.0

_logger = logging.getLogger("batchsender")


class MetricsPublisher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: Counter[Source] = Counter()  # each with its number of registries
        self._begin()
        renew_after_fork(self._begin_in_child)
        at_any_exit(self._leave)
        # Uvicorn ends a worker by a signal once it has drained.
        after_each_close.append(self.publish)

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._slot: Slot | None = None
        self._is_failing = self._has_left = False
        # It outlasts `remove`, so that a source that comes back is not counted again.
        self._counted: WeakKeyDictionary[Source, dict[object, Figures]] = WeakKeyDictionary()
        with suppress(RuntimeError):  # A child may first notice its fork as it exits.
            threading.Thread(target=self._keep_up, name="batchsender-metrics", daemon=True).start()

    def _begin_in_child(self) -> None:
        if self._slot is not None:
            self._slot.close()
        self._begin()

    def add(self, source: Source) -> None:
        notice_a_fork()
        with self._lock:
            self._sources[source] += 1

    def remove(self, source: Source) -> None:
        self.publish()  # its last counts
        with self._lock:
            self._sources -= Counter([source])
        self.publish()  # without its gauges

    def _keep_up(self) -> None:
        while True:
            time.sleep(INTERVAL_SECONDS)
            self.publish()

    def _leave(self) -> None:
        self._has_left = True
        self.publish()

    def publish(self) -> None:
        """Never raises, and never waits for long: a close or an exit may be behind it."""
        notice_a_fork()
        if not self._lock.acquire(timeout=PATIENCE_SECONDS):
            return
        try:
            self._write()
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                _logger.warning("Cannot write metrics to PROMETHEUS_MULTIPROC_DIR: %r", error)
            self._is_failing = True
        finally:
            self._lock.release()

    def _write(self) -> None:
        if self._slot is not None and self._slot.was_deleted:
            self._vacate()  # under --preload, a hook that empties the directory runs after us
        slot = self._slot = self._slot or Slot(self._folder)
        snapshot = Snapshot()
        for source in self._sources:
            counted = self._counted.setdefault(source, {})
            snapshot.add(source, stats := source.stats())
            for catalog, values, figures in series_of(stats):
                if figures != (earlier := counted.get((catalog, values))):
                    slot.add_counts(catalog, labels_of(source, *values), figures, earlier)
                    counted[catalog, values] = figures
        if self._has_left:
            self._vacate()
        else:
            slot.set_gauges(dict(snapshot.gauges()))
            slot.set_queue_gauges(snapshot.queue_gauges)
            slot.remove_gauges_of_the_dead()

    def _vacate(self) -> None:
        slot, self._slot = self._slot, None  # first, or a child forked now would close it again
        assert slot is not None
        slot.vacate()


def publisher_for(folder: str) -> MetricsPublisher:
    if not os.path.isdir(folder):
        raise ConfigurationError(
            f"PROMETHEUS_MULTIPROC_DIR={folder!r} is not a directory; "
            "create it before the program starts, or unset the variable"
        )
    with _making:
        return _one_publisher(Path(folder).resolve())


# A process does not exclude itself from a slot, so it must have one publisher for a folder.
_one_publisher = cache(MetricsPublisher)
_making = threading.Lock()
