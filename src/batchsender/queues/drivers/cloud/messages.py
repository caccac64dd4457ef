"""Messages on their way from and to the service."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...envelope import Envelope, unpack


@dataclass(eq=False, repr=False)
class Received:
    """A message as the service gave it, and so the receipt of its envelope."""

    id: str
    text: str
    receives: int  # the present one included
    sent_at: float  # by the service's clock, or 0 if it does not say
    token: str = ""  # the service's name for this lease
    seconds: int = 0  # for which it was last hidden
    headers: dict[str, Any] | None = None  # that the service keeps beside the text
    extras: dict[str, Any] = field(default_factory=dict)  # what a copy needs, to keep those
    received_at: float = field(default_factory=time.monotonic)
    is_copied: bool = False  # so that a second try at moving it sends no second copy

    def opened(self, *, is_failed: bool) -> Envelope:
        """Its envelope. To receive a failed message counts as no attempt."""
        envelope = unpack(self.text, self.id)
        envelope.receipt = self
        if envelope.id == self.id:  # it is bare
            envelope.headers = self.headers
        envelope.attempts += 0 if is_failed else self.receives
        return envelope


class Outgoing(NamedTuple):
    """A message to send: the service is to store its `text`, and hide it for `delay` seconds."""

    envelope: Envelope
    text: str
    size: int
    delay: int
    extras: dict[str, Any]


def due_since(envelope: Envelope) -> float:
    """When a message that was received or peeked at began to wait for a worker."""
    received: Received = envelope.receipt
    return min(max(received.sent_at, envelope.due_at or 0), time.time())
