"""What a worker knows of one channel: when to look at it next, and how much to take."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf

from ..._core.binding import HandlerBinding
from ..._core.engine.destination import Destination
from ..._core.engine.fairness import Share
from ..._core.handler import MessageHandler
from ..._core.payload_types import PayloadType
from ..._core.runtime.wrapper import HandlerWrapper
from ..._core.stats import Series, Tally
from ..envelope import Envelope
from ..errors import QueueError

SHORTEST_POLL_SECONDS = 0.005
LONGEST_REDELIVERY_DELAY = 60.0
#: Leases grow past their usual size while a call would still take no longer than this.
QUICK_SECONDS = 0.025
#: The same, once the destination has taken this many messages in a row. One that throttles has said
#: so by then, before large batches are wasted on it.
BRISK_SECONDS = 0.25
PROVEN_AFTER_MESSAGES = 1500
#: After so long with no work, the next messages may be of a slower kind.
FORGET_SPEED_SECONDS = 1.0


class Advisor(ABC):
    """A second base class for a handler that knows more about its messages than the worker does."""

    @abstractmethod
    def tries_of(self, envelope: Envelope) -> int | None:
        """The message's own number of tries, if it has one."""

    @abstractmethod
    async def before_set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        """It may reword their `last_error`. After a QueueError it is called again."""


class ChannelPoller:
    """Owns one channel's polling interval, lease size and backoff.

    `usual` is the size of a lease, and `largest` that of one while the handler is quick.
    """

    def __init__(
        self,
        name: str,
        destination: Destination,
        series: Series,
        *,
        usual: int,
        largest: int,
        is_ordered: bool,
        type_of: Callable[[str], PayloadType | None],
    ) -> None:
        handler = destination.handler
        self.name = name
        self.destination = destination
        self.binding = HandlerBinding(handler, ordered=is_ordered, type_of=type_of)
        self.advisor = _advisor_in(handler)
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

        self.rests_until = -inf
        #: The part of `rests_until` that is for failures, and not for being empty.
        self.backs_off_until = -inf
        #: The session's: when it has set a timer for this channel.
        self.timer_at = -inf
        self.looked_in_vain_at = -inf
        self.found_work_at = -inf
        #: One lease at a time is enough to learn that the channel is still empty.
        self.is_looking = False
        self.has_backlog = False
        self._poll_seconds = SHORTEST_POLL_SECONDS

        self.lease_error: QueueError | None = None
        #: These two count failures in a row.
        self.failed_leases = 0
        self.deferred_calls = 0
        #: The ids of the messages that were refused since the last delivery, up to a dozen or so.
        self.refused: set[str] = set()
        self._deferring_since = -inf
        self._all_back_by = -inf

    @property
    def per_key(self) -> int | None:
        """The most messages of one key in a lease, or None if their order does not matter."""
        if not self.is_ordered:
            return None
        # A probe tries as many keys as it can, since the destination may defer only some of them.
        return 1 if self._takes_one_per_key or self.deferred_calls else self._largest

    def tries_of(self, envelope: Envelope) -> int | None:
        return self.advisor.tries_of(envelope) if self.advisor else None

    def is_ready(self, now: float) -> bool:
        started = self.share.running_since
        if self.deferred_calls and started and started[-1] >= self.backs_off_until:
            return False  # One call at a time finds out whether the destination is back.
        return now >= self.rests_until and (self.has_backlog or not self.is_looking)

    def record_lease(self, count: int, asked: int, now: float, longest_poll: float) -> None:
        """An empty channel is polled with exponential backoff."""
        self.is_looking = False
        self.has_backlog = count >= asked
        if count:
            self._poll_seconds = SHORTEST_POLL_SECONDS
            self.found_work_at = now
        else:
            if now > self.found_work_at + FORGET_SPEED_SECONDS:
                self.forget_speed()
            self._rest(self._poll_seconds, now)
            self._poll_seconds = min(2 * self._poll_seconds, longest_poll)

    def is_idle(self, now: float) -> bool:
        """Whether it rests only because it was empty."""
        return self.backs_off_until <= now < self.rests_until and not self.is_looking

    def expect_work(self) -> None:
        """End a rest that was only for being empty."""
        self.rests_until = self.backs_off_until
        self._poll_seconds = SHORTEST_POLL_SECONDS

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

    def redelivery_delay(self, now: float) -> float:
        """For deferred messages: twice the outage so far, and at most a minute."""
        if now > self._all_back_by + 1:
            self._deferring_since = now
        seconds = min(2 * (now - self._deferring_since), LONGEST_REDELIVERY_DELAY)
        self._all_back_by = now + seconds
        return seconds

    def back_off(self, seconds: float, now: float) -> None:
        self.backs_off_until = max(self.backs_off_until, now + seconds)
        self._rest(seconds, now)

    def _rest(self, seconds: float, now: float) -> None:
        self.rests_until = max(self.rests_until, now + seconds)
        self.has_backlog = False


def _advisor_in(handler: MessageHandler) -> Advisor | None:
    while isinstance(handler, HandlerWrapper):
        handler = handler.inner
    return handler if isinstance(handler, Advisor) else None
