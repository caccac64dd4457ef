"""How an idle worker learns which of many channels to look at, with one read.

The file `changes` has a slot for each channel, which some channels share. Whoever makes a message
pending writes random bytes to the slot. That is only a hint: programs that drop files give none,
and a process may die before it does. So a worker also looks at all of its channels in turn.
"""

import os
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from heapq import nsmallest
from operator import attrgetter
from pathlib import Path

from .listing import Listing
from .names import microseconds
from .root import Root

SLOTS = 4096
SLOT_BYTES = 8
LOOKS_PER_SECOND = 200  # at channels that have announced nothing
FEWEST_LOOKS = 16  # in one glance


def _offset_of(channel: str) -> int:
    return zlib.crc32(channel.encode()) % SLOTS * SLOT_BYTES


def announce_a_change(root: Root, channel: str) -> None:
    with suppress(OSError):  # The change itself is made, so its call must not fail.
        descriptor = os.open(f"{root.path}/changes", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, os.urandom(SLOT_BYTES), _offset_of(channel))
        finally:
            os.close(descriptor)


@dataclass(slots=True)
class _LastLook:
    listing: Listing
    place: slice  # of its slot
    slot: bytes = b""
    due_at: float = 0  # in Unix microseconds
    looked_at: float = 0  # by the monotonic clock


class Watcher:
    """Owns what one driver last saw of each channel. Only one thread at a time may use it."""

    def __init__(self, root: Root, quiet_seconds: float) -> None:
        self._root = root
        self._quiet_seconds = quiet_seconds
        self._looks: dict[str, _LastLook] = {}
        self._glanced_at = time.monotonic()

    def glance(self, channels: list[str]) -> list[str]:
        slots = self._read_slots()  # first, so that a change made during a look is seen next time
        looks = [self._looks.get(channel) or self._add(channel) for channel in channels]
        earlier, self._glanced_at = self._glanced_at, time.monotonic()
        turns = max(FEWEST_LOOKS, int((self._glanced_at - earlier) * LOOKS_PER_SECOND))
        for look in nsmallest(turns, looks, key=attrgetter("looked_at")):
            look.due_at = 0
        now, due = microseconds(), []
        for channel, look in zip(channels, looks, strict=True):
            if look.due_at <= now or look.slot != slots[look.place]:
                look.due_at = look.listing.next_due(self._quiet_seconds)
                look.slot, look.looked_at = slots[look.place], self._glanced_at
                if look.due_at <= now:
                    due.append(channel)
        return due

    def _add(self, channel: str) -> _LastLook:
        offset, listing = _offset_of(channel), Listing(self._root.channel_path(channel))
        look = self._looks[channel] = _LastLook(listing, slice(offset, offset + SLOT_BYTES))
        return look

    def _read_slots(self) -> bytes:
        slots = b""
        with suppress(OSError):
            slots = Path(self._root.path, "changes").read_bytes()
        return slots.ljust(SLOTS * SLOT_BYTES, b"\0")
