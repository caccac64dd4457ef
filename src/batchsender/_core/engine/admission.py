"""Admission control: which messages get room in the buffers, and which are refused or dropped."""

from collections.abc import Callable
from math import inf, nextafter
from typing import Any, TypeVar

from ..binding import HandlerBinding
from ..errors import BatchSenderError, BufferFull, NoHandler, SenderClosed
from ..message import Message, accepted_at, explain_giving_up, total_size
from ..settings import SenderSettings
from .channel import Channel
from .completion import Completions
from .planning import GATHER_SECONDS
from .registry import ChannelRegistry
from .reservation import Reservation
from .scheduler import Scheduler

T = TypeVar("T")

#: The most messages that one reservation takes.
MOST_SLOTS = 1000

#: Messages for one channel, with the binding that made them.
Offer = tuple[HandlerBinding, list[Message]]


class Admission:
    """Owns the room: each channel's `pending`, the reservations, and `enqueued` and `refused`.

    A message takes up room from its acceptance until `release`, in flight or not.
    """

    def __init__(
        self,
        settings: SenderSettings,
        registry: ChannelRegistry,
        scheduler: Scheduler,
        completions: Completions,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._scheduler = scheduler
        self._completions = completions
        self.is_closed = False
        #: By channel name. `enqueue` reads this without the lock.
        self.reservations: dict[str, Reservation] = {}
        #: It rises strictly, so a time also marks a place in the order of acceptance.
        self.last_accepted_at = -inf
        #: What is pending over all channels, and what the reservations may add to it.
        self._count = 0
        self._bytes = 0
        self._reserved_count = 0
        self._reserved_bytes = 0
        #: The channels in which a waiting `put` may now fit. PutWaiters pops them.
        self.freed: dict[Channel, None] = {}
        #: Set by PutWaiters while a `put` waits for the room that all channels share.
        self.shared_room_is_awaited = False
        self._counts_letters = True

    def open(self) -> None:
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True

    # Accepting and refusing.

    def offer(
        self, binding: HandlerBinding, messages: list[Message], now: float, force: bool = False
    ) -> None:
        """Accept them all, or raise. With `force`, the caller has been told yes already."""
        name, count = messages[0].channel, len(messages)
        size = messages[0]._size if count == 1 else total_size(messages)
        channel = self.prepare(binding, name, count, size, now, force)
        if why_full := self.why_full(channel, count, self.room_for(messages, size)):
            self.hurry_for_room(channel, size, count)
            if self._may_drop():
                if not self._drop_oldest(channel, count, size):
                    self._drop_newest(channel, messages, now)
                    return
            elif not force:
                raise self.refuse(name, count, buffer_full(why_full))
        self._stamp(messages, now)
        self._occupy(channel, messages, size, accepted=True)
        self.reserve(channel, messages[-1], now)

    def offer_together(self, offers: list[Offer], now: float) -> None:
        """Accept the messages of every channel, or raise. Each channel comes only once."""
        self.drain_all(now)
        try:
            if why_full := self._why_not_together(offers):
                raise buffer_full(why_full)
        except BatchSenderError as error:
            raise self.refuse_together(offers, error) from None
        for binding, messages in offers:
            self.offer(binding, messages, now, force=True)

    def _why_not_together(self, offers: list[Offer]) -> str | None:
        known, busy = self._registry.channels, self._registry.busy
        waking = sum(known.get(messages[0].channel) not in busy for _, messages in offers)
        if len(busy) + waking > self._settings.max_channels and not self.is_closed:
            raise self._too_many_channels()
        all_count = all_size = 0
        for _, messages in offers:
            channel = self._registry.channels.get(messages[0].channel)
            if refusal := self._why_no_channel(channel):
                raise refusal
            count, size = len(messages), self.room_for(messages, total_size(messages))
            all_count += count
            all_size += size
            why_full = self.why_full(channel, count, size)
            if why_full := why_full or self.why_sender_is_full(all_size, all_count):
                self._scheduler.end_every_linger(self.last_accepted_at)
                return None if self._may_drop() else why_full
        return None

    def refuse_together(self, offers: list[Offer], error: BatchSenderError) -> BatchSenderError:
        for _, messages in offers:
            self.refuse(messages[0].channel, len(messages), error)
        return error

    def foresee_refusal(self, messages: list[Message]) -> BatchSenderError | None:
        """A rough answer that only reads, for code that has interrupted a change."""
        channel = self._registry.channels.get(messages[0].channel)
        if refusal := self._why_no_channel(channel):
            return refusal
        why_full = self.why_full(
            channel, len(messages), self.room_for(messages, total_size(messages))
        )
        return buffer_full(why_full) if why_full and not self._may_drop() else None

    def refuse(self, name: str, count: int, error: BatchSenderError) -> BatchSenderError:
        """Count the refusal, and return the error for the caller to raise."""
        channel = self._registry.channels.get(name)
        for tally in channel.tallies if channel else [self._registry.labels.find(name).tally]:
            tally.refused += count
        return error

    def prepare(
        self,
        binding: HandlerBinding,
        name: str,
        count: int,
        size: int,
        now: float,
        force: bool = False,
    ) -> Channel:
        """Find or create the channel, and drain reservations to make the check for room exact."""
        channel = self._registry.channels.get(name)
        if not force and (refusal := self._why_no_channel(channel)):
            raise self.refuse(name, count, refusal)
        channel = channel or self._registry.open(name)
        if channel.binding is not binding and not force:
            raise NoHandler(f"channel {name!r} got a new handler during this call; call again")
        if self.reservations:
            self.drain(channel, now)
            self.reclaim_reserved_room(size, now, count)
        return channel

    def _why_no_channel(self, channel: Channel | None) -> BatchSenderError | None:
        if self.is_closed:
            return sender_closed()
        if channel is None and not self._registry.has_room_for_a_channel:
            return self._too_many_channels()
        return None

    def _too_many_channels(self) -> BufferFull:
        return BufferFull(
            f"all {self._settings.max_channels:,} channels have messages pending; "
            "use fewer channel names, or raise max_channels"
        )

    def room_for(self, messages: list[Message], size: int) -> int:
        """The bytes that these messages, of this size, need. A spool has another answer."""
        return size

    def for_a_handler(self, change: Callable[..., T], *args: Any) -> T:
        """Make a change for one of the sender's own handlers, with the letters not counted.

        An `on_failure` may enqueue its letters on another channel. It could never get rid of them
        if they took the room that it needs for that.
        """
        is_awaited, self.shared_room_is_awaited = self.shared_room_is_awaited, False
        self._counts_letters = False
        try:
            return change(*args)
        finally:
            self._counts_letters = True
            self.shared_room_is_awaited |= is_awaited

    def why_full(self, channel: Channel | None, count: int, size: int) -> str | None:
        """Room that a `put` is waiting for counts as taken."""
        if channel and channel.waiting_puts:
            return f"put() calls are waiting for room in channel {channel.name!r}"
        if self.shared_room_is_awaited:
            return "put() calls are waiting for room in the sender"
        why_full = self.why_channel_is_full(channel, count, size)
        return why_full or self.why_sender_is_full(size, count)

    def why_channel_is_full(self, channel: Channel | None, count: int, size: int) -> str | None:
        pending, pending_bytes = (channel.pending, channel.pending_bytes) if channel else (0, 0)
        if pending + count > self._settings.max_pending:
            limit = f"max_pending={self._settings.max_pending}"
        elif pending_bytes + size > self._settings.max_pending_bytes:
            limit = f"max_pending_bytes={self._settings.max_pending_bytes}"
        else:
            return None
        return f"{f'channel {channel.name!r}' if channel else 'the channel'} would pass {limit}"

    def why_sender_is_full(self, size: int, count: int = 1) -> str | None:
        unused_count, unused_bytes = self._unused_room()
        if size > unused_bytes:
            limit = f"max_total_bytes={self._settings.max_total_bytes}"
        elif count > unused_count:
            limit = f"max_total_pending={self._settings.max_total_pending}"
        else:
            return self._why_swamped()
        return self._why_swamped() or f"the sender would pass {limit}"

    def _unused_room(self) -> tuple[int, int]:
        """What waits for `on_failure` counts too, unless to drop a message must make room."""
        settings, failures = self._settings, self._completions.failures
        count = settings.max_total_pending - self._count
        size = settings.max_total_bytes - self._bytes
        if failures and self._counts_letters and settings.when_full == "raise":
            return count - failures.count, size - failures.bytes
        return count, size

    def _why_swamped(self) -> str | None:
        if self._counts_letters and self._completions.is_swamped:
            return "on_failure has fallen behind the messages that are given up"
        return None

    def hurry_for_room(self, channel: Channel, size: int, count: int = 1) -> None:
        """A caller that finds no room cannot fill a batch, so waiting for one gains nothing."""
        if self.why_sender_is_full(size, count) is None:
            self._scheduler.end_linger(channel, self.last_accepted_at)
        else:
            self._scheduler.end_every_linger(self.last_accepted_at)

    # The drop policies.

    def _may_drop(self) -> bool:
        return self._settings.when_full != "raise" and not self._completions.is_swamped

    def _drop_oldest(self, channel: Channel, count: int, size: int) -> bool:
        """Make room in the channel, unless that would take messages in flight or a put's turn."""
        if self._settings.when_full != "drop_oldest":
            return False
        if channel.waiting_puts or channel.buffer.unclaimed or self.shared_room_is_awaited:
            return False
        spare, spare_bytes = channel.not_in_flight()
        if self.why_full(channel, count - spare, size - spare_bytes):
            return False
        dropped = []
        while self.why_full(channel, count, size):
            dropped.append(channel.pop_oldest())
            self.release(channel, dropped[-1:])
        explain_giving_up(dropped, "dropped as the oldest, because the buffer was full")
        self._completions.give_up(channel, dropped)
        return True

    def _drop_newest(self, channel: Channel, messages: list[Message], now: float) -> None:
        self._stamp(messages, now)
        self._completions.unfinished += len(messages)
        self.count_as_enqueued(channel, len(messages))
        explain_giving_up(messages, "dropped on arrival, because the buffer was full")
        self._completions.give_up(channel, messages)

    # Taking room, and giving it back.

    def _stamp(self, messages: list[Message], now: float) -> float:
        moment = now if now > self.last_accepted_at else nextafter(self.last_accepted_at, inf)
        self.last_accepted_at = moment
        for message in messages:
            message._accepted_at = moment
        return moment

    def count_as_enqueued(self, channel: Channel, count: int) -> None:
        channel.tally.enqueued += count
        channel.series.tally.enqueued += count

    def hold_a_place(self, channel: Channel, message: Message, now: float) -> None:
        """For a `put` that is granted room. Its message is not accepted or sent until the claim."""
        self._stamp([message], now)
        self._occupy(channel, [message], message._size, accepted=False)
        channel.entrance.unclaimed[message] = None

    def claim_a_place(self, channel: Channel, message: Message, now: float) -> None:
        del channel.entrance.unclaimed[message]
        self.count_as_enqueued(channel, 1)
        self.note_change(channel)
        if channel.name not in self.reservations:
            self.reserve(channel, message, now)

    def give_up_a_place(self, channel: Channel, message: Message) -> None:
        channel.entrance.withdraw(message)
        self.release(channel, [message])
        self._completions.finish([message])

    def _occupy(self, channel: Channel, messages: list[Message], size: int, accepted: bool) -> None:
        count = len(messages)
        self._registry.set_busy(channel, True)
        self._scheduler.review_later(channel)
        # No call or loop follows, since those are where a KeyboardInterrupt can strike.
        channel.entrance.messages += messages
        channel.entrance.bytes += size
        channel.pending += count
        channel.pending_bytes += size
        self._count += count
        self._bytes += size
        self._completions.unfinished += count
        if accepted:
            channel.tally.enqueued += count
            channel.series.tally.enqueued += count

    def release(self, channel: Channel, messages: list[Message], size: int | None = None) -> None:
        """Give back the room of messages that have left the channel."""
        size = total_size(messages) if size is None else size
        channel.pending -= len(messages)
        channel.pending_bytes -= size
        self._count -= len(messages)
        self._bytes -= size
        channel.buffer.unblock(messages)
        if channel.waiting_puts:
            self.freed[channel] = None
        self.note_change(channel)

    def note_change(self, channel: Channel) -> None:
        self._registry.set_busy(channel, channel.pending > 0 or channel.waiting_puts > 0)
        self._scheduler.review_later(channel)

    def abandon(self, channel: Channel, in_flight: list[Message], waiting: list[Message]) -> None:
        """Empty the channel, at the end of a close."""
        explain_giving_up(in_flight, "in flight when the sender closed: outcome unknown")
        explain_giving_up(waiting, "the sender closed before it was sent")
        left = sorted(in_flight + waiting, key=accepted_at)
        self._completions.give_up(channel, left, left_over=True)
        channel.clear()
        self.release(channel, left)

    # Reservations.

    def reserve(self, channel: Channel, sample: Message, now: float) -> None:
        """Open a reservation for messages like the sample, which has just been accepted.

        The sample is what brings the scheduler to the channel, and so to the reservation. It ends
        one short of any limit, so that the message which reaches the limit is noticed.
        """
        waiting = max(len(channel.buffer.messages), len(channel.entrance.messages))
        gathers = channel.gathers(now)
        if not (gathers or channel.used_its_reservation or waiting >= 2):
            return  # A trickle would only pay for reservations that it does not use.
        if self.is_closed or channel.waiting_puts or self.shared_room_is_awaited:
            return
        # A larger message ends the reservation, so slots grow at once and shrink slowly.
        slot_size = max(sample._size * 9 // 8 + 8, channel.slot_size * 15 // 16)
        slot_size = channel.slot_size = min(slot_size, channel.binding.max_size)
        room = self._room_to_reserve(channel, slot_size)
        if gathers and (room_in_batch := channel.room_in_batch(slot_size)) > 0:
            room = min(room, room_in_batch)
        slots = min(room - 1, MOST_SLOTS)
        if slots > 0:
            opened_at = self._stamp([], now)
            reservation = Reservation(channel, slots, slot_size, opened_at, sample)
            self._reserved_count += slots
            self._reserved_bytes += slots * slot_size
            self.reservations[channel.name] = reservation

    def _room_to_reserve(self, channel: Channel, slot_size: int) -> int:
        """A channel gets no more than its share of the room that all channels share."""
        settings, channels = self._settings, len(self._registry.busy)
        unused_count, unused_bytes = self._unused_room()
        free_bytes = min(
            settings.max_pending_bytes - channel.pending_bytes,
            unused_bytes // channels,
            unused_bytes - self._reserved_bytes,
        )
        return min(
            settings.max_pending - channel.pending,
            unused_count // channels,
            unused_count - self._reserved_count,
            free_bytes // slot_size,
        )

    def drain(self, channel: Channel, now: float) -> None:
        """Close the channel's reservation, move its messages to the buffer, and refund the rest."""
        reservation = self.reservations.get(channel.name)
        if reservation is None:
            return
        messages = reservation.drain()
        if messages:
            if channel.destination.policy.max_age and now - reservation.opened_at > GATHER_SECONDS:
                self._stamp(
                    messages, now
                )  # Their true times are unknown, and none may expire early.
            self._occupy(channel, messages, total_size(messages), accepted=True)
        del self.reservations[channel.name]
        self._reserved_count -= reservation.capacity
        self._reserved_bytes -= reservation.capacity * reservation.slot_size
        channel.used_its_reservation = bool(messages)

    def reclaim_reserved_room(self, size: int, now: float, count: int = 1) -> None:
        """Drain every reservation if the sender seems to have no room for so much."""
        unused_count, unused_bytes = self._unused_room()
        if (
            self._reserved_bytes + size > unused_bytes
            or self._reserved_count + count > unused_count
        ):
            self.drain_all(now)

    def drain_all(self, now: float) -> None:
        for name in list(self.reservations):
            self.drain(self._registry.channels[name], now)


def buffer_full(why: str) -> BufferFull:
    return BufferFull(f"{why}; use put() to wait for room, or raise the limit")


def sender_closed() -> SenderClosed:
    return SenderClosed("the sender is closed, or was started before a fork; start() it first")
