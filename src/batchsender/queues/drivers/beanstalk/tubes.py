"""A channel's tubes. Everything here blocks.

A job's body cannot change, so a message with a new count or error is a new job, which is put
before the old one is deleted. In between, the server's count of reservations adds the attempts.
"""

import hashlib
import time
from contextlib import suppress
from math import ceil

from msgspec.structs import replace

from ...._core.errors import ConfigurationError, needs_extra
from ...delivery import HIGHEST_PRIORITY
from ...driver import Length, Refusal
from ...envelope import Envelope, pack, repack, unpack
from .link import REFUSALS, BeanstalkLink, Job

with needs_extra("beanstalk"):
    import greenstalk

LABEL, FAILED, MARK = ";batchsender", ";batchsender-failed", ";batchsender-mark"
LAYOUT = b"batchsender layout 1"
USUAL_PRIORITY = 1024  # a job with less is urgent
LONGEST_DELAY = 2**31 - 1
FAILED_TTR = 600  # outlasts any search of the failed


class Tubes:
    """One call's use of a channel, on one link: its layout, publishing and looking."""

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
                client.put(data, priority, whole_seconds(delay), self._ttr)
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
            job = self._next_in(self._name) if any(self._counts(self._name)) else None
            if job is None:
                return []
            envelope = envelope_of(job)
            with suppress(greenstalk.NotFoundError):  # A worker was quicker.
                if (stats := self._link.client.stats_job(job))["state"] == "delayed":
                    envelope.due_at = time.time() + stats["time-left"]
            return [envelope]

    def waiting_since(self) -> float | None:
        with self._link.connected():
            self._check_label(add=False)
            while self._counts(self._name)[0]:
                with suppress(greenstalk.NotFoundError):  # A worker was quicker.
                    client = self._link.using(self._name)
                    stats = client.stats_job(client.peek_ready())
                    # The server rounds the age down to whole seconds.
                    return time.time() - max(0, stats["age"] + 0.5 - stats["delay"])
        return None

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
            if any(self._counts(self._name + MARK)):  # To use the tube would make it.
                return self._link.using(self._name + MARK).peek_ready().body.decode()
        return None


def envelope_of(job: Job) -> Envelope:
    # The number alone would come again after a restart with no binlog.
    return unpack(job.body, f"job-{job.id}-{hashlib.blake2b(job.body, digest_size=4).hexdigest()}")


def whole_seconds(delay: float) -> int:
    return min(max(0, ceil(delay)), LONGEST_DELAY)
