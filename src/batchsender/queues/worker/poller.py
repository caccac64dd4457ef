"""What a worker knows of one channel: when to look at it next, and how much to take."""

from math import inf
from typing import Protocol, runtime_checkable

from ..._core.binding import HandlerBinding
from ..._core.engine.fairness import Share
from ..._core.stats import Series, Tally
from ..envelope import Envelope
from ..errors import QueueError

SHORTEST_POLL = 0.005
LONGEST_STAY_AWAY = 60.0


@runtime_checkable
class Advisor(Protocol):
    """A handler that knows more about its messages than the worker does, as that of jobs does."""

    def tries_of(self, envelope: Envelope) -> int | None: ...

    async def before_set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        """It may reword their `last_error`. After a QueueError it is called again."""


class ChannelPoller:
    def __init__(
        self, name: str, binding: HandlerBinding, series: Series, sizes: tuple[int, int]
    ) -> None:
        """`sizes` are those of a usual lease, and of one while the handler is very quick."""
        self.name = name
        self.binding = binding
        self.series = series
        self.tally = Tally()
        self.tallies = (self.tally, series.tally)
        self.share = Share(self)
        self.advisor = binding.handler if isinstance(binding.handler, Advisor) else None
        self.has_several_destinations = getattr(binding.handler, "has_several_destinations", False)
        self._deferring_since = self._all_back_by = -inf
        # A handler of one message still gets several from one lease, while it is very quick.
        self.is_one_by_one = binding.batch_size == 1
        self.usual, self._largest = (
            n if self.is_one_by_one else min(n, binding.batch_size) for n in sizes
        )
        self.most = self.usual
        self.count = 1 if self.is_one_by_one else self.most  # to ask for in the next lease
        self.rests_until = self.timer_at = self.looked_in_vain_at = self.found_work_at = -inf
        self.is_looking = False  # one lease at a time is enough to learn that it is still empty
        self.has_backlog = False
        self.failed_leases = self.deferred_calls = 0  # in a row
        self.lease_error: QueueError | None = None
        self.backs_off_until = -inf  # for either of those, and not for being empty
        self._poll_seconds = SHORTEST_POLL

    def tries_of(self, envelope: Envelope) -> int | None:
        return self.advisor.tries_of(envelope) if self.advisor else None

    def is_ready(self, now: float) -> bool:
        started = self.share.running_since
        if self.deferred_calls and started and started[-1] >= self.backs_off_until:
            return False  # one call at a time finds out whether the destination is back
        return now >= self.rests_until and (self.has_backlog or not self.is_looking)

    def found(self, count: int, asked: int, now: float, longest_poll: float) -> None:
        self.is_looking, self.has_backlog = False, count >= asked
        if count:
            self._poll_seconds, self.found_work_at = SHORTEST_POLL, now
        else:
            self._rest(self._poll_seconds, now)
            self._poll_seconds = min(2 * self._poll_seconds, longest_poll)

    def used(self, count: int, leased: int) -> None:
        """What is leased and cannot start goes back, so ask for less until it all can."""
        self.count = max(1, count) if count < leased else min(2 * self.count, self.most)

    def note_speed(self, count: int, is_quick: bool) -> None:
        """Only a full call says that a larger one would be quick too."""
        if not is_quick:
            self.most = self.usual
            self.count = min(self.count, self.most)
        elif count >= self.most:
            self.most = min(2 * self.most, self._largest)

    def stay_away(self, now: float) -> float:
        """For deferred messages: twice as long as some have been failing, to come ever less."""
        if now > self._all_back_by + 1:
            self._deferring_since = now
        seconds = min(2 * (now - self._deferring_since), LONGEST_STAY_AWAY)
        self._all_back_by = now + seconds
        return seconds

    def back_off(self, seconds: float, now: float) -> None:
        self.backs_off_until = max(self.backs_off_until, now + seconds)
        self._rest(seconds, now)

    def _rest(self, seconds: float, now: float) -> None:
        self.rests_until, self.has_backlog = max(self.rests_until, now + seconds), False
