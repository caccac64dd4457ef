"""Rate limiting for logs: a problem is logged when it starts, at intervals, and when it ends.

`LogThrottle` only decides on the lines. `write` logs them later, outside the sender's lock, since a
log handler is user code.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from .message import Message, without_frames
from .stats import Series

#: The least time between two lines with the same topic and label.
INTERVAL_SECONDS = 30.0


class Topic(NamedTuple):
    """A kind of log line. Most texts take a channel's name, a count and a reason."""

    level: int
    text: str


FAILING = Topic(logging.WARNING, "channel %r: %d failed attempt(s) to send a message: %s")
OVERDUE = Topic(
    logging.WARNING, "channel %r: %d call(s) hold their slots: %s; give its client a timeout"
)
GIVEN_UP = Topic(logging.WARNING, "channel %r: gave %d message(s) up to on_failure: %s")
LOST = Topic(logging.ERROR, "channel %r: gave up %d message(s), and there is no on_failure: %s")
NOT_TAKEN_YET = Topic(
    logging.WARNING, "channel %r: %d failed attempt(s) to pass a message to on_failure: %s"
)
NOT_TAKEN = Topic(logging.ERROR, "channel %r: on_failure did not take %d message(s): %s")
KEPT = Topic(logging.ERROR, "channel %r: gave up %d message(s), which the spool keeps: %s")
LEFT_BEHIND = Topic(logging.WARNING, "channel %r: %d message(s) wait in the spool for a start: %s")
MISSING = Topic(logging.ERROR, "channel %r: %d message(s) are missing from the spool: %s")
RECOVERED = Topic(logging.WARNING, "channel %r: sending again, with nothing left to retry")


class Subject(Protocol):
    """What a line is about, which is usually a channel."""

    name: str
    series: Series


class Line(NamedTuple):
    """A line that is ready to be logged. With `error`, it gets a traceback."""

    topic: Topic
    args: tuple[object, ...]
    error: BaseException | None = None


@dataclass(slots=True)
class _Unlogged:
    """The total since the last line, with the latest channel name, reason and error."""

    name: str
    count: int
    reason: str | None
    error: BaseException | None


class LogThrottle:
    """Owns the unlogged counts. A sender uses it under its lock, a worker on its loop.

    It counts by metric label, so a million channel names cannot make a million lines.
    """

    def __init__(self) -> None:
        self._unlogged: dict[tuple[Topic, str], _Unlogged] = {}
        self._quiet_until: dict[tuple[Topic, str], float] = {}
        #: By label, the name of the channel that was last logged as failing.
        self._failing: dict[str, str] = {}
        self._lines: list[Line] = []

    def note(
        self,
        topic: Topic,
        channel: Subject,
        messages: list[Message],
        error: BaseException | None = None,
    ) -> None:
        """Count the messages, with the first one's last error as the reason."""
        self.count(topic, channel, len(messages), messages[0].last_error, error)

    def count(
        self,
        topic: Topic,
        channel: Subject,
        count: int,
        reason: str | None,
        error: BaseException | None = None,
    ) -> None:
        key = (topic, channel.series.label)
        earlier = self._unlogged[key].count if key in self._unlogged else 0
        reason = reason and without_frames(reason)  # The attempt's own line has the traceback.
        self._unlogged[key] = _Unlogged(channel.name, earlier + count, reason, error)

    def recovered(self, channel: Subject) -> None:
        """Drop the channel's unlogged failures. Log the recovery only if a failure was logged."""
        label = channel.series.label
        unlogged = self._unlogged.get((FAILING, label))
        if unlogged and unlogged.name == channel.name:
            del self._unlogged[FAILING, label]
        if self._failing.get(label) == channel.name:
            del self._failing[label]
            self._lines.append(Line(RECOVERED, (channel.name,)))

    @property
    def is_quiet(self) -> bool:
        return not (self._unlogged or self._lines)

    @property
    def has_trouble(self) -> bool:
        return bool(self._failing or self._unlogged)

    def due_at(self) -> float:
        return min((self._quiet_until.get(key, -inf) for key in self._unlogged), default=inf)

    def take_lines(self, now: float, *, everything: bool = False) -> list[Line]:
        """Take the lines that are due or, with `everything`, all of them."""
        lines = self._lines
        self._lines = []
        for key in list(self._unlogged):
            if everything or self._quiet_until.get(key, -inf) <= now:
                topic, label = key
                unlogged = self._unlogged.pop(key)
                self._quiet_until[key] = now + INTERVAL_SECONDS
                is_repeat = topic is FAILING and label in self._failing
                if topic is FAILING:
                    self._failing[label] = unlogged.name
                args = (unlogged.name, unlogged.count, unlogged.reason)
                # Only the first line of an outage gets a traceback.
                lines.append(Line(topic, args, None if is_repeat else unlogged.error))
        return lines


def write(logger: logging.Logger, lines: list[Line]) -> None:
    for (level, text), args, error in lines:
        log_safely(logger, level, text, *args, error=error)


def log_safely(
    logger: logging.Logger,
    level: int,
    text: str,
    *args: object,
    error: BaseException | None = None,
    extra: dict[str, object] | None = None,
) -> None:
    with suppress(Exception):  # A broken log handler must not stop the work.
        if not (logger.disabled and level >= logging.ERROR):
            logger.log(level, text, *args, exc_info=error, extra=extra)
        elif level > logger.manager.disable and level >= logger.getEffectiveLevel():
            # By default `dictConfig` disables every logger that it does not name. Few programs
            # mean by that to hide the loss of their messages.
            logger.callHandlers(
                logger.makeRecord(logger.name, level, __file__, 0, text, args, None)
            )
