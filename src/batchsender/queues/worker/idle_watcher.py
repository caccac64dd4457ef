"""Watches the idle channels, so that they cost a worker almost nothing however many they are."""

from collections.abc import Callable
from itertools import islice
from math import inf

import anyio

from ..errors import QueueError
from .context import WorkerContext
from .poller import ChannelPoller

#: The pause between glances grows by this for each idle channel, which bounds their CPU time.
GLANCE_SECONDS_PER_CHANNEL = 0.00025
LONGEST_PAUSE_FOR_SLOWNESS = 2.0
#: Where glances find the work, polls are only a safeguard.
SAFEGUARD_POLLS_PER_SECOND = 2.0
#: The share of the slots' time that polls of idle channels may take from channels with work.
POLLS_SHARE = 0.05
#: While there is no work, channels that were never polled go this many times faster.
FIRST_POLLS_FASTER = 10
#: A channel is polled the less often the longer it has had no work, between these two times.
RECENT_SECONDS = 30.0
LONG_AGO_SECONDS = 600.0


class IdleWatcher:
    """Owns the pollers that are idle. `wake` hands one back to the session's fair queue.

    `busy_slots` is the number of slots if all are in use and one has work, and otherwise 0.
    """

    def __init__(
        self,
        context: WorkerContext,
        wake: Callable[[ChannelPoller], None],
        busy_slots: Callable[[], int],
    ) -> None:
        self._context = context
        self._queue = context.queue
        self._wake = wake
        self._busy_slots = busy_slots
        #: By name. The first has gone longest without a poll.
        self.idle: dict[str, ChannelPoller] = {}
        #: Of the latest glance.
        self.error: QueueError | None = None

    async def poll_in_turn(self) -> None:
        """Wake the most overdue, at a rate that does not depend on their number."""
        queue = self._queue
        tick, least_cost = queue.poll_seconds, 1 / queue.polls_per_second
        has_glance = queue.glance_seconds is not None
        if has_glance:
            tick = least_cost = 1 / SAFEGUARD_POLLS_PER_SECOND
        credit = 0.0  # In seconds.
        woken: list[ChannelPoller] = []
        while True:
            await anyio.sleep(tick)
            credit = min(credit + tick, tick)
            slots = self._busy_slots()
            may_hurry = not (has_glance or slots or any(each.share.group for each in woken))
            woken = []
            for poller in self._most_overdue_first():
                if credit <= 0:
                    break
                if may_hurry and poller.looked_in_vain_at == -inf:
                    credit -= least_cost / FIRST_POLLS_FASTER
                else:
                    of_the_slots = (
                        poller.empty_lease_seconds / (POLLS_SHARE * slots) if slots else 0
                    )
                    credit -= max(least_cost, of_the_slots)
                woken.append(poller)
                self._wake(poller)

    def _most_overdue_first(self) -> list[ChannelPoller]:
        now = self._context.clock()

        def overdue(poller: ChannelPoller) -> float:
            quiet_for = min(max(now - poller.found_work_at, RECENT_SECONDS), LONG_AGO_SECONDS)
            return (now - poller.looked_in_vain_at) / quiet_for

        if self._queue.glance_seconds is not None:
            return list(islice(self.idle.values(), 1))
        return sorted(self.idle.values(), key=overdue, reverse=True)

    async def glance(self) -> None:
        """Ask about all of them in one request, on a service that can answer it."""
        context, shortest_pause = self._context, self._queue.glance_seconds
        while shortest_pause is not None:
            began_at, asked = context.clock(), dict(self.idle)
            due: list[str] = []
            try:
                due = await self._queue.glance(asked) if asked else []
                self.error = None
            except QueueError as error:
                context.note_trouble(error)
                self.error = error
            for name in due:
                if self.idle.get(name) is asked.pop(name):
                    self._wake(self.idle[name])
            if context.settings.max_idle is not None:
                for poller in asked.values():
                    poller.looked_in_vain_at = max(poller.looked_in_vain_at, began_at)
                    poller.lease_error = None  # This glance has the later word.
                context.wake()
            # Slow glances must not load the service, nor failed ones hammer it.
            times_as_long = min(4 + len(self.idle) / 50, 24)
            for_slowness = 1 if self.error else times_as_long * (context.clock() - began_at)
            for_number = GLANCE_SECONDS_PER_CHANNEL * len(self.idle)
            await anyio.sleep(
                max(shortest_pause, for_number, min(for_slowness, LONGEST_PAUSE_FOR_SLOWNESS))
            )
