"""Whether each channel is getting through, for readiness probes."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

import msgspec

#: A channel is `backing_off` while its calls fail or its handler cannot open, `blocked` while its
#: calls get no answer, and `starved` while it has a batch ready and gets no slot.
ChannelState = Literal["flowing", "backing_off", "blocked", "starved"]


class ChannelHealth(msgspec.Struct, frozen=True):
    """The state of one channel, and the limits that are in force for its destination."""

    #: "flowing"; "backing_off" while calls fail or the handler cannot open; "blocked" while calls
    #: get no answer; or "starved" while a batch is ready and gets no slot.
    state: ChannelState
    #: When the channel last began, or ceased, to flow.
    since: datetime
    #: Why the channel does not flow. The text of a failure is kept after the channel recovers.
    last_error: str | None
    #: Whether the channel, or its whole destination, sends only probes.
    is_circuit_open: bool
    #: The most handler calls that the destination now gets at once.
    concurrency_limit: int
    #: The most messages that one call now gets.
    batch_size_limit: int


class Health(msgspec.Struct, frozen=True):
    """Whether a sender's messages are getting through. `health()` returns it."""

    #: Whether the sender is started, and not closing.
    is_running: bool
    #: The state of each channel, by name.
    channels: Mapping[str, ChannelHealth]
    #: Why the spool takes no messages.
    spool_error: str | None
    #: Why a handler has not opened, even if none of its channels has been used yet.
    open_error: str | None
    #: Why so many messages wait for `on_failure` that the sender takes no more.
    on_failure_error: str | None

    @property
    def is_flowing(self) -> bool:
        """Whether the sender is running, every channel flows, and none of the errors is set."""
        flowing = all(each.state == "flowing" for each in self.channels.values())
        errors = self.spool_error, self.open_error, self.on_failure_error
        return flowing and self.is_running and not any(errors)


class Condition:
    """Owns what the ends of a channel's calls have shown. It changes under the sender's lock."""

    __slots__ = ("answered_at", "changed_at", "is_failing", "last_error", "usual_seconds")

    def __init__(self) -> None:
        self.is_failing = False
        self.answered_at = 0.0
        self.changed_at = 0.0
        #: What its last good call took.
        self.usual_seconds = 0.0
        self.last_error: str | None = None

    def call_ended(
        self, sent: bool, failed: bool, started_at: float, now: float, patience: float
    ) -> None:
        """A silence of more than `patience` seconds has counted as blocked."""
        if sent:
            if self.is_failing or now - max(started_at, self.answered_at) > patience:
                self.is_failing = False
                self.changed_at = now
            self.answered_at = now
            self.usual_seconds = now - started_at
        elif failed and not self.is_failing:
            self.is_failing = True
            self.changed_at = max(started_at, self.answered_at)

    def ran_empty(self, now: float) -> None:
        """Clear the failing state when the channel empties.

        Otherwise a readiness probe keeps traffic away, and no success can ever clear it.
        """
        if self.is_failing:
            self.is_failing = False
            self.changed_at = now
