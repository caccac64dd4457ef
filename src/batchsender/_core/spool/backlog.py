"""A spooled channel's messages that are not in its buffer yet."""

from collections import deque
from dataclasses import dataclass
from itertools import islice, repeat, starmap
from math import inf
from typing import cast

from ..engine.buffer import Buffer
from ..engine.channel import Channel
from ..message import Message, total_size
from .binding import SpooledMessage


@dataclass(eq=False, slots=True)
class Segment:
    """The rows of one holder whose `seq` is above `after` and at most `last`."""

    channel: str
    holder: int
    after: int
    last: int
    count: int
    bytes: int
    adopted_at: float = inf  # for rows that another sender wrote


class Backlog(Buffer):
    """In the order of sending: the segments on disk, and then the new `messages`, in memory."""

    def __init__(self) -> None:
        super().__init__()
        self.segments: deque[Segment] = deque()
        self.on_disk = self.bytes_on_disk = 0
        self.awaited: dict[int, SpooledMessage] = {}  # on disk, but a send() knows this object

    @staticmethod
    def of(channel: Channel) -> "Backlog":
        if not isinstance(channel.entrance, Backlog):
            channel.entrance = Backlog()
        return channel.entrance

    def move_to(self, buffer: Buffer, room: int, room_bytes: int) -> int:
        """Move the first new messages, the last of which may pass `room_bytes`. Return the size."""
        count, size = len(self.messages), self.bytes
        if self.unclaimed or count > room or size > room_bytes:
            count = size = 0
            for message in islice(self.messages, room):
                if size >= room_bytes or message in self.unclaimed:
                    break
                count, size = count + 1, size + message._size
        moving = starmap(self.messages.popleft, repeat((), count))
        self.bytes -= size
        buffer.bytes += size
        buffer.messages += moving
        return size

    def evict(self, channel: str, holder: int) -> list[SpooledMessage]:
        """Let go of the first new messages that are written, and return them."""
        waiting, evicted = cast("deque[SpooledMessage]", self.messages), []
        while waiting and waiting[0]._row > 0 and waiting[0] not in self.unclaimed:
            evicted.append(waiting.popleft())
        if evicted:
            if not self.segments or self.segments[-1].holder != holder:
                self.segments.append(Segment(channel, holder, evicted[0]._row - 1, 0, 0, 0))
            segment, size = self.segments[-1], total_size(evicted)
            segment.last = evicted[-1]._row
            self.resize(segment, len(evicted), size)
            self.bytes -= size
        return evicted

    def adopt(self, segment: Segment) -> None:
        """What another sender left is older than this one's own backlog."""
        self.segments.insert(sum(each.adopted_at < inf for each in self.segments), segment)
        self.on_disk += segment.count
        self.bytes_on_disk += segment.bytes

    def resize(self, segment: Segment, count: int, size: int) -> None:
        segment.count += count
        segment.bytes += size
        self.on_disk += count
        self.bytes_on_disk += size

    def withdraw(self, message: Message) -> None:
        super().withdraw(message)
        self.bytes -= message._size
