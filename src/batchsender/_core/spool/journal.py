"""The changes that the writer has yet to make to the file."""

from typing import Any, Protocol

from ..engine.put_waiters import PutRequest
from ..errors import SpoolError
from ..message import Message
from .binding import SpooledMessage, spooled

#: A message, the attempts to add to its row, and its last error.
FailureRecord = tuple[SpooledMessage, int, str | None]


class WakeWriter(Protocol):
    def __call__(self, *, is_urgent: bool) -> None: ...


class Changes:
    """Changes for the file, by kind. Each list has its oldest first."""

    def __init__(self) -> None:
        self.accepted: list[SpooledMessage] = []
        #: The messages that were confirmed, or whose `put` was withdrawn.
        self.removed: list[SpooledMessage] = []
        self.given_up: list[FailureRecord] = []
        #: The messages that were failing when the sender closed.
        self.left_behind: list[FailureRecord] = []
        #: Each of these takes the place of any failed row that has its id.
        self.resubmitted: list[SpooledMessage] = []
        #: The puts that wait for their commit.
        self.requests: list[PutRequest] = []

    def __bool__(self) -> bool:
        return any(self._lists())

    def move_to(self, other: "Changes") -> None:
        for ours, theirs in zip(self._lists(), other._lists(), strict=True):
            theirs += ours
            ours.clear()

    def ended(self) -> list[SpooledMessage]:
        """The messages that have left their channels, and whose rows have yet to show it."""
        return self.removed + [record[0] for record in self.given_up + self.left_behind]

    def _lists(self) -> list[list[Any]]:
        return [
            self.accepted,
            self.removed,
            self.given_up,
            self.left_behind,
            self.resubmitted,
            self.requests,
        ]


class Journal(Changes):
    """Owns the changes that the writer has not taken yet, and what is known of the file's state.

    Any thread may change it, under the sender's lock. SpoolAdmission adds to `accepted` and
    `unwritten_bytes` in place, since a KeyboardInterrupt could strike at a method call.
    """

    #: SpoolState sets this once, as soon as the writer exists.
    wake_writer: WakeWriter

    def __init__(self) -> None:
        super().__init__()
        #: Why the latest cycle failed. While it is set, new messages are refused.
        self.error: SpoolError | None = None
        #: The file's size. Between measurements it is an estimate.
        self.file_bytes = 0
        #: The size in rows of all that is accepted and unwritten, here or with the writer.
        self.unwritten_bytes = 0
        #: The given-up messages in the file. They are counted only while it is filling up.
        self.given_up_count = 0

    # Adding changes.

    def add_removed(self, messages: list[Message]) -> None:
        self.removed += spooled(messages)
        self.wake_writer(is_urgent=False)

    def add_given_up(self, messages: list[Message]) -> None:
        self.given_up += _failure_records(messages)
        self.wake_writer(is_urgent=False)

    def add_left_behind(self, messages: list[Message]) -> None:
        """Only a close calls this, and it wakes the writer itself."""
        self.left_behind += _failure_records(messages)

    def add_request(self, request: PutRequest) -> None:
        self.requests.append(request)
        self.wake_writer(is_urgent=True)

    # The writer's reports.

    def record_error(self, error: SpoolError | None) -> None:
        self.error = error

    def record_written(self, written_bytes: int, measured_file_bytes: int | None) -> None:
        self.unwritten_bytes -= written_bytes
        self.file_bytes = measured_file_bytes or self.file_bytes + written_bytes


def _failure_records(messages: list[Message]) -> list[FailureRecord]:
    """The values are copied now, since `on_failure` may mark the messages again."""
    return [(each, each.retry_count + 1, each.last_error) for each in spooled(messages)]
