"""Messages that are given up, on their way to `on_failure`.

`on_failure` is a destination like any other, with slots of its own. Each message travels there as
the payload of a *letter*, which is another message. The letter takes the marks and counts the
attempts, so the original keeps the reason for which it was given up.
"""

from ..binding import HandlerBinding
from ..handler import NO_LIMIT, Outcome
from ..message import Message, explain_giving_up, history_of, total_size
from ..settings import DestinationSettings, RetryPolicy, SenderSettings
from ..stats import Series
from .channel import Attempt, Channel
from .destination import Destination
from .scheduler import Scheduler

#: The backlog may hold this many messages even when `max_pending` is smaller.
LEAST_BACKLOG = 100_000
MOST_ATTEMPTS = 5


class FailureBacklog:
    """Owns the letters, and the channels and the scheduler that take them to `on_failure`.

    A function gets all that wait, of any channel, in one call at a time. So it may simply append to
    a file. A handler gets batches as it always does.
    """

    def __init__(
        self, binding: HandlerBinding, settings: SenderSettings, is_function: bool
    ) -> None:
        self.binding = binding
        self._settings = settings
        self._is_function = is_function
        retry = RetryPolicy(
            max_attempts=MOST_ATTEMPTS,
            initial_delay=settings.retry.initial_delay,
            max_delay=settings.retry.max_delay,
        )
        defaults = DestinationSettings(
            max_concurrency=1 if is_function else settings.max_concurrency,
            requests_per_worker=NO_LIMIT,
            handler_timeout=settings.handler_timeout,
            retry=retry,
        )
        self.destination = Destination(binding.handler, defaults)
        self.scheduler = Scheduler(defaults.max_concurrency, [self.destination], lambda *_: False)
        #: Only those that have letters, by the name of the original channel.
        self._channels: dict[str | None, Channel] = {}
        self._count = 0
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._channels)

    @property
    def is_swamped(self) -> bool:
        """A slow `on_failure` must not let memory grow, so at some point admission stops."""
        return (
            self._count >= max(self._settings.max_pending, LEAST_BACKLOG)
            or self._bytes >= self._settings.max_total_bytes
        )

    def has_failed_for(self, seconds: float, since: float) -> bool:
        """Whether its calls have done nothing but fail for that long. A running one may succeed."""
        destination = self.destination
        length = destination.failed_at - max(since, destination.failing_since)
        return destination.circuit.failed_calls > 1 and length >= seconds

    def add(self, origin: Channel, messages: list[Message]) -> None:
        group = None if self._is_function else origin.name
        if group not in self._channels:
            series = Series(origin.series.label)  # Only its label is used, by the log.
            self._channels[group] = Channel(
                origin.name, self.binding, self.destination, series, self._settings
            )
        channel = self._channels[group]
        size = total_size(messages)
        channel.buffer.messages += map(_letter_for, messages)
        channel.buffer.bytes += size
        self._resize(channel, len(messages), size)
        self.scheduler.review_later(channel)

    def judge(
        self, attempt: Attempt, outcome: Outcome, now: float
    ) -> tuple[list[Message], list[Message]]:
        """Return the letters that `on_failure` has taken, and those that it never will."""
        not_taken = self.scheduler.judge(attempt, outcome, now)
        return outcome.sent, not_taken

    def end_attempt(self, attempt: Attempt, settled: list[Message], now: float) -> None:
        channel = attempt.channel
        self.scheduler.end_attempt(attempt, now)
        self._resize(channel, -len(settled), -total_size(settled))
        if not channel.pending:
            del self._channels[None if self._is_function else channel.name]

    def _resize(self, channel: Channel, count: int, size: int) -> None:
        channel.pending += count
        channel.pending_bytes += size
        self._count += count
        self._bytes += size

    def begin_closing(self) -> None:
        self.scheduler.begin_closing(self._channels.values())

    def abandon(self) -> list[tuple[Channel, list[Message]]]:
        """Let go of every letter."""
        left = []
        self.scheduler.abandon(self._channels.values())
        for channel in self._channels.values():
            in_flight, waiting = channel.all_messages()
            explain_giving_up(in_flight + waiting, "the sender closed first")
            left.append((channel, in_flight + waiting))
            channel.clear()
        self._channels = {}
        self._count = 0
        self._bytes = 0
        return left


def _letter_for(message: Message) -> Message:
    history = history_of(message)
    history.is_dead_letter = True
    history.verdict = history.retry_after = history.limiter = None
    return Message(message, message.channel, None, None, None, message._size, message._accepted_at)
