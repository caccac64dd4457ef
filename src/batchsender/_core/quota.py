"""The lock-free way in: room that was checked against every bound in advance."""

from typing import Any

from .message import Message
from .route import SIZED, Route

_SEAL: Any = object()


class _NoPayload:
    """A type that no payload has."""


class Quota:
    """Room for `capacity` messages of at most `slot_size` bytes each.

    A caller appends first and asks afterward. The list only grows, so its contents alone decide: a
    message is accepted if it stands within the capacity and before the seal.
    """

    __slots__ = (
        "capacity",
        "entries",
        "flat_type",
        "opened_at",
        "room",
        "route",
        "slot_size",
        "unsized_type",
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
        kind = type(sample.payload) if route.is_plain else _NoPayload
        self.flat_type = kind if kind in (bytes, str) else _NoPayload
        self.unsized_type = _NoPayload if issubclass(kind, SIZED) else kind

    def take(self, message: Message) -> bool:
        if message._size > self.slot_size:
            return False
        message._accepted_at = self.opened_at
        self.entries.append(message)
        return len(self.entries) <= self.room or self.has_accepted(message)

    def has_accepted(self, message: Message) -> bool:
        """For an entry that met the end of the room, or a seal that may have come after it."""
        if message in self.entries[self.capacity :]:
            return False
        return _SEAL not in self.entries[: self.entries.index(message)]

    def seal(self) -> list[Message]:
        """Close the quota, and return the messages that it accepted. Safe to repeat, anywhere."""
        start = len(self.entries)
        if not self.room:  # an earlier seal is further back
            start = 0
        self.room = 0
        self.entries.append(_SEAL)
        return self.entries[: min(self.entries.index(_SEAL, start), self.capacity)]
