"""Ends the waits that might otherwise never end, because all that they wait for keeps failing."""

from collections.abc import Callable, Iterable
from itertools import chain
from math import inf

from .channel import Attempt, Channel
from .completion import Wake, Watch
from .failures import FailureBacklog
from .registry import ChannelRegistry

#: A wait is checked this many times within its patience.
CHECKS = 20


class Stalls:
    """Owns a clock for each impatient watch. It runs while all that the watch awaits is failing.

    The channels are looked at from time to time, so that sending itself costs nothing more.
    """

    def __init__(
        self,
        registry: ChannelRegistry,
        failures: FailureBacklog | None,
        wake_later: Callable[[Wake], None],
    ) -> None:
        self._registry = registry
        self._failures = failures
        self._wake_later = wake_later
        #: When each clock started, or infinity while it stands.
        self.clocks: dict[Watch, float] = {}
        self._check_at = inf

    def add(self, watch: Watch, now: float) -> None:
        if watch.patience < inf and not watch.is_met:
            earlier = self._check_at if self.clocks else inf
            self._check_at = min(earlier, now + _interval_of(watch))
            self.clocks[watch] = inf

    def remove(self, watch: Watch) -> None:
        self.clocks.pop(watch, None)

    def check(self, now: float) -> float:
        """End the watches that have stalled, and return when to check again."""
        if now >= self._check_at:
            for watch in list(self.clocks):
                if watch.is_met:
                    del self.clocks[watch]
                elif channels := self._stalled_channels(watch, now):
                    watch.stall = self._explain(channels, watch.patience)
                    self._wake_later(watch.wake)
                    del self.clocks[watch]
            self._check_at = now + min(map(_interval_of, self.clocks), default=inf)
        return self._check_at

    def _stalled_channels(self, watch: Watch, now: float) -> list[Channel]:
        destinations = list(self._registry.destinations.values())
        channels: Iterable[Channel] = self._registry.busy
        if self._failures is not None:
            destinations.append(self._failures.destination)
            channels = chain(channels, self._failures.channels)
        calls = [call for each in destinations for call in each.slots.running]
        only_hung_calls = bool(calls) and all(call.is_overdue for call in calls)

        awaited = []
        for channel in channels:
            if _is_awaited(channel, watch):
                if not _is_failing(channel, watch, only_hung_calls, now):
                    self.clocks[watch] = inf
                    return []
                awaited.append(channel)
        if not awaited:
            return []

        if watch.until == inf:
            delivered_at = max(each.delivered_at for each in destinations)
        else:  # Later messages on other channels are no progress for a flush.
            delivered_at = max(each.evidence.delivered_at for each in awaited)
        self.clocks[watch] = max(min(self.clocks[watch], now), delivered_at)
        deadline = self.clocks[watch] + watch.patience
        if now < deadline or any(_may_yet_succeed(each, deadline, now) for each in awaited):
            return []
        return awaited

    def _explain(self, channels: list[Channel], seconds: float) -> str:
        first = channels[0]
        destination = first.destination
        is_on_failure = self._failures is not None and destination is self._failures.destination
        where = "on_failure" if is_on_failure else f"channel {first.name!r}"
        reason = first.condition.last_error or destination.last_error or "no call gets through"
        return (
            f"{sum(each.pending for each in channels):,} message(s) have been failing for "
            f"{seconds:g} s with none delivered; close the sender to have them handed back, or "
            f"pass timeout=math.inf to wait for ever ({where} says: {reason})"
        )


def _interval_of(watch: Watch) -> float:
    return min(max(watch.patience / CHECKS, 0.01), 1.0)


def _is_awaited(channel: Channel, watch: Watch) -> bool:
    if not channel.pending or watch.until == inf:
        return channel.pending > 0
    # The oldest time is infinite while a spool has all of the channel's messages on disk.
    return not watch.until < channel.oldest_accepted_at() < inf


def _is_failing(channel: Channel, watch: Watch, only_hung_calls: bool, now: float) -> bool:
    """Whether all of its messages have failed or been delayed, or wait behind one that has."""
    destination, evidence = channel.destination, channel.evidence
    if _calls_in_time(channel, now) and not evidence.is_fruitless:
        return False
    if evidence.circuit.is_open or destination.circuit.is_open or destination.paused_until > now:
        return True
    if destination.willing_at() > now and not evidence.is_fruitless:
        return False  # It only waits for a rate limit.
    untried = channel.buffer.oldest_sendable()
    if untried is not None and untried._accepted_at <= watch.until:
        return only_hung_calls and channel.ready_since <= now
    return True


def _calls_in_time(channel: Channel, now: float) -> list[Attempt]:
    began_after = now - channel.destination.settings.handler_timeout
    return [attempt for attempt in channel.attempts if attempt.started_at > began_after]


def _may_yet_succeed(channel: Channel, deadline: float, now: float) -> bool:
    """A slow retry gets time to answer, unless the destination is known to hang."""
    return not channel.destination.has_timed_out and any(
        attempt.started_at < deadline for attempt in _calls_in_time(channel, now)
    )
