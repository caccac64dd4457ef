"""A channel's tubes. Everything here blocks.

A job's body cannot change, so a message with a new count or error is a new job, which is put
before the old one is deleted. In between, the server's count of reservations adds the attempts.
"""

import hashlib
import time
from collections.abc import Iterator
from contextlib import suppress
from math import ceil

import anyio.from_thread
from msgspec.structs import replace

from ...._core.errors import ConfigurationError, needs_extra
from ...delivery import HIGHEST_PRIORITY
from ...driver import Length, Refusal
from ...envelope import ABANDONED, Envelope, pack, repack, unpack
from .link import REFUSALS, BeanstalkLink, Hold, Job

with needs_extra("beanstalk"):
    import greenstalk

LABEL, FAILED, MARK = ";batchsender", ";batchsender-failed", ";batchsender-mark"
LAYOUT = b"batchsender layout 1"
USUAL_PRIORITY = 1024  # a job with less is urgent
LONGEST_DELAY = 2**31 - 1
FAILED_TTR = 600  # outlasts any search of the failed


class Tubes:
    def __init__(self, link: BeanstalkLink, name: str, ttr: int) -> None:
        self._link, self._name, self._ttr = link, name, ttr

    def _check_label(self, *, add: bool) -> None:
        """A job that is never due says that the tube is a channel, even while it is empty."""
        labelled, tube = self._link.labelled, self._name + LABEL
        if self._name not in labelled or (add and not labelled[self._name]):
            # To use the tube would make it, and so list another program's tube as a channel.
            if is_there := any(self._counts(tube)):
                self._check_layout(tube)
            elif add:
                self._link.using(tube).put(LAYOUT, delay=LONGEST_DELAY)
            labelled[self._name] = is_there or add

    def _check_layout(self, tube: str) -> None:
        if (label := self._next_in(tube)) and label.body != LAYOUT:
            raise ConfigurationError(
                f"channel {self._name!r} does not have {LAYOUT.decode()}; upgrade batchsender"
            )

    def _next_in(self, tube: str) -> Job | None:
        client = self._link.using(tube)
        for peek in (client.peek_ready, client.peek_delayed):
            with suppress(greenstalk.NotFoundError):
                return peek()
        return None

    def _put(self, data: bytes, priority: int, delay: float = 0, *, failed: bool) -> None:
        client = self._link.using(self._name + FAILED * failed)
        try:
            if failed:
                client.put(data, USUAL_PRIORITY, 0, FAILED_TTR)
            else:
                client.put(data, priority, _whole_seconds(delay), self._ttr)
        except greenstalk.BuriedError as error:
            client.delete(error.id or 0)  # where no worker would find it
            raise

    def put(self, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        refusals = []
        with self._link.connected():
            self._check_label(add=True)
            for each in envelopes:
                data, delay = pack(replace(each, due_at=None)), (each.due_at or 0) - time.time()
                try:
                    self._put(data, USUAL_PRIORITY - each.priority, delay, failed=failed)
                except greenstalk.JobTooBigError:
                    why = f"the server takes no job of {len(data):,} bytes; raise its -z"
                    refusals.append(Refusal(each, why, is_final=True))
                except tuple(REFUSALS) as error:
                    refusals.append(Refusal(each, REFUSALS[type(error)]))
            if not all(refusal.is_final for refusal in refusals):
                self._link.note_refusal()
        return refusals

    # Consuming. The link is taken for one job at a time, so that the others are kept meanwhile.

    def lease(self, count: int, seconds: float, most_bytes: int) -> list[Envelope]:
        leased: list[Envelope] = []
        try:
            while len(leased) < count and most_bytes > 0 and (envelope := self._lease_one()):
                leased.append(envelope)
                most_bytes -= len(envelope.body)
        finally:
            for each in leased:
                each.receipt.ends_at = time.monotonic() + seconds
        return leased

    def _lease_one(self) -> Envelope | None:
        with self._link.connected():
            self._check_label(add=False)
            if (job := self._link.reserve(self._name)) is None:
                return None
            with suppress(*REFUSALS):  # a server that takes no job must still be emptied
                self._check_label(add=True)
            stats = self._link.client.stats_job(job)
            envelope = _envelope_of(job)
            envelope.attempts += stats["reserves"]
            if _was_abandoned(stats):
                envelope.last_error = ABANDONED
            envelope.receipt = Hold(job, stats["pri"], stats["ttr"], time.monotonic())
            self._link.keep(envelope.receipt)
            return envelope

    def extend(self, envelopes: list[Envelope], seconds: float) -> None:
        with self._link.connected():
            for hold in (each.receipt for each in envelopes):
                hold.ends_at = max(hold.ends_at, time.monotonic() + seconds)

    def acknowledge(self, envelopes: list[Envelope]) -> None:
        for each in envelopes:
            with self._link.connected():
                if self._link.has(each.receipt):
                    self._link.delete(each.receipt)

    def release(self, envelopes: list[Envelope], delay: float) -> None:
        for each in envelopes:
            with self._link.connected():
                if self._link.touch(hold := each.receipt):
                    try:
                        self._put(repack(each), hold.priority, delay, failed=False)
                    except greenstalk.BeanstalkdError:  # it takes no copy, so keep the job
                        self._link.release(hold, max(1, _whole_seconds(delay)))
                    else:
                        self._link.delete(hold)

    def set_aside(self, envelopes: list[Envelope]) -> None:
        for each in envelopes:
            with self._link.connected():
                if self._link.touch(hold := each.receipt):
                    self._copy(each, hold.job, failed=True)
                    self._link.delete(hold)

    def _copy(self, envelope: Envelope, job: Job, *, failed: bool) -> None:
        """A job with no room for an envelope goes as it is."""
        priority = USUAL_PRIORITY - max(-HIGHEST_PRIORITY, min(envelope.priority, HIGHEST_PRIORITY))
        try:
            self._put(repack(envelope), priority, failed=failed)
        except greenstalk.JobTooBigError:
            self._put(job.body, priority, failed=failed)

    # Looking after it.

    def length(self) -> Length:
        with self._link.connected():
            self._check_label(add=False)
            ready, delayed, reserved = self._counts(self._name)
            return Length(ready + delayed, reserved, sum(self._counts(self._name + FAILED)))

    def _counts(self, tube: str) -> tuple[int, int, int]:
        try:
            of = self._link.client.stats_tube(tube)
        except greenstalk.NotFoundError:  # a tube vanishes when it is empty
            return 0, 0, 0
        return of["current-jobs-ready"], of["current-jobs-delayed"], of["current-jobs-reserved"]

    def peek_next(self) -> list[Envelope]:
        with self._link.connected():
            self._check_label(add=False)
            job = self._next_in(self._name)
            return [_envelope_of(job)] if job else []

    # These reserve failed jobs, which no worker does. To close the link puts them back, in order.

    def _failed(self) -> Iterator[Job]:
        self._check_label(add=False)
        while job := self._link.reserve(self._name + FAILED):
            anyio.from_thread.check_cancelled()
            yield job

    def peek_failed(self, start: int, stop: int) -> list[Envelope]:
        with self._link.connected():
            numbered = zip(range(stop), self._failed(), strict=False)
            return [_envelope_of(job) for number, job in numbered if number >= start]

    def retry(self, ids: list[str] | None, limit: int) -> list[str]:
        wanted, retried = set(ids or ()), []
        with self._link.connected():
            for job in self._failed():
                envelope = replace(_envelope_of(job), attempts=0, due_at=None, expires_at=None)
                if ids is None or envelope.id in wanted:
                    self._copy(envelope, job, failed=False)
                    self._link.client.delete(job)
                    retried.append(envelope.id)
                    if len(retried) == limit:
                        break
        return retried

    def purge_failed(self, limit: int) -> int:
        purged = 0
        with self._link.connected():
            for _, job in zip(range(limit), self._failed(), strict=False):
                self._link.client.delete(job)
                purged += 1
        return purged

    # A mark is the oldest job of its tube.

    def set_mark(self, value: str) -> None:
        with self._link.connected():
            client = self._link.using(self._name + MARK)
            newest = client.put(value.encode())
            while (oldest := client.peek_ready()).id < newest:
                with suppress(greenstalk.NotFoundError):
                    client.delete(oldest)

    def get_mark(self) -> str | None:
        with self._link.connected(), suppress(greenstalk.NotFoundError):
            return self._link.using(self._name + MARK).peek_ready().body.decode()
        return None


def _envelope_of(job: Job) -> Envelope:
    # The number alone would come again after a restart with no binlog.
    return unpack(job.body, f"job-{job.id}-{hashlib.blake2b(job.body, digest_size=4).hexdigest()}")


def _was_abandoned(stats: greenstalk.StatsJob) -> bool:
    """A job that we release on purpose has a delay, and one whose lease ran out has none."""
    has_run_out = stats["releases"] > 0 and stats["delay"] == 0
    return has_run_out or stats["reserves"] - 1 > stats["releases"] + stats["buries"]


def _whole_seconds(delay: float) -> int:
    return min(max(0, ceil(delay)), LONGEST_DELAY)
