"""Watches the idle channels, so that they cost a worker almost nothing however many they are."""

from collections.abc import Callable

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


class IdleWatcher:
    """Owns the pollers that are idle. `wake` hands one back to the session's fair queue.

    `busy_slots` is the number of slots if all of them are in use, and otherwise 0.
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
        """Wake each in turn, at a rate that does not depend on their number."""
        queue = self._queue
        tick, least_cost = queue.poll_seconds, 1 / queue.polls_per_second
        if queue.glance_seconds is not None:
            tick = least_cost = 1 / SAFEGUARD_POLLS_PER_SECOND
        credit = 0.0  # In seconds.
        while True:
            await anyio.sleep(tick)
            credit = min(credit + tick, tick)
            slots = self._busy_slots()
            while self.idle and credit > 0:
                poller = next(iter(self.idle.values()))
                slot_seconds = poller.empty_lease_seconds
                credit -= max(least_cost, slot_seconds / (POLLS_SHARE * slots) if slots else 0)
                self._wake(poller)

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
            for_slowness = 1 if self.error else 4 * (context.clock() - began_at)
            for_number = GLANCE_SECONDS_PER_CHANNEL * len(self.idle)
            await anyio.sleep(
                max(shortest_pause, for_number, min(for_slowness, LONGEST_PAUSE_FOR_SLOWNESS))
            )
