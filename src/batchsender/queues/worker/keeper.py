"""A lease's dealings with the queue: renewing it, and reporting what became of its messages."""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from ..envelope import Envelope
from ..errors import QueueError
from . import topics
from .context import WorkerContext
from .holdings import Holdings
from .lease import Lease
from .poller import ChannelPoller
from .settings import LONGEST_LEASE

Request = Callable[..., Awaitable[object]]

#: A renewal is due after the first share of the lease, and may take the second. So one that meets a
#: silent connection leaves time for another on a new connection.
RENEW_AFTER = 1 / 4
RENEWAL_TIMEOUT = 1 / 6
SHORTEST_TIMEOUT = 0.5
#: A report that is cut short can leave copies, so it gets longer.
SHORTEST_REPORT_TIMEOUT = 10.0
#: Each death in a row doubles a message's lease, in case its worker was only too busy to renew it.
MOST_DOUBLINGS = 2

_WHY_BLOCKED = (
    "the worker could not renew it for {:.0f} s, because a call held the GIL or blocked the event "
    "loop, or the process was paused. Its next leases are longer. To prevent this, set a lease "
    "longer than that call, or run the call in another process"
)


class LeaseKeeper:
    """Owns the end time of one lease, and every request about it after the first."""

    def __init__(
        self,
        context: WorkerContext,
        poller: ChannelPoller,
        holdings: Holdings,
        lease: Lease,
        *,
        asked_at: float,
        seconds: float,
    ) -> None:
        self._context = context
        self._queue = context.queue
        self._clock = context.clock
        self._poller = poller
        self._holdings = holdings
        self._lease = lease
        self._seconds = seconds
        self._renewed_at = asked_at
        #: After this, its messages may have passed to another worker.
        self._ours_until = self._clock() + seconds
        self._has_lapsed = False
        self._is_renewing = False
        self._failures = 0  # In a row.
        #: Renewing can change the receipts, so it must not overlap a report.
        self._turn = anyio.Lock(fast_acquire=True)

    # Renewing.

    async def lengthen_after_deaths(self) -> None:
        deaths = max(each.deaths for each in self._lease.waiting)
        seconds = self._context.settings.lease * 2 ** min(deaths, MOST_DOUBLINGS)
        if seconds > self._seconds:
            self._seconds = min(seconds, LONGEST_LEASE)
            await self._try_to_renew()

    def claim_a_renewal(self) -> bool:
        """Whether `renew` is to be called now."""
        self.notice_a_lapse()
        is_due = self._clock() > self._renewed_at + RENEW_AFTER * self._seconds
        if is_due and self._lease.held and not self._is_renewing:
            self._is_renewing = True
            return True
        return False

    async def renew(self) -> None:
        try:
            if not await self._try_to_renew():
                await self._try_to_renew()
        finally:
            self._is_renewing = False

    async def _try_to_renew(self) -> bool:
        lease, context = self._lease, self._context
        async with self._turn:
            asked_at, seconds = self._clock(), self._seconds
            ours = [each for each in lease.held if each not in lease.lost]
            try:
                lost = await self._queue.extend(
                    self._poller.name, ours, seconds, timeout=self._timeout()
                )
            except QueueError as error:
                self._note_failure(error)
                return False
        if not self.notice_a_lapse():
            context.renewal_seconds = max(self._clock() - asked_at, 0.9 * context.renewal_seconds)
        self._failures = 0
        self._renewed_at = asked_at
        self._ours_until = max(self._ours_until, asked_at + seconds)
        if lost:
            lease.lost.update(lost)
            self._note_the_lapse("the queue has taken it back, as it may after a reconnection")
        return True

    def _timeout(self) -> float:
        """It grows after each failure, so that a queue that is only slow gets to answer."""
        lease, usual = self._context.settings.lease, self._context.renewal_seconds
        first = max(RENEWAL_TIMEOUT * lease, SHORTEST_TIMEOUT, 3 * usual)
        return first * 2.0 ** min(self._failures, 8)

    def _note_failure(self, error: QueueError) -> None:
        self._failures += 1
        self._context.note_trouble(error)

    def notice_a_lapse(self) -> bool:
        """Return whether its messages may have passed to another worker."""
        now = self._clock()
        if now > self._ours_until and not self._has_lapsed and self._lease.held:
            blocked_for = now - self._context.renewals_ran_at
            if blocked_for > self._seconds / 2:
                self._poller.lengthen_leases(2 * blocked_for, now)
                self._seconds = self._poller.lease_seconds(now)
                self._note_the_lapse(_WHY_BLOCKED.format(blocked_for))
            else:
                self._note_the_lapse("the queue did not answer its renewals in time")
        return self._has_lapsed

    def _note_the_lapse(self, why: str) -> None:
        if not self._has_lapsed:
            self._has_lapsed = True
            count = len({each.id for each in self._lease.held})
            self._context.log.count(topics.LEASE_LOST, self._poller, count, why)

    # Reporting.

    async def report(self) -> None:
        """Each list is emptied only once it is reported, so this may be cancelled and repeated."""
        lease, queue, advisor = self._lease, self._queue, self._poller.advisor
        if not (lease.done or lease.failed or lease.released):
            return
        if self.notice_a_lapse():  # Some services take no acknowledgement after that.
            self._holdings.remember_as_finished(lease.done, self._clock())
        deadline = self._clock() + self._context.settings.lease
        if not await self._settle(queue.acknowledge, lease.done, deadline):
            self._holdings.remember_as_finished(lease.done, self._clock())
        lease.done = []
        if advisor is not None and lease.failed:
            advise = partial(advisor.before_set_aside, self._poller.name, lease.failed)
            if not await self._insist(advise, len(lease.failed), deadline):
                self._leave_to_lapse(lease.failed)
        await self._settle(queue.set_aside, lease.failed, deadline)
        lease.failed = []
        for delay, envelopes in list(lease.released.items()):
            await self._settle(partial(queue.release, delay=delay), envelopes, deadline)
            del lease.released[delay]

    async def _settle(self, request: Request, envelopes: list[Envelope], deadline: float) -> bool:
        envelopes = list(filter(self._lease.held.__contains__, envelopes))

        async def between_renewals() -> None:
            nonlocal envelopes
            async with self._turn:
                while envelopes:
                    timeout = max(2 * self._timeout(), SHORTEST_REPORT_TIMEOUT)
                    await request(self._poller.name, envelopes, timeout=timeout)
                    envelopes = self._lease.let_go(envelopes)

        if envelopes and not await self._insist(between_renewals, len(envelopes), deadline):
            self._leave_to_lapse(envelopes)
            return False
        return True

    async def _insist(
        self, request: Callable[[], Awaitable[None]], count: int, deadline: float
    ) -> bool:
        while True:
            try:
                await request()
                return True
            except QueueError as error:
                self._note_failure(error)
                if self._clock() > deadline:
                    self._context.log.count(topics.UNREPORTED, self._poller, count, str(error))
                    return False
            await anyio.sleep(self._poller.delay(self._failures))

    def _leave_to_lapse(self, envelopes: list[Envelope]) -> None:
        """The queue gives them out again, and the rest of their keys must not run before that."""
        self._lease.let_go(self._lease.let_go(envelopes))
        self._has_lapsed = True
