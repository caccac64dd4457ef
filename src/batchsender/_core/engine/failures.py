"""Messages that are given up, on their way to `on_failure`.

`on_failure` is a destination like any other, with slots of its own. Each message travels there as
the payload of a *letter*, which is another message. The letter takes the marks and counts the
attempts, so the original keeps the reason for which it was given up.
"""

from collections.abc import Collection
from dataclasses import replace

from ..binding import HandlerBinding
from ..codec import is_built_in
from ..handler import NO_LIMIT, Outcome
from ..message import Message, explain_giving_up, history_of, total_size
from ..settings import DestinationSettings, SenderSettings
from ..stats import Series
from .channel import Attempt, Channel
from .destination import Destination
from .scheduler import Scheduler

#: The backlog may hold this many messages even when `max_pending` is smaller.
LEAST_BACKLOG = 100_000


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
        # A letter has nowhere else to go, so the limits that give up good messages do not apply.
        retry = replace(settings.retry, max_attempts=None, max_age=None)
        defaults = DestinationSettings(
            max_concurrency=settings.max_concurrency,
            requests_per_worker=NO_LIMIT,
            handler_timeout=settings.handler_timeout,
            retry=retry,
        )
        self.destination = Destination(binding.handler, defaults)
        self.scheduler = Scheduler(defaults.max_concurrency, [self.destination], lambda *_: False)
        #: Only those that have letters, by the name of the original channel.
        self._channels: dict[str | None, Channel] = {}
        self.count = 0
        self.bytes = 0

    def __bool__(self) -> bool:
        return bool(self._channels)

    @property
    def channels(self) -> Collection[Channel]:
        return self._channels.values()

    @property
    def is_swamped(self) -> bool:
        """A slow `on_failure` must not let memory grow, so at some point admission stops."""
        return (
            self.count >= max(self._settings.max_pending, LEAST_BACKLOG)
            or self.bytes >= self._settings.max_total_bytes
        )

    def add(self, origin: Channel, messages: list[Message]) -> None:
        group = None if self._is_function else origin.name
        if group not in self._channels:
            series = Series(origin.series.label)  # Only its label is used, by the log.
            self._channels[group] = Channel(
                origin.name, self.binding, self.destination, series, self._settings
            )
        channel = self._channels[group]
        size = total_size(messages)
        codec = origin.binding.handler.codec
        has_custom_encoding = codec is not None and not is_built_in(codec)
        channel.buffer.messages += [_letter_for(each, has_custom_encoding) for each in messages]
        channel.buffer.bytes += size
        self._resize(channel, len(messages), size)
        self.scheduler.review_later(channel)

    def begin_attempts(self, attempts: list[Attempt], now: float) -> None:
        if self._is_function:  # One call at a time, but a thread that hangs must not end all calls.
            overdue = sum(call.is_overdue for call in self.destination.slots.running)
            self.scheduler.set_slot_count(1 + overdue)
        self.scheduler.begin_attempts(attempts, now, lambda channel, now: None)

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
        self.count += count
        self.bytes += size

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
        self.count = 0
        self.bytes = 0
        return left


def _letter_for(message: Message, has_custom_encoding: bool) -> Message:
    history = message._history or history_of(message)  # All that share one become letters.
    history.is_dead_letter = True
    history.has_custom_encoding = has_custom_encoding
    history.verdict = history.retry_after = history.limiter = None
    return Message(message, message.channel, None, None, None, message._size, message._accepted_at)
