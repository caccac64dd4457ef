"""The callers of `put` who wait for room, first come first served."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from ..binding import HandlerBinding
from ..errors import BufferFull, WouldDeadlock
from ..message import Message
from .admission import Admission, sender_closed
from .channel import Channel
from .completion import Wake

#: After this, a spool's disk is taken to have hung.
COMMIT_SECONDS = 60.0


@dataclass(eq=False, slots=True)
class PutRequest:
    """One call of `put`. The caller makes it, and PutWaiters fills in the rest."""

    binding: HandlerBinding
    message: Message
    wake: Wake
    #: To raise in place of waiting for room.
    deadlock: WouldDeadlock | None
    #: After it fills a batch, the caller waits for one turn, so that the loop can send the batch.
    may_yield: bool
    #: Its place in the order of arrival, or 0 before it has joined.
    number: int = 0
    channel: Channel = field(init=False)
    #: The bytes of room that it needs.
    size: int = 0
    is_candidate: bool = False
    #: It has a place, and its spool is writing it.
    awaits_commit: bool = False

    def waits(self, timeout: float | None) -> Iterator[float | None]:
        """How long to wait for `wake`, each time. The caller's timeout is only for room."""
        yield timeout
        if self.awaits_commit:
            yield COMMIT_SECONDS


class PutWaiters:
    """Owns the waiting requests, and each channel's `waiting_puts`.

    A request waits, is *granted* a place in the buffer, and is then *claimed* by its caller.
    Granting keeps the order. Only the claim accepts the message, so a caller that is cancelled
    before it has sent nothing.
    """

    def __init__(self, admission: Admission, wake_later: Callable[[Wake], None]) -> None:
        self._admission = admission
        self._wake_later = wake_later
        self._waiting: dict[Channel, OrderedDict[PutRequest, None]] = {}
        #: A heap of the first request of each channel that may have room for it.
        self._candidates: list[tuple[int, PutRequest]] = []
        self._granted: dict[PutRequest, None] = {}
        self._numbers = count(1)

    def join(self, request: PutRequest, now: float) -> bool:
        """Whether the caller must wait, and then claim. If not, the message is accepted."""
        message = request.message
        channel = self._admission.prepare(request.binding, message.channel, 1, message._size, now)
        request.channel = channel
        request.number = next(self._numbers)
        request.size = self._admission.room_for([message], message._size)
        if self._admission.why_full(channel, 1, request.size) is None:
            if not self._must_yield(request):
                self._admission.offer(request.binding, [message], now)
                return False
            self._grant(request, now)
        elif request.deadlock:
            raise request.deadlock
        else:
            self._waiting.setdefault(channel, OrderedDict())[request] = None
            channel.waiting_puts += 1
            self._queue_moved(channel, now)
        return True

    def _must_yield(self, request: PutRequest) -> bool:
        return request.may_yield and request.channel.room_in_batch() <= 0

    def serve(self, now: float) -> None:
        """Grant places in the order of arrival. A full channel does not hold up the others."""
        admission, candidates = self._admission, self._candidates
        if not (admission.freed or candidates):
            return
        while admission.freed:
            self._nominate(admission.freed.popitem()[0])
        admission.shared_room_is_awaited = False
        while candidates:
            request = candidates[0][1]
            channel, size = request.channel, request.size
            is_waiting = request in self._waiting.get(channel, ())
            fits_its_channel = is_waiting and not admission.why_channel_is_full(channel, 1, size)
            if fits_its_channel:
                admission.reclaim_reserved_room(size, now)
                if admission.why_sender_is_full(size):
                    admission.shared_room_is_awaited = True
                    admission.drain_all(now)
                    admission.hurry_for_room(channel, size)
                    return
            heappop(candidates)
            request.is_candidate = False
            if fits_its_channel:
                self._stop_waiting(request)
                self._grant(request, now)
                self._nominate(channel)

    def claim(self, request: PutRequest, now: float) -> None:
        """Accept the message, or raise if the wait timed out or the sender has closed."""
        channel, name = request.channel, request.channel.name
        if request in self._granted:
            del self._granted[request]
            self._admission.claim_a_place(channel, request.message, now)
        elif request in self._waiting.get(channel, ()):
            self.withdraw(request, now)
            error = BufferFull(f"channel {name!r} had no room in time; wait longer, or send less")
            raise self._admission.refuse(name, 1, error)
        else:
            raise self._admission.refuse(name, 1, sender_closed())

    def withdraw(self, request: PutRequest, now: float) -> None:
        """Undo the request, at whatever stage it is."""
        if not request.number:
            return
        channel = request.channel
        if request in self._granted:
            self._admission.drain(channel, now)
            del self._granted[request]
            self._admission.give_up_a_place(channel, request.message)
        elif request in self._waiting.get(channel, ()):
            self._stop_waiting(request)
        self._queue_moved(channel, now)

    def turn_everyone_away(self, now: float) -> None:
        for request in [request for queue in self._waiting.values() for request in queue]:
            self._stop_waiting(request)
            self._admission.note_change(request.channel)
            self._wake_later(request.wake)
        for request in list(self._granted):
            self.withdraw(request, now)

    def _nominate(self, channel: Channel) -> None:
        first = next(iter(self._waiting.get(channel, ())), None)
        if first is not None and not first.is_candidate:
            heappush(self._candidates, (first.number, first))
            first.is_candidate = True

    def _grant(self, request: PutRequest, now: float) -> None:
        self._admission.hold_a_place(request.channel, request.message, now)
        self._granted[request] = None
        self._announce(request)

    def _announce(self, request: PutRequest) -> None:
        self._wake_later(request.wake)

    def _stop_waiting(self, request: PutRequest) -> None:
        channel = request.channel
        del self._waiting[channel][request]
        channel.waiting_puts -= 1
        if not channel.waiting_puts:
            del self._waiting[channel]

    def _queue_moved(self, channel: Channel, now: float) -> None:
        self._admission.note_change(channel)
        self._nominate(channel)
        self.serve(now)
