"""What a worker knows of one channel: when to look at it next, and how much to take."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf

from ..._core.binding import HandlerBinding
from ..._core.engine.destination import Destination
from ..._core.engine.fairness import Share
from ..._core.payload_types import PayloadType
from ..._core.stats import Series, Tally
from ..envelope import Envelope
from ..errors import QueueError
from ..queue import Queue
from . import topics
from .advice import Advisor, innermost
from .context import WorkerContext
from .outage import Breaker
from .settings import LONGEST_LEASE

SHORTEST_POLL_SECONDS = 0.005
#: On a service with no glance, a channel is idle once so many polls in a row have found nothing.
POLLS_BEFORE_IDLE = 15
LONGEST_BACKOFF_SECONDS = 5.0
LONGEST_REDELIVERY_DELAY = 60.0
#: Leases grow past their usual size while a call would still take no longer than this.
QUICK_SECONDS = 0.025
#: The same, once the destination has taken this many messages in a row. One that throttles has said
#: so by then, before large batches are wasted on it.
BRISK_SECONDS = 0.25
PROVEN_AFTER_MESSAGES = 1500
#: After so long with no work, the next messages may be of a slower kind.
FORGET_SPEED_SECONDS = 1.0
#: In an outage a lease takes so many, to choose a probe from.
PROBE_CHOICE = 1000
#: After the loop was blocked, leases are up to so many times longer, for so long.
MOST_LENGTHENING = 20
LENGTHEN_FOR_SECONDS = 3600.0


class ChannelPoller:
    """Owns one channel's polling interval, lease size, backoff and circuit breakers.

    `usual` is the size of a lease, and `largest` that of one while the handler is quick.
    """

    def __init__(
        self,
        context: WorkerContext,
        name: str,
        destination: Destination,
        series: Series,
        *,
        usual: int,
        largest: int,
        is_ordered: bool,
        is_catch_all: bool,
        type_of: Callable[[str], PayloadType | None],
    ) -> None:
        handler = destination.handler
        self.name = name
        self.destination = destination
        self.binding = HandlerBinding(handler, ordered=is_ordered, type_of=type_of)
        self._context = context
        inner = innermost(handler)
        self.advisor = inner if isinstance(inner, Advisor) else None
        #: A queue only moves a job, and a handler that was given this channel is meant to have it.
        self.leaves_jobs_alone = is_catch_all and not isinstance(inner, Advisor | Queue)
        #: For the channel's own rests. A message's retries may wait far longer.
        longest = min(destination.policy.max_delay, LONGEST_BACKOFF_SECONDS)
        self.backoff = replace(destination.policy, max_delay=longest)
        self.series = series
        self.tally = Tally()
        self.tallies = (self.tally, series.tally)
        self.share: Share[ChannelPoller, Destination] = Share(self)

        # A handler of one message still gets several from one lease, while it is very quick.
        self.is_one_by_one = handler.max_batch_messages == 1 and not destination.has_a_rate_limit
        limit = inf if self.is_one_by_one else destination.batch_size.messages
        self.usual = int(min(usual, limit))
        self._largest = int(min(largest, limit))
        self.is_ordered = is_ordered
        self._takes_one_per_key = self.is_one_by_one or handler.ordering == "one_per_key"
        #: The current ceiling of a lease, and how many to ask for in the next one.
        self.most = self.usual
        self.count = 1 if self.is_one_by_one else self.most
        self._delivered_in_a_row = 0
        #: Until then, messages that have failed go in small batches, since one may fail them all.
        self.fails_whole_batches_until = -inf
        self._long_lease = 0.0
        self._long_lease_until = -inf

        self.rests_until = -inf
        #: The part of `rests_until` that is for failures, and not for being empty.
        self.backs_off_until = -inf
        #: The session's: when it has set a timer for this channel.
        self.timer_at = -inf
        self.looked_in_vain_at = -inf
        self.empty_lease_seconds = 0.02  # A guess, until it is known.
        self.found_work_at = -inf
        #: One lease at a time is enough to learn that the channel is still empty.
        self.is_looking = False
        self.has_backlog = False
        #: It is left to the IdleWatcher.
        self.is_idle = False
        self._empty_polls = POLLS_BEFORE_IDLE

        self.lease_error: QueueError | None = None
        #: These two count failures in a row.
        self.failed_leases = 0
        self.deferred_calls = 0
        #: Whether anything has been handled since the last uncertain error, such as HTTP 500.
        self.has_worked_since_a_doubt = False
        #: The ids of the messages that were refused since the last delivery, up to a dozen or so.
        self.refused: set[str] = set()
        #: The ids of the latest messages that this worker has given a last chance.
        self.last_chances: deque[str] = deque(maxlen=100)
        #: By the kind of message. None stands for the whole channel.
        self._breakers: dict[str | None, Breaker] = {}
        self.open_breakers: dict[str | None, Breaker] = {}
        self._deferred_at = inf  # The first of `deferred_calls`.
        self._deferring_since = -inf
        self._all_back_by = -inf

    @property
    def per_key(self) -> int | None:
        """The most messages of one key in a lease, or None if their order does not matter."""
        if not self.is_ordered:
            return None
        # A probe tries as many keys as it can, since the destination may defer only some of them.
        return 1 if self._takes_one_per_key or self.is_paused else self._largest

    @property
    def is_paused(self) -> bool:
        return bool(self.deferred_calls or self.open_breakers)

    @property
    def paused_since(self) -> float:
        """Infinity if it is not paused."""
        opened = [breaker.opened_at for breaker in self.open_breakers.values()]
        return min([*opened, self._deferred_at if self.deferred_calls else inf])

    @property
    def has_breakers(self) -> bool:
        return bool(self._breakers)

    @property
    def next_count(self) -> int:
        if None in self.open_breakers:
            return min(PROBE_CHOICE, self._context.queue.max_batch_messages)
        return self.count

    def lease_seconds(self, now: float) -> float:
        return self._long_lease if now < self._long_lease_until else self._context.settings.lease

    def lengthen_leases(self, seconds: float, now: float) -> None:
        longest = min(MOST_LENGTHENING * self._context.settings.lease, LONGEST_LEASE)
        self._long_lease = min(max(seconds, self.lease_seconds(now)), longest)
        self._long_lease_until = now + LENGTHEN_FOR_SECONDS

    @property
    def ready_at(self) -> float:
        started = self.share.running_since
        if self.deferred_calls and started and started[-1] >= self.backs_off_until:
            # One call finds out whether the destination is back. A long one may be a healthy one.
            return max(self.rests_until, started[-1] + self.backoff.max_delay)
        return self.rests_until

    def is_ready(self, now: float) -> bool:
        is_resting = self.is_idle or now < self.ready_at
        return not is_resting and (self.has_backlog or not self.is_looking)

    def record_lease(self, count: int, asked: int, now: float) -> None:
        """A channel that has just run empty is polled with exponential backoff, and then idles."""
        self.is_looking = False
        self.has_backlog = count >= asked
        if count:
            self._empty_polls = 0
            self.found_work_at = now
            self.is_idle = False
            return
        queue = self._context.queue
        seconds = SHORTEST_POLL_SECONDS * 2 ** min(self._empty_polls, POLLS_BEFORE_IDLE)
        self._empty_polls += 1
        self._forget_speed_if_quiet(now)
        if seconds > (queue.glance_seconds or inf) or self._empty_polls > POLLS_BEFORE_IDLE:
            self.is_idle = True
        else:
            self._rest(min(seconds, queue.poll_seconds), now)

    def expect_work(self, now: float) -> None:
        """End a rest that was only for being empty."""
        self.is_idle = False
        self.rests_until = self.backs_off_until
        self._forget_speed_if_quiet(now)

    def _forget_speed_if_quiet(self, now: float) -> None:
        if now > self.found_work_at + FORGET_SPEED_SECONDS:
            self.forget_speed()

    def record_use(self, count: int, leased: int) -> None:
        """What is leased and cannot start goes back, so ask for less until all of it can."""
        self.count = max(1, count) if count < leased else min(2 * self.count, self.most)

    def record_speed(self, count: int, seconds: float) -> None:
        """For a call that delivered everything. Aim at calls that stay short.

        It assumes the worst, which is that a call's time grows in proportion to its messages.
        """
        self._delivered_in_a_row += count
        target = QUICK_SECONDS
        if self._delivered_in_a_row >= PROVEN_AFTER_MESSAGES and not self.is_one_by_one:
            target = BRISK_SECONDS
        target = min(target, self.destination.settings.handler_timeout / 10)
        if seconds > target or count >= self.most:  # A short call that was not full says nothing.
            fitting = min(count * target / max(seconds, 1e-6), 4 * self.most, self._largest)
            self._limit_to(max(self.usual, int(fitting)))

    def forget_speed(self) -> None:
        self._delivered_in_a_row = 0
        self._limit_to(self.usual)

    def _limit_to(self, most: int) -> None:
        self.most = most
        self.count = min(self.count, most)

    def record_successes(self, kinds: Iterable[str | None], began_at: float, now: float) -> None:
        for kind in kinds:
            if kind in self._breakers and self._breakers[kind].record_success(began_at, now):
                del self.open_breakers[kind]
                self.rests_until = self.backs_off_until = -inf
                self._context.log.count(topics.RESUMED, self, 1, f"{_name_of(kind)} works again")

    def record_failure(self, kind: str | None, batch: list[Envelope], why: str, now: float) -> None:
        """For a call that delivered nothing, and did not say who is to blame."""
        if kind not in self._breakers:
            self._breakers[kind] = Breaker(self.backoff, self._context.jitter)
        if self._breakers[kind].record_failure(batch, now):
            self.open_breakers[kind] = self._breakers[kind]
            reason = f"{_name_of(kind)} gets only probes until one succeeds; last error: {why}"
            self._context.log.count(topics.PAUSED, self, 1, reason)

    def redelivery_delay(self, now: float) -> float:
        """For deferred messages: twice the outage so far, and at most a minute."""
        if now > self._all_back_by + 1:
            self._deferring_since = now
        seconds = min(2 * (now - self._deferring_since), LONGEST_REDELIVERY_DELAY)
        self._all_back_by = now + seconds
        return seconds

    def record_deferral(self) -> None:
        """A handler with several destinations may still be able to deliver to the others."""
        if not self.destination.handler.has_several_destinations:
            if not self.deferred_calls:
                self._deferred_at = self._context.clock()
            self.deferred_calls = self.back_off_again(self.deferred_calls)

    def back_off_again(self, failures: int) -> int:
        """Rest the channel, and return the new count. Tasks that fail together count once."""
        now = self._context.clock()
        failures += now >= self.backs_off_until
        self.back_off(self.delay(failures), now)
        return failures

    def delay(self, failures: int) -> float:
        return self.backoff.delay(max(1, failures), self._context.jitter())

    def back_off(self, seconds: float, now: float) -> None:
        self.backs_off_until = max(self.backs_off_until, now + seconds)
        self._rest(seconds, now)

    def _rest(self, seconds: float, now: float) -> None:
        self.rests_until = max(self.rests_until, now + seconds)
        self.has_backlog = False


def _name_of(kind: str | None) -> str:
    return "its handler" if kind is None else f"job {kind!r}"
