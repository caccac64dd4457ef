"""Commands on failed jobs. They reserve them, which no worker does, on a link of their own.

To close that link puts the jobs back, in order. Everything here blocks.
"""

import random
import time
from collections.abc import Iterator
from itertools import islice

import anyio.from_thread
from msgspec.structs import replace

from ...envelope import Envelope
from ...errors import QueueError
from .link import BeanstalkLink, Job
from .tubes import FAILED, Tubes, envelope_of

PATIENCE_SECONDS = 10.0  # for another command to put back the jobs that it has reserved


class FailedJobs(Tubes):
    def __init__(self, link: BeanstalkLink, name: str, ttr: int) -> None:
        super().__init__(link, name, ttr)
        self._tube = name + FAILED
        self._reserved = 0

    def _each(self) -> Iterator[Job]:
        """Every failed job once, even those that another command has reserved for the moment."""
        self._check_label(add=False)
        seen: set[int] = set()
        while self._wait_for_others():
            while job := self._link.reserve(self._tube):
                anyio.from_thread.check_cancelled()
                self._reserved += 1
                if job.id not in seen:
                    seen.add(job.id)
                    yield job
            if sum(self._counts(self._tube)) <= self._reserved:
                return
            self._link.hang_up()  # The other command may be waiting for ours.
            self._reserved = 0
            self._pause()

    def _wait_for_others(self) -> bool:
        """Return whether there are jobs to reserve."""
        give_up_at = time.monotonic() + PATIENCE_SECONDS
        while True:
            ready, _, reserved = self._counts(self._tube)
            if not reserved:
                return ready > 0
            if time.monotonic() >= give_up_at:
                raise QueueError("another command is going through the failed messages; try again")
            self._pause()

    def _pause(self) -> None:
        """It is random so that two commands do not keep meeting."""
        anyio.from_thread.check_cancelled()
        time.sleep(random.uniform(0.005, 0.05))

    def _remove(self, job: Job) -> None:
        self._link.client.delete(job)
        self._reserved -= 1

    def peek(self, start: int, stop: int, most_bytes: int) -> list[Envelope]:
        found = []
        with self._link.connected():
            for job in islice(self._each(), start, stop):
                found.append(envelope_of(job))
                if (most_bytes := most_bytes - len(job.body)) <= 0:
                    break
        return found

    def find(self, id: str) -> Envelope | None:
        with self._link.connected():
            return next((each for each in map(envelope_of, self._each()) if each.id == id), None)

    def delete(self, id: str) -> int:
        deleted = 0
        with self._link.connected():
            for job in self._each():
                if envelope_of(job).id == id:
                    self._remove(job)
                    deleted += 1
        return deleted

    def retry(self, ids: list[str] | None, limit: int) -> list[str]:
        wanted, retried = set(ids or ()), []
        with self._link.connected():
            for job in self._each():
                envelope = replace(envelope_of(job), attempts=0, due_at=None, expires_at=None)
                if ids is None or envelope.id in wanted:
                    self._copy(envelope, job, failed=False)
                    self._remove(job)
                    retried.append(envelope.id)
                    if len(retried) == limit:
                        break
        return retried

    def purge(self, limit: int) -> int:
        purged = 0
        with self._link.connected():
            for job in islice(self._each(), limit):
                self._remove(job)
                purged += 1
        return purged
