"""Decides what to log: trouble when it starts, at intervals while it lasts, and when it ends."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from .message import Message
from .stats import Series

INTERVAL_SECONDS = 30.0


class Topic(NamedTuple):
    level: int
    text: str


FAILING = Topic(logging.WARNING, "channel %r: %d failed attempt(s) to send a message: %s")
GIVEN_UP = Topic(logging.WARNING, "channel %r: gave %d message(s) up to on_failure: %s")
LOST = Topic(logging.ERROR, "channel %r: gave up %d message(s), and there is no on_failure: %s")
NOT_TAKEN = Topic(logging.ERROR, "channel %r: on_failure did not take %d message(s): %s")
KEPT = Topic(logging.ERROR, "channel %r: gave up %d message(s), which the spool keeps: %s")
LEFT_BEHIND = Topic(logging.WARNING, "channel %r: %d message(s) wait in the spool for a start: %s")
MISSING = Topic(logging.ERROR, "channel %r: %d message(s) are missing from the spool: %s")
RECOVERED = Topic(logging.WARNING, "channel %r: sending again, with nothing left to retry")


class Subject(Protocol):
    name: str
    series: Series


class Line(NamedTuple):
    topic: Topic
    args: tuple[object, ...]
    error: BaseException | None = None


@dataclass(slots=True)
class _Unlogged:
    name: str
    count: int
    reason: str | None
    error: BaseException | None


class LogThrottle:
    """Counts by metric label, so a million channel names cannot make a million lines."""

    def __init__(self) -> None:
        self._unlogged: dict[tuple[Topic, str], _Unlogged] = {}
        self._quiet_until: dict[tuple[Topic, str], float] = {}
        self._failing: dict[str, str] = {}  # label: the channel that was logged as failing
        self._lines: list[Line] = []

    def note(
        self,
        topic: Topic,
        channel: Subject,
        messages: list[Message],
        error: BaseException | None = None,
    ) -> None:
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
        self._unlogged[key] = _Unlogged(channel.name, earlier + count, reason, error)

    def recovered(self, channel: Subject) -> None:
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
        lines, self._lines = self._lines, []
        for key in list(self._unlogged):
            if everything or self._quiet_until.get(key, -inf) <= now:
                (topic, label), note = key, self._unlogged.pop(key)
                self._quiet_until[key] = now + INTERVAL_SECONDS
                is_repeat = topic is FAILING and label in self._failing
                if topic is FAILING:
                    self._failing[label] = note.name
                args = (note.name, note.count, note.reason)
                lines.append(Line(topic, args, None if is_repeat else note.error))
        return lines


def write(logger: logging.Logger, lines: list[Line]) -> None:
    for (level, text), args, error in lines:
        log_safely(logger, level, text, *args, error=error)


def log_safely(
    logger: logging.Logger, level: int, text: str, *args: object, error: BaseException | None = None
) -> None:
    with suppress(Exception):  # a broken log handler must not stop the work
        logger.log(level, text, *args, exc_info=error)
