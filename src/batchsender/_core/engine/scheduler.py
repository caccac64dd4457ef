"""Hands the slots to channels.

A free slot goes to the ready channel that fair queuing puts first, among those that these rules
allow:

1. Its destination must be willing: see `Destination.free_at`.
2. Its pool must have room: see `slots.Pool`.
3. A slot stays free for each other destination that has no call running, up to half of the slots.
4. While another destination is in use, one that does not answer gets half of the slots.
5. The last slot that a destination may use is kept for a channel that has no call running.
"""

import random
from collections.abc import Callable, Collection
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf

from ..handler import Outcome
from ..message import Message
from .batching import begin_attempt
from .channel import Attempt, Channel, Lane
from .destination import Destination
from .fairness import Access, Fairness, Share
from .judgement import judge, record_overdue
from .planning import Haste, choose_work, plan
from .slots import Slots

#: With fewer slots than this, none is kept for another channel of the same destination.
FEWEST_SLOTS_TO_KEEP_ONE = 3
#: A destination counts as in use for this long after it has begun a call.
IN_USE_SECONDS = 10.0


class Scheduler:
    """Owns the slots, the fair queue of ready channels, and the timers of those that wait.

    `destinations` is a live view of all that share the slots. `has_other_channels` tells whether
    a destination has a channel besides the given ones.
    """

    def __init__(
        self,
        slots: int,
        destinations: Collection[Destination],
        has_other_channels: Callable[[Destination, set[str]], bool],
    ) -> None:
        self._destinations = destinations
        self._has_other_channels = has_other_channels
        self._jitter = random.Random().random  # This leaves the program's own random numbers alone.
        self._haste = Haste()
        self._slots = Slots(slots)
        self._fairness: Fairness[Channel, Lane] = Fairness()
        #: The destinations that have a call running.
        self._busy: set[Destination] = set()
        #: The channels to review in the next step.
        self._changed: dict[Channel, None] = {}
        #: The channels that wait for a timer, perhaps only to gather a fuller batch.
        self._gathering: dict[Channel, None] = {}
        self._timers: list[tuple[float, int, Channel]] = []
        self._numbers = count()
        #: The lanes that their destinations have turned away, until a time or the end of a call.
        self._parked: dict[Destination, dict[Lane, float]] = {}
        self._unpark_timers: list[tuple[float, int, Destination]] = []
        #: The destination that began the latest call, and when it and any other last began one.
        self._latest: Destination | None = None
        self._latest_at = -inf
        self._another_at = -inf

    def set_slot_count(self, slots: int) -> None:
        self._slots.cap = slots

    def review_later(self, channel: Channel) -> None:
        self._changed[channel] = None

    def due_at(self) -> float:
        """When `begin_attempts` has more to do, if nothing else happens."""
        due_at = self._timers[0][0] if self._timers else inf
        return min(due_at, self._unpark_timers[0][0]) if self._unpark_timers else due_at

    # Beginning attempts.

    def begin_attempts(
        self, attempts: list[Attempt], now: float, drain: Callable[[Channel, float], None]
    ) -> None:
        """Add them to `attempts`, so that an interrupt cannot keep the caller from them.

        `drain` moves to a channel's buffer what it has accepted without the lock.
        """
        while self._timers and self._timers[0][0] <= now:
            channel = heappop(self._timers)[-1]
            if channel.review_at <= now:
                channel.review_at = inf
                self._changed[channel] = None

        while self._unpark_timers and self._unpark_timers[0][0] <= now:
            self.unpark(heappop(self._unpark_timers)[-1])

        while True:
            for channel in self._changed:
                self._review(channel, now)
            self._changed.clear()
            if not self._fairness.ready or len(self._slots.running) >= self._slots.cap:
                return
            share = self._fairness.pick(now, partial(self._access_of, now))
            if share is None:
                return
            drain(share.owner, now)
            self._changed[share.owner] = None
            if attempt := self._begin(share, now):
                attempts.append(attempt)

    def _review(self, channel: Channel, now: float) -> None:
        lane, next_at = plan(channel, now, self._haste)
        self._fairness.set_ready(channel.share, lane, now)
        if lane is None:
            channel.ready_since = inf
        elif now < channel.ready_since:
            channel.ready_since = now
        if next_at < inf:
            self._gathering[channel] = None
            if next_at < channel.review_at:
                channel.review_at = next_at
                heappush(self._timers, (next_at, next(self._numbers), channel))
        elif self._gathering:
            self._gathering.pop(channel, None)

    def _access_of(self, now: float, lane: Lane) -> Access:
        destination = lane.destination
        pool = destination.pool_for(lane.rank, lane.pool)
        free_at = destination.free_at(lane.rank, pool, now)
        if free_at > now:
            self._park(lane, free_at)
            return "parked"
        if not self._slots.has_room_in(pool):
            return "none"
        if not destination.slots.running:
            return "all"
        another_at = self._another_at if destination is self._latest else self._latest_at
        if now - another_at < IN_USE_SECONDS:
            free_at = destination.may_exceed_at(self._slots.cap / 2)
            if free_at > now:
                self._park(lane, min(free_at, another_at + IN_USE_SECONDS))
                return "parked"

        idle_destinations = len(self._destinations) - len(self._busy)
        usable = min(
            self._slots.cap
            - len(self._slots.running)
            - min(idle_destinations, self._slots.cap // 2),
            destination.slots.cap - len(destination.slots.running),
        )
        if usable <= 0:
            return "none"
        if usable == 1 and destination.slots.cap >= FEWEST_SLOTS_TO_KEEP_ONE:
            channels = (share.owner for share in self._fairness.running)
            served = {channel.name for channel in channels if channel.destination is destination}
            if self._has_other_channels(destination, served):
                return "unserved"
        return "all"

    def _park(self, lane: Lane, until: float) -> None:
        lanes = self._parked.setdefault(lane.destination, {})
        if until < lanes.setdefault(lane, inf):
            lanes[lane] = until
            heappush(self._unpark_timers, (until, next(self._numbers), lane.destination))

    def unpark(self, destination: Destination) -> None:
        """Ask the destination again, because something about it has changed."""
        for lane in self._parked.pop(destination, ()):
            self._fairness.unpark(lane)

    def _begin(self, share: Share[Channel, Lane], now: float) -> Attempt | None:
        channel, lane = share.owner, share.group
        assert lane is not None
        destination = channel.destination
        suspects_fit = False
        if channel.retries.waiting or channel.throttles:
            # Another channel may have used the turn of a limiter that they share.
            if plan(channel, now, self._haste)[0] != lane:
                return None
            suspects_fit = (
                not destination.circuit.is_open
                and self._slots.has_room_in("suspect")
                and destination.slots.has_room_in("suspect")
            )
        attempt = begin_attempt(channel, choose_work(channel, now, self._haste, suspects_fit), now)
        if not attempt.messages:
            channel.remove_attempt(attempt)
            return None
        channel.ready_since = inf
        self._slots.take(attempt)
        self._busy.add(destination)
        if destination is not self._latest:
            self._latest = destination
            self._another_at = self._latest_at
        self._latest_at = now
        destination.call_started(attempt)
        self._fairness.call_started(share, now)
        return attempt

    # Ending them.

    def judge(self, attempt: Attempt, outcome: Outcome, now: float) -> list[Message]:
        """Apply the sending policy, and return the messages that are given up.

        The attempt stays open until `end_attempt`, so the caller can first put them elsewhere.
        """
        destination = attempt.channel.destination
        if not outcome.timed_out and attempt.channel.regular_lane in self._fairness.ready:
            destination.record_duration(attempt, now)
        was_failing, proven = destination.circuit.failed_calls > 0, destination.proven_channel
        given_up = judge(attempt, outcome, now, self._jitter())
        if was_failing != (destination.circuit.failed_calls > 0):
            self._review_the_proven(proven)
        return given_up

    def record_overdue(self, attempt: Attempt, now: float) -> None:
        record_overdue(attempt, now, self._jitter())
        self._changed[attempt.channel] = None
        self._review_the_proven(attempt.channel.destination.proven_channel)
        self.unpark(attempt.channel.destination)

    def _review_the_proven(self, channel: object) -> None:
        """It has a lane of its own while its destination's calls fail."""
        if isinstance(channel, Channel):
            self._changed[channel] = None

    def end_attempt(self, attempt: Attempt, now: float) -> None:
        channel = attempt.channel
        destination = channel.destination
        channel.remove_attempt(attempt)
        self._changed[channel] = None
        self._slots.free(attempt)
        destination.slots.free(attempt)
        if self._parked:
            self.unpark(destination)
        if not destination.slots.running:
            self._busy.discard(destination)
        self._fairness.call_ended(channel.share, attempt.started_at, now)

    # Ending waits early. Each takes the time of the latest acceptance.

    def end_linger(self, channel: Channel, accepted_until: float) -> None:
        if channel.flushed_until != accepted_until:
            channel.flushed_until = accepted_until
            self._changed[channel] = None

    def end_every_linger(self, accepted_until: float) -> None:
        if self._haste.flushed_until != accepted_until:
            self._haste.flushed_until = accepted_until
            self._review_the_gathering()

    def end_every_interval(self, accepted_until: float) -> None:
        if self._haste.awaited_until != accepted_until:
            self._haste.awaited_until = accepted_until
            self._review_the_gathering()

    def _review_the_gathering(self) -> None:
        self._changed |= self._gathering
        self._gathering.clear()

    def set_weight(self, channel: Channel, weight: float, now: float) -> None:
        self._fairness.set_ready(channel.share, None, now)
        channel.share.weight = weight
        self._changed[channel] = None

    # Closing.

    def begin_closing(self, channels: Collection[Channel]) -> None:
        self._haste.is_closing = True
        for destination in self._destinations:
            destination.begin_closing()
            self.unpark(destination)
        for channel in channels:
            channel.retry_at_once()
            self._changed[channel] = None

    def abandon(self, channels: Collection[Channel]) -> None:
        """Forget every call. The counts start afresh, since an interrupt may have spoiled them."""
        for channel in channels:
            channel.share = Share(channel, channel.share.weight)
            channel.ready_since = inf
        self._fairness = Fairness()
        self._slots.running.clear()
        self._busy.clear()
        self._parked.clear()
        for destination in self._destinations:
            destination.slots.running.clear()

    def reopen(self) -> None:
        """For a start after a close."""
        if self._haste.is_closing:
            self._haste.is_closing = False
            for destination in self._destinations:
                destination.forget_trouble()
