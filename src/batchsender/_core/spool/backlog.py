"""A spooled channel's messages that are not in its buffer yet."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice, repeat, starmap
from math import inf
from typing import cast

from ..engine.buffer import Buffer
from ..engine.channel import Channel
from ..message import Message, total_size
from .binding import SpooledMessage, size_of_bodies


@dataclass(eq=False, slots=True)
class Segment:
    """The rows of one holder whose `seq` is above `after` and at most `last`."""

    channel: str
    holder: int
    after: int
    last: int
    count: int
    bytes: int
    #: When this sender took the rows over. It is infinite for rows that it evicted itself.
    adopted_at: float = inf


class Backlog(Buffer):
    """Owns the segments on disk, and the new `messages` in memory, which are sent after them.

    It changes only under the sender's lock.
    """

    def __init__(self) -> None:
        super().__init__()
        self.segments: deque[Segment] = deque()
        self.count_on_disk = 0
        self.bytes_on_disk = 0
        #: By row, the evicted messages that a `send` waits for. Its receipt is keyed by the very
        #: object, so that object takes the place of the copy that is read back.
        self.awaited: dict[int, SpooledMessage] = {}

    @staticmethod
    def of(channel: Channel) -> "Backlog":
        """On first use this puts a backlog between the channel's admission and its buffer."""
        if not isinstance(channel.entrance, Backlog):
            channel.entrance = Backlog()
        return channel.entrance

    def withdraw(self, message: Message) -> None:
        super().withdraw(message)
        self.bytes -= message._size

    # To the buffer.

    def size_of_the_next(self) -> int:
        """For a message on disk, this is the average of its segment."""
        if self.segments:
            return self.segments[0].bytes // max(1, self.segments[0].count)
        return self.messages[0]._size if self.messages else 0

    def move_to(self, buffer: Buffer, room: int, room_bytes: int) -> int:
        """Move the first new messages, the last of which may pass `room_bytes`. Return the size."""
        count = len(self.messages)
        size = self.bytes
        if self.unclaimed or count > room or size > room_bytes:
            count = 0
            size = 0
            for message in islice(self.messages, room):
                if size >= room_bytes or message in self.unclaimed:
                    break
                count += 1
                size += message._size
        moving = starmap(self.messages.popleft, repeat((), count))
        # No call or loop follows, since those are where a KeyboardInterrupt can strike.
        self.bytes -= size
        buffer.bytes += size
        buffer.messages += moving
        return size

    def take_page(self, segment: Segment, page: list[SpooledMessage]) -> list[SpooledMessage]:
        """Remove the segment's first rows, which were read as `page`. Return their messages."""
        if self.awaited:
            page = [self.awaited.pop(message._row, message) for message in page]
        self._resize(segment, -len(page), -size_of_bodies(page))
        if page:
            segment.after = page[-1]._row
        return page

    # To the disk.

    def evict(self, channel: str, holder: int) -> list[SpooledMessage]:
        """Drop from memory the first new messages that are written, and return them."""
        waiting = cast("deque[SpooledMessage]", self.messages)
        evicted = []
        while waiting and waiting[0]._row > 0 and waiting[0] not in self.unclaimed:
            evicted.append(waiting.popleft())
        if evicted:
            if not self.segments or self.segments[-1].holder != holder:
                after = evicted[0]._row - 1
                self.segments.append(Segment(channel, holder, after, last=0, count=0, bytes=0))
            segment = self.segments[-1]
            segment.last = evicted[-1]._row
            self._resize(segment, len(evicted), size_of_bodies(evicted))
            self.bytes -= total_size(evicted)
        return evicted

    def keep_awaited(self, evicted: list[SpooledMessage], receipts: Collection[Message]) -> None:
        if len(self.awaited) > len(receipts):  # Some `send` was cancelled.
            self.awaited = {row: each for row, each in self.awaited.items() if each in receipts}
        if receipts:
            self.awaited.update({each._row: each for each in evicted if each in receipts})

    # Whole segments.

    def adopt(self, segment: Segment, adopted_at: float) -> None:
        """What another sender left is older than this one's own backlog, so it goes first."""
        segment.adopted_at = adopted_at
        adopted_earlier = sum(each.adopted_at < inf for each in self.segments)
        self.segments.insert(adopted_earlier, segment)
        self.count_on_disk += segment.count
        self.bytes_on_disk += segment.bytes

    def renumber(self, shift: int, holders: dict[int, int]) -> None:
        """For after a repair. The messages in memory have their new numbers already."""
        for segment in self.segments:
            segment.holder = holders[segment.holder]
            segment.after += shift
            segment.last += shift
        self.awaited = {message._row: message for message in self.awaited.values()}

    def remove(self, segment: Segment) -> None:
        self.segments.remove(segment)

    def write_off(self, segment: Segment) -> None:
        """Stop counting the segment's remaining rows, which will not be read."""
        self._resize(segment, -segment.count, -segment.bytes)

    def take_awaited_in(self, segment: Segment) -> list[SpooledMessage]:
        rows = [row for row in self.awaited if segment.after < row <= segment.last]
        return [self.awaited.pop(row) for row in rows]

    def _resize(self, segment: Segment, count: int, size: int) -> None:
        segment.count += count
        segment.bytes += size
        self.count_on_disk += count
        self.bytes_on_disk += size
