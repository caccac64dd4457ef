"""Messages on their way from and to the service."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...envelope import Envelope, unpack


@dataclass(eq=False, repr=False)
class Received:
    """A message as the service returned it. It serves as the `receipt` of its envelope."""

    id: str
    text: str
    #: How many times the service has given the message out, this time included.
    receives: int
    #: The Unix time at which it was sent, by the service's clock, or 0 if the service does not say.
    sent_at: float
    #: The service's name for this lease.
    token: str = ""
    #: How long the message was last hidden for.
    seconds: int = 0
    #: Headers that the service keeps beside the text.
    headers: dict[str, Any] | None = None
    #: What a copy of the message needs, to keep those headers.
    extras: dict[str, Any] = field(default_factory=dict)
    received_at: float = field(default_factory=time.monotonic)
    #: Whether a copy has been sent, so that a second try at moving the message sends no other.
    is_copied: bool = False

    def opened(self, *, is_failed: bool) -> Envelope:
        """Return the message's envelope. Receiving a failed message counts as no attempt."""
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
