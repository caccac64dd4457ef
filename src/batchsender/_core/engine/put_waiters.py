"""The callers of `put` who wait for room, first come first served."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count

from ..binding import HandlerBinding
from ..errors import BufferFull, WouldDeadlock
from ..message import Message
from .admission import Admission, sender_closed
from .channel import Channel
from .completion import Wake
from .registry import ChannelRegistry

COMMIT_SECONDS = 60.0  # after this, a spool's disk is taken to have hung


@dataclass(eq=False, slots=True)
class PutRequest:
    binding: HandlerBinding
    message: Message
    wake: Wake
    deadlock: WouldDeadlock | None  # to raise in place of waiting for room
    pause: bool  # after filling a batch, wait one turn so that the loop can send it
    number: int = 0
    channel: Channel = field(init=False)
    awaits_commit: bool = False  # it has a place, and its spool is writing it

    def waits(self, timeout: float | None) -> Iterator[float | None]:
        """How long to wait for `wake`, each time. The caller's timeout is only for room."""
        yield timeout
        if self.awaits_commit:
            yield COMMIT_SECONDS


class PutWaiters:
    """A request waits, is granted a place in the buffer, and is then claimed by its caller.

    Only the claim accepts the message, so a caller who is cancelled before it has sent nothing.
    """

    def __init__(
        self,
        registry: ChannelRegistry,
        admission: Admission,
        wake_later: Callable[[Wake], None],
    ) -> None:
        self._registry = registry
        self._admission = admission
        self._wake_later = wake_later
        self._waiting: dict[Channel, OrderedDict[PutRequest, None]] = {}
        self._granted: dict[PutRequest, None] = {}
        self._numbers = count(1)

    def join(self, request: PutRequest, now: float) -> bool:
        """Whether the caller must wait, and then claim. If not, the message is accepted."""
        message = request.message
        channel = self._admission.prepare(request.binding, message.channel, 1, message._size, now)
        request.channel, request.number = channel, next(self._numbers)
        if self._admission.why_full(channel, 1, message._size) is None:
            if not self._must_pause(request):
                self._admission.offer(request.binding, [message], now)
                return False
            self._grant(request, now)
        elif request.deadlock:
            raise request.deadlock
        else:
            line = self._waiting.setdefault(channel, OrderedDict())
            line[request] = None
            channel.waiting_puts += 1
            self._line_moved(channel, now)
        return True

    def _must_pause(self, request: PutRequest) -> bool:
        return request.pause and request.channel.room_in_batch() <= 0

    def serve(self, now: float) -> None:
        admission = self._admission
        channels = self._waiting if admission.is_starved else admission.freed
        heads = [(head.number, head) for head in map(self._head, channels) if head]
        heapify(heads)
        admission.freed.clear()
        admission.is_starved = False
        while heads:
            request = heappop(heads)[1]
            channel, size = request.channel, request.message._size
            if admission.why_channel_is_full(channel, 1, size):
                continue
            admission.reclaim_reserved_room(size, now)
            if admission.why_sender_is_full(size):
                admission.is_starved = True
                admission.drain_all(now)
                admission.hurry_for_room(channel, size)
                return
            self._leave_line(request)
            self._grant(request, now)
            if head := self._head(channel):
                heappush(heads, (head.number, head))

    def claim(self, request: PutRequest, now: float) -> None:
        channel, name = request.channel, request.channel.name
        if request in self._granted:
            del self._granted[request], channel.entrance.unclaimed[request.message]
            channel.tally.enqueued += 1
            channel.series.tally.enqueued += 1
            self._registry.note_change(channel)
            if name not in self._admission.reservations:
                self._admission.reserve(channel, request.message, now)
        elif request in self._waiting.get(channel, ()):
            self.withdraw(request, now)
            error = BufferFull(f"channel {name!r} had no room in time; wait longer, or send less")
            raise self._admission.refuse(name, 1, error)
        else:
            raise self._admission.refuse(name, 1, sender_closed())

    def withdraw(self, request: PutRequest, now: float) -> None:
        if not request.number:
            return  # it never joined
        channel, message = request.channel, request.message
        if request in self._granted:
            self._admission.drain(channel, now)
            del self._granted[request]
            self._admission.give_up_a_place(channel, message)
        elif request in self._waiting.get(channel, ()):
            self._leave_line(request)
        self._line_moved(channel, now)

    def turn_everyone_away(self, now: float) -> None:
        for request in [request for line in self._waiting.values() for request in line]:
            self._leave_line(request)
            self._registry.note_change(request.channel)
            self._wake_later(request.wake)
        for request in list(self._granted):
            self.withdraw(request, now)

    def _head(self, channel: Channel) -> PutRequest | None:
        return next(iter(self._waiting.get(channel, ())), None)

    def _grant(self, request: PutRequest, now: float) -> None:
        self._admission.hold_a_place(request.channel, request.message, now)
        self._granted[request] = request.channel.entrance.unclaimed[request.message] = None
        self._announce(request)

    def _announce(self, request: PutRequest) -> None:
        self._wake_later(request.wake)

    def _leave_line(self, request: PutRequest) -> None:
        channel = request.channel
        del self._waiting[channel][request]
        channel.waiting_puts -= 1
        if not channel.waiting_puts:
            del self._waiting[channel]

    def _line_moved(self, channel: Channel, now: float) -> None:
        self._registry.note_change(channel)
        self._admission.freed[channel] = None
        self.serve(now)
