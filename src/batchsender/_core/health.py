"""Whether each channel is getting through, for readiness probes."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

import msgspec


class ChannelHealth(msgspec.Struct, frozen=True):
    """A channel is `backing_off` while its calls fail, and `blocked` while they get no answer."""

    state: Literal["flowing", "backing_off", "blocked"]
    since: datetime  # when it last began, or ceased, to flow
    last_error: str | None  # kept after it recovers


class Health(msgspec.Struct, frozen=True):
    is_running: bool  # started, and not closing
    channels: Mapping[str, ChannelHealth]
    spool_error: str | None  # why the spool takes no messages

    @property
    def is_flowing(self) -> bool:
        flowing = all(each.state == "flowing" for each in self.channels.values())
        return flowing and self.is_running and self.spool_error is None


class Condition:
    """What the ends of a channel's calls have shown."""

    __slots__ = (
        "answered_at",
        "changed_at",
        "is_failing",
        "last_error",
        "patience",
        "usual_seconds",
    )

    def __init__(self, handler_timeout: float) -> None:
        self.patience = handler_timeout / 3  # a longer silence counts as blocked
        self.is_failing = False
        self.answered_at = self.changed_at = 0.0
        self.usual_seconds = 0.0  # what its last good call took
        self.last_error: str | None = None

    def call_ended(self, sent: bool, failed: bool, started_at: float, now: float) -> None:
        if sent:
            if self.is_failing or now - max(started_at, self.answered_at) > self.patience:
                self.is_failing, self.changed_at = False, now
            self.answered_at, self.usual_seconds = now, now - started_at
        elif failed and not self.is_failing:
            self.is_failing, self.changed_at = True, max(started_at, self.answered_at)

    def ran_empty(self, now: float) -> None:
        """Or a probe would keep away the very traffic that could show a recovery."""
        if self.is_failing:
            self.is_failing, self.changed_at = False, now

    def read(
        self, oldest_call_at: float | None, why_blocked: str | None, now: float, born_at: float
    ) -> ChannelHealth:
        """The times are those of the sender's clock, which reads as Unix time."""
        since = max(self.changed_at, born_at)
        if oldest_call_at is not None:
            silent_since = max(oldest_call_at, self.answered_at)
            if why_blocked is None and now - silent_since > self.patience:
                why_blocked = f"the handler has not answered for {now - silent_since:.0f} s"
            if why_blocked is not None and not self.is_failing:
                since = silent_since
        moment = datetime.fromtimestamp(since, UTC)
        if why_blocked is not None:
            return ChannelHealth("blocked", moment, why_blocked)
        return ChannelHealth(
            "backing_off" if self.is_failing else "flowing", moment, self.last_error
        )
