"""The lock-free way in: room that was checked against every bound in advance."""

from operator import indexOf
from typing import Any

from .message import Message
from .route import Route

_SEAL: Any = object()


class Lease:
    """Room for `capacity` messages of at most `slot_size` bytes each.

    A caller appends first and asks afterward. The list only grows, so its contents alone decide: a
    message is accepted if it stands within the capacity and before the seal.
    """

    __slots__ = (
        "capacity",
        "entries",
        "is_sized",
        "opened_at",
        "plain_type",
        "room",
        "route",
        "slot_size",
    )

    def __init__(
        self, route: Route, capacity: int, slot_size: int, opened_at: float, sample: Message
    ) -> None:
        self.route = route
        self.entries: list[Message] = []
        self.capacity = self.room = capacity  # room is 0 from just before the seal
        self.slot_size = slot_size
        self.opened_at = opened_at
        # A payload like the sample, with no key or headers, needs none of the route's checks.
        self.plain_type = type(sample.payload) if route.is_plain else None
        self.is_sized = route.counts_bytes_of(sample.payload)

    def take(self, message: Message) -> bool:
        if message._size > self.slot_size:
            return False
        message._accepted_at = self.opened_at
        self.entries.append(message)
        return len(self.entries) <= self.room or self.has_accepted(message)

    def has_accepted(self, message: Message) -> bool:
        """For an entry that met the end of the room, or a seal that may have come after it."""
        entries = self.entries.copy()
        position = len(entries) - 1 - indexOf(reversed(entries), message)
        return position < self.capacity and _SEAL not in entries[:position]

    def seal(self) -> list[Message]:
        """Close the lease, and return the messages that it accepted."""
        # Searching from the present end is quicker, unless an interrupted seal is further back.
        start = len(self.entries) if self.room else 0
        self.room = 0
        self.entries.append(_SEAL)
        return self.entries[: min(self.entries.index(_SEAL, start), self.capacity)]
