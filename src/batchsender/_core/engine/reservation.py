"""The lock-free way in: room that was checked against every bound in advance."""

from typing import Any

from ..message import SIZED, Message
from .channel import Channel

_END: Any = object()


class _NoPayload:
    """A type that no payload has."""


class Reservation:
    """Room for `capacity` messages of at most `slot_size` bytes each, in an append-only list.

    Any thread or signal handler appends first and asks afterward. `drain` appends an end marker in
    the same way. The list only grows, so its contents alone decide: a message is accepted if it
    stands within the capacity and before the first end marker.
    """

    __slots__ = (
        "binding",
        "bytes_type",
        "capacity",
        "channel",
        "entries",
        "object_type",
        "opened_at",
        "room",
        "sampler",
        "slot_size",
        "text_type",
    )

    def __init__(
        self,
        channel: Channel,
        capacity: int,
        slot_size: int,
        opened_at: float,
        sample: Message,
    ) -> None:
        self.binding = binding = channel.binding
        #: Its messages share this name, since the caller may build a new one for each.
        self.channel = channel.name
        self.sampler = channel.sampler
        self.entries: list[Message] = []
        self.capacity = capacity
        #: The capacity until just before the drain, and then 0. So one comparison usually decides.
        self.room = capacity
        self.slot_size = slot_size
        self.opened_at = opened_at
        # A payload like the sample, with no key or headers, needs none of the binding's checks.
        kind = type(sample.payload) if binding.is_plain else _NoPayload
        self.bytes_type = kind if kind is bytes else _NoPayload
        self.text_type = kind if kind is str else _NoPayload
        self.object_type = _NoPayload if issubclass(kind, SIZED) else kind

    def take(self, message: Message) -> bool:
        """Whether the message is accepted."""
        if message._size > self.slot_size:
            return False
        message.channel = self.channel
        message._accepted_at = self.opened_at
        self.entries.append(message)
        return len(self.entries) <= self.room or self.has_accepted(message)

    def has_accepted(self, message: Message) -> bool:
        """For an entry that met the end of the room, or a drain that may have come after it."""
        if message in self.entries[self.capacity :]:
            return False
        return _END not in self.entries[: self.entries.index(message)]

    def drain(self) -> list[Message]:
        """Close it, and return the messages that it accepted. Safe to repeat, anywhere."""
        start = len(self.entries)
        if not self.room:  # The marker of an earlier drain is further back.
            start = 0
        self.room = 0
        self.entries.append(_END)
        return self.entries[: min(self.entries.index(_END, start), self.capacity)]
