"""The lock-free way in: room that was checked against every bound in advance."""

from typing import Any

from ..binding import SIZED, HandlerBinding
from ..message import Message

_SEAL: Any = object()


class _NoPayload:
    """A type that no payload has."""


class Reservation:
    """Room for `capacity` messages of at most `slot_size` bytes each.

    A caller appends first and asks afterward. The list only grows, so its contents alone decide: a
    message is accepted if it stands within the capacity and before the drain.
    """

    __slots__ = (
        "binding",
        "capacity",
        "entries",
        "flat_type",
        "opened_at",
        "room",
        "slot_size",
        "unsized_type",
    )

    def __init__(
        self,
        binding: HandlerBinding,
        capacity: int,
        slot_size: int,
        opened_at: float,
        sample: Message,
    ) -> None:
        self.binding = binding
        self.entries: list[Message] = []
        self.capacity = self.room = capacity  # room is 0 from just before the drain
        self.slot_size = slot_size
        self.opened_at = opened_at
        # A payload like the sample, with no key or headers, needs none of the binding's checks.
        kind = type(sample.payload) if binding.is_plain else _NoPayload
        self.flat_type = kind if kind in (bytes, str) else _NoPayload
        self.unsized_type = _NoPayload if issubclass(kind, SIZED) else kind

    def take(self, message: Message) -> bool:
        if message._size > self.slot_size:
            return False
        message._accepted_at = self.opened_at
        self.entries.append(message)
        return len(self.entries) <= self.room or self.has_accepted(message)

    def has_accepted(self, message: Message) -> bool:
        """For an entry that met the end of the room, or a drain that may have come after it."""
        if message in self.entries[self.capacity :]:
            return False
        return _SEAL not in self.entries[: self.entries.index(message)]

    def drain(self) -> list[Message]:
        """Close it, and return the messages that it accepted. Safe to repeat, anywhere."""
        start = len(self.entries)
        if not self.room:  # an earlier drain is further back
            start = 0
        self.room = 0
        self.entries.append(_SEAL)
        return self.entries[: min(self.entries.index(_SEAL, start), self.capacity)]
