"""One attempt at one batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import msgspec

from ..message import History, Message
from .backoff import Progress
from .retry import Batch
from .throttle import Turns

if TYPE_CHECKING:
    from .channel import Channel


Source = Literal["retries", "gates", "buffer"]  # where a call's messages waited


class Attempt(msgspec.Struct, eq=False):
    channel: Channel
    source: Source
    batch: Batch
    messages: list[Message]
    started_at: float
    is_probe: bool  # it began when the channel's trouble was known
    progress: Progress  # the channel's, when it began
    size: int = 0
    unmarked_at: History | None = None
    turns: Turns | None = None

    @property
    def tests_the_destination(self) -> bool:
        """False for a retry that the channel has delivered past: it may be the fault itself."""
        failed_after = self.batch.first_failed_after
        return failed_after is None or failed_after == self.progress.deliveries

    @property
    def is_open(self) -> bool:
        """False once it is settled, or abandoned by a close."""
        return self in self.channel.calls
