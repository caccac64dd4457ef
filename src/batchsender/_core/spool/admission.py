"""Admission with a spool: the file bounds what is accepted, and memory only what is being sent."""

from collections import Counter
from copy import copy
from math import inf
from typing import NamedTuple

from .. import log_throttle
from ..binding import HandlerBinding
from ..engine.admission import Admission, Offer
from ..engine.channel import Channel
from ..engine.registry import ChannelRegistry
from ..engine.scheduler import Scheduler
from ..errors import BatchSenderError
from ..log_throttle import Line
from ..message import Message, explain_giving_up, total_size
from ..settings import SenderSettings
from .backlog import Backlog, Segment
from .binding import (
    ROW_BYTES,
    SpooledMessage,
    size_in_rows,
    size_of_bodies,
    spooled,
    unwritten_among,
)
from .completion import SpoolCompletions
from .journal import Journal
from .pager import Pager

#: Buffers may fill the pager's budget. What waits to be written may bring it to this multiple.
MOST_BUDGETS = 1.5
ROWS_ARE_GONE = "their rows were deleted or damaged"


class Abandoned(NamedTuple):
    """What a close leaves of one channel."""

    channel: Channel
    in_memory: list[Message]
    count_only_on_disk: int
    why: str


class SpoolAdmission(Admission):
    """Also owns the pager, and the record of what a close left. It runs under the sender's lock.

    A channel's `pending` includes its backlog, so waiting and counting work as without a spool.
    """

    _completions: SpoolCompletions

    def __init__(
        self,
        settings: SenderSettings,
        registry: ChannelRegistry,
        scheduler: Scheduler,
        completions: SpoolCompletions,
        journal: Journal,
    ) -> None:
        super().__init__(settings, registry, scheduler, completions)
        self.journal = journal
        self.pager = Pager(settings, scheduler, completions, journal, self.hurry_for_room)
        #: How many messages the latest close left in the file.
        self.left_behind: Counter[Channel] = Counter()
        #: What a close has abandoned, until its last commit has succeeded or failed.
        self._abandoned: list[Abandoned] = []
        #: The size of the latest offer, if the file had no room for it.
        self._refused_bytes = 0

    # Accepting and refusing.

    def offer(
        self, binding: HandlerBinding, messages: list[Message], now: float, force: bool = False
    ) -> None:
        super().offer(binding, messages, now, force)
        self.pager.advance(self._registry.channels[messages[0].channel])

    def offer_together(self, offers: list[Offer], now: float) -> None:
        super().offer_together(offers, now)
        for _, messages in offers:
            self.journal.resubmitted += [each for each in spooled(messages) if each._is_resubmitted]

    def _why_no_channel(self, channel: Channel | None) -> BatchSenderError | None:
        return super()._why_no_channel(channel) or copy(self.journal.error)

    def room_for(self, messages: list[Message], size: int) -> int:
        return size_in_rows(spooled(messages))

    def why_channel_is_full(self, channel: Channel | None, count: int, size: int) -> str | None:
        return None  # What passes a channel's limits waits on disk.

    def why_sender_is_full(self, size: int, count: int = 1) -> str | None:
        journal = self.journal
        limit = self._settings.max_spool_bytes
        if journal.file_bytes + journal.unwritten_bytes + size > limit:
            self._refused_bytes = size
            return f"the spool, with its failed messages, would pass max_spool_bytes={limit}"
        self._refused_bytes = 0
        if size > self._free_memory():
            return "messages come faster than the spool's disk takes them"
        return self._why_swamped()

    @property
    def is_full_of_given_up(self) -> bool:
        """Whether the file is full, and sending would not empty it."""
        journal = self.journal
        limit = self._settings.max_spool_bytes
        wanted = max(self._refused_bytes, limit // 100)
        is_full = journal.file_bytes + journal.unwritten_bytes + wanted > limit
        return is_full and journal.given_up_count > 0 and self._bytes < journal.file_bytes // 4

    @property
    def needs_exact_file_size(self) -> bool:
        """Far from the limit an estimate will do, which keeps the writer's cycles short."""
        return self.is_filling_up(self.journal.file_bytes + self.journal.unwritten_bytes)

    def is_filling_up(self, file_bytes: int) -> bool:
        return file_bytes > self._settings.max_spool_bytes // 4

    # Taking room, and giving it back.

    def _occupy(self, channel: Channel, messages: list[Message], size: int, accepted: bool) -> None:
        Backlog.of(channel)  # The messages must enter the backlog, so it has to exist.
        self.journal.wake_writer(is_urgent=False)
        entries = spooled(messages)
        row_bytes = size_in_rows(entries)
        pending_before = channel.pending
        try:
            super()._occupy(channel, messages, size, accepted)
        finally:
            # No call follows, so after a KeyboardInterrupt the messages are in both the channel
            # and the journal, or in neither.
            if channel.pending != pending_before:
                self.journal.accepted += entries
                self.journal.unwritten_bytes += row_bytes
                self.pager.count_in_memory += channel.pending - pending_before
                self.pager.bytes_in_memory += size
                self.pager.needs_eviction[channel] = None

    def give_up_a_place(self, channel: Channel, message: Message) -> None:
        self.journal.add_removed([message])
        self.pager.charge(message._size)  # It never left the backlog, but `release` refunds it.
        super().give_up_a_place(channel, message)

    def release(self, channel: Channel, messages: list[Message], size: int | None = None) -> None:
        size = total_size(messages) if size is None else size
        self.pager.refund(size)
        self.pager.count_in_memory -= len(messages)
        self.pager.bytes_in_memory -= size
        super().release(channel, messages, size)
        self.pager.advance(channel)

    # Reservations.

    def _room_to_reserve(self, channel: Channel, slot_size: int) -> int:
        if self.journal.error:
            return 0
        # A reservation fills without telling anyone, so the writer has to come and drain it.
        self.journal.wake_writer(is_urgent=False)
        return self._free_bytes() // len(self._registry.busy) // (slot_size + ROW_BYTES)

    def _free_bytes(self) -> int:
        journal = self.journal
        in_file = self._settings.max_spool_bytes - journal.file_bytes - journal.unwritten_bytes
        return min(in_file, self._free_memory()) - self._reserved_bytes

    def _free_memory(self) -> int:
        return int(MOST_BUDGETS * self.pager.memory_budget) - self.pager.memory_used

    def reclaim_reserved_room(self, size: int, now: float, count: int = 1) -> None:
        if size > self._free_bytes():
            self.drain_all(now)

    def drain(self, channel: Channel, now: float) -> None:
        if channel.name in self.reservations:
            super().drain(channel, now)
            self.pager.advance(channel)

    # Messages from the file.

    def adopt(self, segments: list[Segment], now: float) -> None:
        """Take on what other senders left, and what this one left when it last closed."""
        self.drain_all(now)  # Otherwise a flush would come to cover messages that are not counted.
        while self.left_behind:
            channel, count = self.left_behind.popitem()
            self.count_as_enqueued(channel, -count)  # Otherwise they would count twice.
        for segment in segments:
            adopted_at = self._stamp([], now)
            name = segment.channel
            channel = self._registry.channels.get(name) or self._registry.open(name)
            Backlog.of(channel).adopt(segment, adopted_at)
            channel.pending += segment.count
            channel.pending_bytes += segment.bytes
            self._bytes += segment.bytes
            self.count_as_enqueued(channel, segment.count)
            self.note_change(channel)
            self._completions.recount(segment.count, self.last_accepted_at)
            self.pager.advance(channel)

    def load(
        self, channel: Channel, segment: Segment, page: list[SpooledMessage], now: float
    ) -> None:
        """Put the next rows of the segment in the buffer. An empty page means that it has ended."""
        if segment not in Backlog.of(channel).segments:
            return  # The sender closed during the read.
        page = Backlog.of(channel).take_page(segment, page)
        self._count_as_moved(channel, page, into_memory=True)
        rejected = self.pager.load(channel, page)
        if not page or segment.after == segment.last:
            self._end_segment(channel, segment, now)
        self._completions.give_up(channel, rejected)
        self.release(channel, rejected)

    def evict(self, channel: Channel, holder: int | None) -> None:
        self._count_as_moved(channel, self.pager.evict(channel, holder), into_memory=False)
        self.pager.advance(channel)

    def _count_as_moved(
        self, channel: Channel, messages: list[SpooledMessage], *, into_memory: bool
    ) -> None:
        sign, size = 1 if into_memory else -1, total_size(messages)
        self.pager.count_in_memory += sign * len(messages)
        self.pager.bytes_in_memory += sign * size
        growth = sign * (size - size_of_bodies(messages))
        channel.pending_bytes += growth
        self._bytes += growth

    def _end_segment(self, channel: Channel, segment: Segment, now: float) -> None:
        backlog = Backlog.of(channel)
        backlog.remove(segment)
        if missing := segment.count:
            self.drain_all(now)  # A recount needs this, for the same reason as in `adopt`.
            self._completions.count_as_missing(channel, missing, ROWS_ARE_GONE)
            self._finish_unread(channel, segment, backlog.take_awaited_in(segment))

    def _disown(self, channel: Channel, segment: Segment, now: float) -> None:
        """Stop counting rows that are now another sender's to send."""
        self.drain_all(now)  # A recount needs this, for the same reason as in `adopt`.
        backlog = Backlog.of(channel)
        backlog.remove(segment)
        awaited = backlog.take_awaited_in(segment)
        explain_giving_up(awaited, "another process took it over from the spool, and will send it")
        self.count_as_enqueued(channel, -segment.count)
        self._finish_unread(channel, segment, awaited)
        self.note_change(channel)

    def disown_adopted(self, now: float) -> None:
        """For a start that failed, before any of those rows was read."""
        for channel in list(self._registry.busy):
            for segment in list(Backlog.of(channel).segments):
                if segment.adopted_at < inf:
                    self._disown(channel, segment, now)

    def _finish_unread(
        self, channel: Channel, segment: Segment, awaited: list[SpooledMessage]
    ) -> None:
        """Stop counting the rest of the segment as pending, and wake the sends of `awaited`."""
        count = segment.count
        size = segment.bytes
        Backlog.of(channel).write_off(segment)
        channel.pending -= count
        channel.pending_bytes -= size
        self._bytes -= size
        self._completions.finish(list(awaited))
        self._completions.recount(len(awaited) - count, self.last_accepted_at)

    # Repairs.

    def messages_in_memory(self) -> list[SpooledMessage]:
        messages: list[Message] = [*self.journal.ended()]
        for channel in self._registry.busy:
            backlog = Backlog.of(channel)
            in_flight, waiting = channel.all_messages()
            messages += [*in_flight, *waiting, *backlog.messages, *backlog.awaited.values()]
        for abandoned in self._abandoned:
            messages += abandoned.in_memory
        return spooled(messages)

    def renumber(self, shift: int, holders: dict[int, int], now: float) -> None:
        """`holders` has the new id of each holder that no other sender has taken over."""
        for channel in list(self._registry.busy):
            backlog = Backlog.of(channel)
            for segment in list(backlog.segments):
                if segment.holder not in holders:
                    self._disown(channel, segment, now)
            backlog.renumber(shift, holders)
            self.pager.advance(channel)

    # Closing.

    def abandon(self, channel: Channel, in_flight: list[Message], waiting: list[Message]) -> None:
        """Nothing is given up. The messages stay in the file, and in the counts as pending."""
        backlog = Backlog.of(channel)
        self.left_behind[channel] += channel.pending
        why = channel.condition.last_error or "there was no time to send them"
        buffered = in_flight + waiting
        self.journal.add_left_behind([message for message in buffered if message.last_error])
        self.pager.charge(backlog.bytes)  # They never left the backlog, but `release` refunds them.
        in_memory = buffered + list(backlog.messages)
        awaited = list(backlog.awaited.values())
        only_on_disk = backlog.count_on_disk - len(awaited)
        self._abandoned.append(Abandoned(channel, [*in_memory, *awaited], only_on_disk, why))
        explain_giving_up(
            filter(self._completions.receipts.__contains__, [*in_memory, *awaited]),
            "the sender closed before it was confirmed; the spool keeps it for the next start",
        )
        self._completions.finish(in_memory)
        for segment in backlog.segments:
            self._finish_unread(channel, segment, awaited)
            awaited = []  # The first segment has finished them all.
        channel.clear()
        self.release(channel, in_memory)

    def hand_back_given_up(self, messages: list[Message]) -> None:
        self._completions.hand_back_given_up(messages)

    def give_up_the_unwritten(self, why: str, rows_are_lost: bool = False) -> list[Line]:
        """For after a close's last commit. What that missed would be lost with the process.

        Return the log lines that say what the file does keep.
        """
        log = log_throttle.LogThrottle()
        while self._abandoned:
            channel, messages, on_disk, why_unsent = self._abandoned.pop(0)
            unwritten = unwritten_among(messages)
            explain_giving_up(unwritten, f"the sender closed, and the spool did not take it: {why}")
            self.left_behind[channel] -= len(unwritten)
            self._completions.recount(len(unwritten), self.last_accepted_at)
            self._completions.give_up(channel, unwritten, left_over=True)
            missing = on_disk if rows_are_lost else 0
            if missing:
                self.left_behind[channel] -= missing
                self._completions.count_as_missing(channel, missing, why)
            if kept := len(messages) - len(unwritten) + on_disk - missing:
                log.count(log_throttle.LEFT_BEHIND, channel, kept, why_unsent)
        return log.take_lines(0, everything=True)
