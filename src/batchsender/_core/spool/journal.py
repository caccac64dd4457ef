"""What the writer has yet to do to the file, and the parts of the core that add to it."""

from collections.abc import Callable
from typing import Any, cast

from .. import log_throttle
from ..engine.channel import Channel
from ..engine.completion import Completions, Wake
from ..engine.failures import FailureBacklog
from ..engine.put_waiters import PutRequest
from ..errors import SpoolError
from ..message import Message
from .binding import SpooledMessage

Note = tuple[SpooledMessage, int, str | None]  # with its attempts and its last error


class Changes:
    def __init__(self) -> None:
        self.accepted: list[SpooledMessage] = []
        self.gone: list[SpooledMessage] = []  # sent, or withdrawn
        self.given_up: list[Note] = []
        self.left_behind: list[Note] = []  # failing when the sender closed
        self.requests: list[PutRequest] = []  # of puts that wait for their commit

    def __bool__(self) -> bool:
        return any(self._lists())

    def take_from(self, other: "Changes") -> None:
        for ours, theirs in zip(self._lists(), other._lists(), strict=True):
            ours += theirs
            theirs.clear()

    def _lists(self) -> list[list[Any]]:
        return [self.accepted, self.gone, self.given_up, self.left_behind, self.requests]


class Journal(Changes):
    """Changed only under the lock."""

    #: Calls the writer, and says whether someone waits for it.
    ring: Callable[[bool], None]
    trouble: SpoolError | None = None  # why the last commit failed
    file_bytes = unwritten_bytes = 0


def spooled(messages: list[Message]) -> list[SpooledMessage]:
    return cast("list[SpooledMessage]", messages)


def notes_on(messages: list[Message]) -> list[Note]:
    """Taken at once, since on_failure may mark the messages again."""
    return [(each, each.retry_count + 1, each.last_error) for each in spooled(messages)]


class SpoolCompletions(Completions):
    without_on_failure = log_throttle.KEPT

    def __init__(
        self, failures: FailureBacklog | None, wake_later: Callable[[Wake], None], journal: Journal
    ) -> None:
        super().__init__(failures, wake_later)
        self._journal = journal

    def confirm(self, channel: Channel, messages: list[Message]) -> None:
        if messages:
            self._journal.gone += spooled(messages)
            self._journal.ring(False)
        super().confirm(channel, messages)

    def give_up(
        self, channel: Channel, messages: list[Message], *, left_over: bool = False
    ) -> None:
        if messages and not left_over:  # the only leftovers are those that could not be written
            self._journal.given_up += notes_on(messages)
            self._journal.ring(False)
        super().give_up(channel, messages, left_over=left_over)
