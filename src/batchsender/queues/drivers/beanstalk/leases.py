"""Leasing and settling jobs. Everything here blocks.

The link is taken for one job at a time, so that the others are touched meanwhile.
"""

import time
from contextlib import suppress

from ...._core.errors import needs_extra
from ...envelope import Envelope, pack, repack, unpack, with_its_longest_deaths
from ...errors import QueueError
from .link import REFUSALS, BeanstalkLink, Hold, Job
from .tubes import Tubes, envelope_of, whole_seconds

with needs_extra("beanstalk"):
    import greenstalk

MOST_UNDELETED = 10_000

#: Jobs that were acknowledged while another connection had them, by server and number.
Undeleted = dict[tuple[str, int], None]


class Leases(Tubes):
    def __init__(self, link: BeanstalkLink, name: str, ttr: int, undeleted: Undeleted) -> None:
        super().__init__(link, name, ttr)
        self._undeleted = undeleted

    def lease(
        self, count: int, seconds: float, most_bytes: int, max_job_bytes: int
    ) -> list[Envelope]:
        leased: list[Envelope] = []
        try:
            while len(leased) < count and most_bytes > 0:
                if (envelope := self._lease_one(max_job_bytes)) is None:
                    break
                leased.append(envelope)
                most_bytes -= len(envelope.body)
        finally:
            for each in leased:
                each.receipt.ends_at = time.monotonic() + seconds
        return leased

    def _lease_one(self, max_job_bytes: int) -> Envelope | None:
        link = self._link
        with link.connected():
            self._check_label(add=False)
            if (job := self._reserve()) is None:
                return None
            with suppress(*REFUSALS):  # a server that takes no job must still be emptied
                self._check_label(add=True)
            stats = link.client.stats_job(job)
            envelope = envelope_of(job)
            envelope.attempts += stats["reserves"]
            if deaths := _deaths_in(stats):
                # One with no room for an envelope is released in place, which blurs the count.
                has_room = len(pack(with_its_longest_deaths(envelope))) <= max_job_bytes
                envelope.record_deaths(deaths if has_room else 1)
            envelope.receipt = Hold(
                job=job,
                link=link,
                server=link.server,
                reserves=stats["reserves"],
                priority=stats["pri"],
                ttr=stats["ttr"],
                touched_at=time.monotonic(),
            )
            link.keep(envelope.receipt)
            return envelope

    def _reserve(self) -> Job | None:
        while job := self._link.reserve(self._name):
            if not self._undeleted or (self._link.server, job.id) not in self._undeleted:
                return job
            self._link.client.delete(job)
        return None

    def extend(self, envelopes: list[Envelope], seconds: float) -> list[Envelope]:
        lost = []
        for each in envelopes:
            hold: Hold = each.receipt
            hold.ends_at = max(hold.ends_at, time.monotonic() + seconds)
            with self._link.connected():
                if not (self._secure(hold) or self._state_if_ours(hold) == "reserved"):
                    lost.append(each)
        return lost

    def acknowledge(self, envelopes: list[Envelope]) -> None:
        for each in envelopes:
            hold: Hold = each.receipt
            with self._link.connected():
                if self._link.has(hold):
                    self._delete(hold)
                elif not hold.is_settled and self._stats_of(hold):
                    hold.is_acknowledged = True
                    self._delete(hold)

    def _delete(self, hold: Hold) -> None:
        try:
            self._link.client.delete(hold.job)
        except greenstalk.NotFoundError:
            # Another connection has it, perhaps a dead one of ours. It must not run here again.
            self._undeleted[self._link.server, hold.job.id] = None
            if len(self._undeleted) > MOST_UNDELETED:
                del self._undeleted[next(iter(self._undeleted))]
        self._link.holds.pop(hold.job.id, None)
        hold.is_settled = True

    def release(self, envelopes: list[Envelope], delay: float) -> None:
        for each in envelopes:
            hold: Hold = each.receipt
            with self._link.connected():
                if self._secure(hold):
                    try:
                        self._put(repack(each), hold.priority, delay, failed=False)
                    except greenstalk.BeanstalkdError:  # it takes no copy, so keep the job
                        self._link.release(hold, max(1, whole_seconds(delay)))
                        hold.is_settled = True
                    else:
                        self._link.delete(hold)
        _check_none_is_stuck(envelopes)

    def set_aside(self, envelopes: list[Envelope]) -> None:
        for each in envelopes:
            hold: Hold = each.receipt
            with self._link.connected():
                if self._secure(hold):
                    self._copy(each, hold.job, failed=True)
                    self._link.delete(hold)
        _check_none_is_stuck(envelopes)

    # A reservation can end before its holder is done: with its lease, or with its connection.

    def _secure(self, hold: Hold) -> bool:
        """Touch the job, or reserve it again if nobody else has. False if this link lacks it."""
        if self._link.touch(hold):
            return True
        if self._state_if_ours(hold) != "ready":
            return False
        try:
            self._link.client.reserve_job(hold.job.id)
        except greenstalk.BeanstalkdError:  # Another was quicker, or the server is before 1.12.
            return False
        hold.server = self._link.server
        hold.reserves = self._link.client.stats_job(hold.job)["reserves"]
        hold.touched_at = time.monotonic()
        hold.ends_at = max(hold.ends_at, hold.touched_at + 1)  # Time enough to settle it.
        self._link.keep(hold)
        return True

    def _state_if_ours(self, hold: Hold) -> str | None:
        """The job's state, unless it is gone or someone has reserved it since."""
        if hold.is_settled or not (stats := self._stats_of(hold)):
            return None
        if hold.server == self._link.server:
            return stats["state"] if stats["reserves"] == hold.reserves else None
        # A restart forgets reservations, so whoever has one now is someone else.
        return "ready" if stats["state"] == "ready" and stats["reserves"] <= hold.reserves else None

    def _stats_of(self, hold: Hold) -> greenstalk.StatsJob | None:
        """None if the job is gone, even though another may have its number."""
        client = self._link.client
        with suppress(greenstalk.NotFoundError):
            stats = client.stats_job(hold.job)
            if hold.server == self._link.server:
                return stats
            # After a restart, only an envelope's own id can show that it is the same message.
            has_an_id = unpack(hold.job.body, bare_id="").id != ""
            is_same = has_an_id and client.peek(hold.job.id).body == hold.job.body
            if is_same and str(stats["tube"]) == self._name:
                return stats
        return None


def _check_none_is_stuck(envelopes: list[Envelope]) -> None:
    holds: list[Hold] = [each.receipt for each in envelopes]
    if any(hold.link.has(hold) and not hold.is_settled for hold in holds):
        raise QueueError("the connection that reserved the message does not answer")


def _deaths_in(stats: greenstalk.StatsJob) -> int:
    """A job that we release on purpose has a delay, and one whose lease ran out has none."""
    on_purpose = stats["releases"] if stats["delay"] else 0
    return max(0, stats["reserves"] - 1 - stats["buries"] - on_purpose)
