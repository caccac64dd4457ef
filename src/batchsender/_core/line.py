"""The callers of `put` who wait for room, first come first served."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count

from .channel import Channel
from .directory import Directory
from .errors import BufferFull, WouldDeadlock
from .intake import Intake, sender_closed
from .ledger import Wake
from .message import Message
from .route import Route

COMMIT_SECONDS = 60.0  # after this, a spool's disk is taken to have hung


@dataclass(eq=False, slots=True)
class Ticket:
    route: Route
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


class WaitingLine:
    """A ticket waits, is granted a place in the buffer, and is then claimed by its caller.

    Only the claim accepts the message, so a caller who is cancelled before it has sent nothing.
    """

    def __init__(
        self,
        directory: Directory,
        intake: Intake,
        wake_later: Callable[[Wake], None],
    ) -> None:
        self._directory = directory
        self._intake = intake
        self._wake_later = wake_later
        self._waiting: dict[Channel, OrderedDict[Ticket, None]] = {}
        self._granted: dict[Ticket, None] = {}
        self._numbers = count(1)

    def join(self, ticket: Ticket, now: float) -> bool:
        """Whether the caller must wait, and then claim. If not, the message is accepted."""
        message = ticket.message
        channel = self._intake.prepare(ticket.route, message.channel, 1, message._size, now)
        ticket.channel, ticket.number = channel, next(self._numbers)
        if self._intake.why_full(channel, 1, message._size) is None:
            if not self._must_pause(ticket):
                self._intake.offer(ticket.route, [message], now)
                return False
            self._grant(ticket, now)
        elif ticket.deadlock:
            raise ticket.deadlock
        else:
            line = self._waiting.setdefault(channel, OrderedDict())
            line[ticket] = None
            channel.waiting_puts += 1
            self._line_moved(channel, now)
        return True

    def _must_pause(self, ticket: Ticket) -> bool:
        return ticket.pause and ticket.channel.room_in_batch() <= 0

    def serve(self, now: float) -> None:
        intake = self._intake
        channels = self._waiting if intake.is_starved else intake.freed
        heads = [(head.number, head) for head in map(self._head, channels) if head]
        heapify(heads)
        intake.freed.clear()
        intake.is_starved = False
        while heads:
            ticket = heappop(heads)[1]
            channel, size = ticket.channel, ticket.message._size
            if intake.why_channel_is_full(channel, 1, size):
                continue
            intake.call_in_quotas(size, now)
            if intake.why_sender_is_full(size):
                intake.is_starved = True
                intake.seal_all(now)
                intake.hurry_for_room(channel, size)
                return
            self._leave_line(ticket)
            self._grant(ticket, now)
            if head := self._head(channel):
                heappush(heads, (head.number, head))

    def claim(self, ticket: Ticket, now: float) -> None:
        channel, name = ticket.channel, ticket.channel.name
        if ticket in self._granted:
            del self._granted[ticket], channel.entrance.unclaimed[ticket.message]
            channel.tally.enqueued += 1
            channel.series.tally.enqueued += 1
            self._directory.note_change(channel)
            if name not in self._intake.quotas:
                self._intake.grant_quota(channel, ticket.message, now)
        elif ticket in self._waiting.get(channel, ()):
            self.withdraw(ticket, now)
            error = BufferFull(f"channel {name!r} had no room in time; wait longer, or send less")
            raise self._intake.refuse(name, 1, error)
        else:
            raise self._intake.refuse(name, 1, sender_closed())

    def withdraw(self, ticket: Ticket, now: float) -> None:
        if not ticket.number:
            return  # it never joined
        channel, message = ticket.channel, ticket.message
        if ticket in self._granted:
            self._intake.seal(channel, now)
            del self._granted[ticket]
            self._intake.give_up_a_place(channel, message)
        elif ticket in self._waiting.get(channel, ()):
            self._leave_line(ticket)
        self._line_moved(channel, now)

    def turn_everyone_away(self, now: float) -> None:
        for ticket in [ticket for line in self._waiting.values() for ticket in line]:
            self._leave_line(ticket)
            self._directory.note_change(ticket.channel)
            self._wake_later(ticket.wake)
        for ticket in list(self._granted):
            self.withdraw(ticket, now)

    def _head(self, channel: Channel) -> Ticket | None:
        return next(iter(self._waiting.get(channel, ())), None)

    def _grant(self, ticket: Ticket, now: float) -> None:
        self._intake.hold_a_place(ticket.channel, ticket.message, now)
        self._granted[ticket] = ticket.channel.entrance.unclaimed[ticket.message] = None
        self._announce(ticket)

    def _announce(self, ticket: Ticket) -> None:
        self._wake_later(ticket.wake)

    def _leave_line(self, ticket: Ticket) -> None:
        channel = ticket.channel
        del self._waiting[channel][ticket]
        channel.waiting_puts -= 1
        if not channel.waiting_puts:
            del self._waiting[channel]

    def _line_moved(self, channel: Channel, now: float) -> None:
        self._directory.note_change(channel)
        self._intake.freed[channel] = None
        self.serve(now)
