"""The running counts of a worker's attempts at jobs."""

import threading
from collections.abc import Iterable
from types import MappingProxyType
from typing import get_args

from ..._core.stats import MAX_LABELS, OTHER_LABEL, SECONDS_BOUNDS, Buckets, JobOutcome, JobStats

JOB_SECONDS_BOUNDS = (*SECONDS_BOUNDS, 900, 3600)


class JobSeries:
    """Owns the counts under one job's label."""

    def __init__(self) -> None:
        self.attempts: dict[JobOutcome, int] = dict.fromkeys(get_args(JobOutcome), 0)
        self.seconds = Buckets(JOB_SECONDS_BOUNDS)

    def freeze(self, *, is_paused: bool) -> JobStats:
        return JobStats(MappingProxyType(dict(self.attempts)), self.seconds.freeze(), is_paused)


class JobCounts:
    """Owns one worker's counts of attempts. The loop and the threads of jobs all write to it.

    The first jobs to run each get a label for good, and the rest share one. It must be given only
    names that the program has registered, so that no message can make up a label.
    """

    def __init__(self) -> None:
        self._series: dict[str, JobSeries] = {}
        self._lock = threading.Lock()

    def record(self, job: str, outcome: JobOutcome, seconds: float) -> None:
        with self._lock:
            series = self._series.get(job) or self._claim(job)
            series.attempts[outcome] += 1
            series.seconds.observe(seconds)

    def _claim(self, job: str) -> JobSeries:
        label = job if job in self._series or len(self._series) < MAX_LABELS else OTHER_LABEL
        return self._series.get(label) or self._series.setdefault(label, JobSeries())

    def freeze(self, paused_jobs: Iterable[str]) -> dict[str, JobStats]:
        """It takes no lock, so it is safe in a signal handler and in a forked child."""
        paused = set(map(self._claim, paused_jobs))
        return {
            label: series.freeze(is_paused=series in paused)
            for label, series in list(self._series.items())
        }
