"""Recurring jobs, with no scheduler process.

Each has a mark in the queue, which says up to what time its ticks are dealt with. When a later tick
has come, every worker tries to move that mark to the present and store the job, in one atomic step,
and one succeeds. Nothing is stored ahead of time, so only the deployed code says what recurs.
"""

import logging
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .._core.errors import ConfigurationError
from .._core.message import Message, new_id
from ..queues import Queue
from ..queues.driver import MarkChange
from ..queues.unique import digest
from .dispatcher import Dispatcher
from .job import Job
from .schedules import Schedule

#: The clock may be set, the machine may sleep, and jobs may be registered while a worker runs.
LONGEST_PAUSE = 1.0
#: A mark that is further ahead than this was set by a wrong clock, and would stop its job.
MOST_SKEW_MS = 3_600_000

#: A time in milliseconds, and the digest of the schedule that set it.
_MARK = re.compile(r"(\d{1,18}) ([0-9a-f]{32})")

_logger = logging.getLogger("batchsender.jobs")


def check_recurring(job: Job[..., Any]) -> None:
    if job._declared.schedule is not None and (required := list(job._arguments.required)):
        raise ConfigurationError(
            f"job {job.name!r} recurs, so nothing can pass it {required[0]!r}; give that a default"
        )


def _now() -> int:
    return int(time.time() * 1000)


class Ticker:
    """Owns one worker's knowledge of one recurring job."""

    def __init__(self, dispatcher: Dispatcher, job: Job[..., Any], schedule: Schedule) -> None:
        self._dispatcher = dispatcher
        self._job = job
        self._schedule = schedule
        self._digest = digest(schedule.description)
        self._started_at = _now()
        self._looked_at = 0
        #: The next tick, as far as it knows.
        self.due_at = 0

    @property
    def must_look(self) -> bool:
        """A tick has come, or the clock was set back."""
        return not self._looked_at <= _now() < self.due_at

    async def look(self, queue: Queue) -> None:
        """Dispatch the job if a tick has come that no worker has dealt with."""
        name = f"tick/{digest(queue.prefix, self._job.name)}"
        old, now = await queue._get_mark(name), _now()
        done_until, is_ours = self._read(old, now)
        is_due = self._schedule.tick_after(done_until) <= now
        # A new schedule is noted once. Otherwise two would overwrite each other in a deploy.
        if is_due or not (is_ours or self._looked_at):
            done_until = max(done_until, now)
            message = self._message()
            change = MarkChange(name, old, f"{done_until} {self._digest}")
            if await queue._put_once(message.channel, [message] if is_due else [], change) is None:
                return  # Another worker was first. It is still due, and so reads the mark again.
        self._looked_at = now
        self.due_at = self._schedule.tick_after(done_until)

    def _read(self, mark: str | None, now: int) -> tuple[int, bool]:
        """The time up to which ticks are dealt with, and whether this schedule has set the mark.

        A schedule that is new or changed has missed no tick from before this worker started.
        """
        found = _MARK.fullmatch(mark or "")
        if found and int(found[1]) > now + MOST_SKEW_MS:
            _logger.warning("job %s last ran in the future; check the clocks", self._job.name)
            found = None
        since = min(self._looked_at or self._started_at, now)
        if found is None:
            return since, False
        if found[2] != self._digest:
            return max(since, int(found[1])), False
        return int(found[1]), True

    def _message(self) -> Message:
        job_id = new_id()
        return self._dispatcher.prepare_step(self._job.bind()._step, job_id, job_id)[1]


class Recurring:
    """A worker's chore. It owns a Ticker for each recurring job that this worker would run.

    It leaves other jobs to their own workers, so that no calls pile up while those are down.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        registered: Mapping[str, Job[..., Any]],
        queue_name: str | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._registered = registered
        self._queue_name = queue_name
        self._tickers: dict[str, Ticker] = {}

    async def __call__(self, queue: Queue, channels: Sequence[str]) -> float:
        tickers = self._tickers_for(channels)
        for ticker in tickers:
            queue._check_put_once("the ticks of a recurring job")
            if ticker.must_look:
                await ticker.look(queue)
        pauses = [ticker.due_at / 1000 - time.time() for ticker in tickers]
        return max(min([LONGEST_PAUSE, *pauses]), 0.001)

    def _tickers_for(self, channels: Sequence[str]) -> list[Ticker]:
        settings, tickers = self._dispatcher.settings, []
        source = settings.queue_named(self._queue_name)
        for job in list(self._registered.values()):
            schedule, options = job._declared.schedule, job._options
            if (
                schedule is not None
                and (options.channel or settings.default_channel) in channels
                and settings.queue_named(options.queue) is source
            ):
                if job.name not in self._tickers:
                    self._tickers[job.name] = Ticker(self._dispatcher, job, schedule)
                tickers.append(self._tickers[job.name])
        return tickers
