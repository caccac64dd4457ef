"""The lock-free way in: room that was checked against every bound in advance."""

import sys
from collections import deque
from contextlib import suppress
from itertools import repeat

from .message import Message
from .route import Route

END = sys.maxsize


class Lease:
    """Room for a number of messages of at most `slot_size` bytes each.

    `slots.insert(END, message)` either appends or, the deque being full, raises IndexError, in one
    step that no thread or signal can split. So a message is accepted or not, never on its way.
    """

    __slots__ = ("opened_at", "reserved_bytes", "route", "slot_size", "slots")

    def __init__(self, route: Route, count: int, slot_size: int, opened_at: float) -> None:
        self.route = route
        self.slots: deque[Message | None] = deque(maxlen=count)
        self.slot_size = slot_size
        self.reserved_bytes = count * slot_size
        self.opened_at = opened_at

    def take(self, message: Message) -> bool:
        if message._size > self.slot_size:
            return False
        message._accepted_at = self.opened_at
        try:
            self.slots.insert(END, message)
        except IndexError:
            return False
        return True

    def seal(self) -> list[Message]:
        """Fill the free slots, so that no caller can still get in, and return those who did."""
        with suppress(IndexError):
            any(map(self.slots.insert, repeat(END), repeat(None)))
        return list(filter(None, self.slots))
