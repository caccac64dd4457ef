"""Room with a spool: the file bounds what is accepted, and memory only what is being sent."""

from collections import Counter
from copy import copy

from .. import log_throttle
from ..binding import HandlerBinding
from ..engine.admission import Admission
from ..engine.channel import Channel
from ..engine.registry import ChannelRegistry
from ..engine.scheduler import Scheduler
from ..errors import BatchSenderError
from ..message import Message, explain_giving_up, total_size
from ..settings import MIB, SenderSettings
from .backlog import Backlog, Segment
from .binding import ROW_BYTES, UNWRITTEN, SpooledMessage, size_in_rows
from .journal import Journal, SpoolCompletions, notes_on, spooled

LEAST_UNWRITTEN_BYTES = 64 * MIB
MOST_ROWS_A_PAGE = 5000


class SpoolAdmission(Admission):
    """A channel's `pending` includes its backlog, so waiting and counting work as without one."""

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
        self.is_flowing = False  # new messages wait until older ones have been looked for
        self.needs_read: dict[Channel, None] = {}  # they have room for what is on disk
        self.needs_eviction: dict[Channel, None] = {}  # their new messages wait for room
        self.left_behind: Counter[Channel] = Counter()  # by the last close
        self._left_unwritten: list[tuple[Channel, list[SpooledMessage]]] = []
        self._most_unwritten = max(settings.max_total_bytes, LEAST_UNWRITTEN_BYTES)
        self._buffered_bytes = 0

    # Getting in.

    def _why_no_channel(self, channel: Channel | None) -> BatchSenderError | None:
        return super()._why_no_channel(channel) or copy(self.journal.trouble)

    def why_full(self, channel: Channel | None, count: int, size: int) -> str | None:
        return super().why_full(channel, count, size + ROW_BYTES * count)

    def why_channel_is_full(self, channel: Channel | None, count: int, size: int) -> str | None:
        return None

    def why_sender_is_full(self, size: int) -> str | None:
        journal, most = self.journal, self._settings.max_spool_bytes
        if journal.file_bytes + journal.unwritten_bytes + size > most:
            return f"the spool, with its failed messages, would pass max_spool_bytes={most}"
        if journal.unwritten_bytes + size > self._most_unwritten:
            return "messages come faster than the spool's disk takes them"
        return self._why_swamped()

    @property
    def is_short_of_room(self) -> bool:
        used = self.journal.file_bytes + self.journal.unwritten_bytes
        return used > self._settings.max_spool_bytes // 4

    def _free_bytes(self) -> int:
        most = min(self._settings.max_spool_bytes - self.journal.file_bytes, self._most_unwritten)
        return most - self.journal.unwritten_bytes - self._reserved_bytes

    def _room_to_reserve(self, channel: Channel, slot_size: int) -> int:
        if self.journal.trouble:
            return 0
        self.journal.ring(
            False
        )  # nobody says when a reservation fills, so the writer comes to look
        return self._free_bytes() // len(self._registry.busy) // (slot_size + ROW_BYTES)

    def reclaim_reserved_room(self, size: int, now: float) -> None:
        if size > self._free_bytes():
            self.drain_all(now)

    def _occupy(self, channel: Channel, messages: list[Message], size: int, accepted: bool) -> None:
        Backlog.of(channel)
        self.journal.ring(False)
        entries, before = spooled(messages), channel.pending
        row_bytes = size_in_rows(entries)
        try:
            super()._occupy(channel, messages, size, accepted)
        finally:  # with no call, so that a KeyboardInterrupt leaves both books changed or neither
            if channel.pending != before:
                self.journal.accepted += entries
                self.journal.unwritten_bytes += row_bytes
                self.needs_eviction[channel] = None

    def offer(
        self, binding: HandlerBinding, messages: list[Message], now: float, force: bool = False
    ) -> None:
        super().offer(binding, messages, now, force)
        self.advance(self._registry.channels[messages[0].channel])

    def drain(self, channel: Channel, now: float) -> None:
        if channel.name in self.reservations:
            super().drain(channel, now)
            self.advance(channel)

    def give_up_a_place(self, channel: Channel, message: Message) -> None:
        self.journal.gone += spooled([message])
        self.journal.ring(False)
        self._buffered_bytes += message._size  # it never got there, and release() cannot tell
        super().give_up_a_place(channel, message)

    def release(self, channel: Channel, messages: list[Message], size: int | None = None) -> None:
        size = total_size(messages) if size is None else size
        self._buffered_bytes -= size
        super().release(channel, messages, size)
        self.advance(channel)

    # From the backlog to the buffer.

    def room_in_memory(self, channel: Channel, promised: int = 0) -> tuple[int, int]:
        settings, backlog = self._settings, Backlog.of(channel)
        count = channel.pending - backlog.on_disk - len(backlog.messages)
        size = channel.pending_bytes - backlog.bytes_on_disk - backlog.bytes
        # Each channel keeps a little, or those that are down could stop all others.
        reserved = max(1, settings.max_total_bytes // settings.max_channels) - size
        shared = max(settings.max_total_bytes - self._buffered_bytes - promised, reserved)
        return settings.max_pending - count, min(settings.max_pending_bytes - size, shared)

    def advance(self, channel: Channel) -> None:
        backlog = Backlog.of(channel)
        if self.is_flowing and (backlog.segments or backlog.messages):
            self._fill_the_buffer(channel, backlog)
        if backlog.messages:
            self.needs_eviction[channel] = None
        else:
            self.needs_eviction.pop(channel, None)

    def _fill_the_buffer(self, channel: Channel, backlog: Backlog) -> None:
        room, room_bytes = self.room_in_memory(channel)
        if room <= 0 or room_bytes <= 0:
            self.hurry_for_room(channel, 0)
        elif self._completions.is_swamped:
            self.needs_read[channel] = None  # for the writer's next round
        elif backlog.segments:
            self.needs_read[channel] = None
            self.journal.ring(True)
        else:
            self._scheduler.review_later(channel)
            self._buffered_bytes += backlog.move_to(channel.buffer, room, room_bytes)

    def evict(self, channel: Channel, holder: int | None) -> None:
        """Leave on disk what is written and finds no room in the buffer."""
        self.advance(channel)
        backlog = Backlog.of(channel)
        evicted = [] if holder is None else backlog.evict(channel.name, holder)
        receipts = self._completions.receipts
        if len(backlog.awaited) > len(receipts):  # some send() was cancelled
            backlog.awaited = {row: m for row, m in backlog.awaited.items() if m in receipts}
        if receipts:
            backlog.awaited.update({each._row: each for each in evicted if each in receipts})
        self.advance(channel)

    def load(
        self, channel: Channel, segment: Segment, page: list[SpooledMessage], now: float
    ) -> None:
        """Put the next rows of the segment in the buffer. An empty page means that it has ended."""
        backlog = Backlog.of(channel)
        if segment not in backlog.segments:
            return  # the sender has closed
        if backlog.awaited:
            page = [backlog.awaited.pop(message._row, message) for message in page]
        size = total_size(page)
        backlog.resize(segment, -len(page), -size)
        self._buffered_bytes += size
        unusable: list[Message] = [message for message in page if message._history]
        channel.buffer.messages += [m for m in page if not m._history] if unusable else page
        channel.buffer.bytes += size
        if page:
            segment.after = page[-1]._row
        if not page or segment.after == segment.last:
            self._end(channel, segment, now)
        self._completions.give_up(channel, unusable)
        self.release(channel, unusable)

    def _end(self, channel: Channel, segment: Segment, now: float) -> None:
        backlog = Backlog.of(channel)
        backlog.segments.remove(segment)
        if missing := segment.count:  # someone has deleted rows by hand
            self.drain_all(now)  # as for any recount
            rows = [row for row in backlog.awaited if segment.after < row <= segment.last]
            self._finish_unseen(channel, segment, [backlog.awaited.pop(row) for row in rows])
            for tally in channel.tallies:
                tally.failed += missing
            self._completions.log.count(
                log_throttle.MISSING, channel, missing, "their rows were deleted"
            )

    def _finish_unseen(
        self, channel: Channel, segment: Segment, awaited: list[SpooledMessage]
    ) -> None:
        count, size = segment.count, segment.bytes
        Backlog.of(channel).resize(segment, -count, -size)
        channel.pending -= count
        channel.pending_bytes -= size
        self._bytes -= size
        self._completions.finish(list(awaited))
        self._completions.recount(len(awaited) - count, self.last_accepted_at)

    # Starting and closing.

    def adopt(self, segments: list[Segment], now: float) -> None:
        """Take on what other senders left, and what this one left when it last closed."""
        self.drain_all(now)  # or a flush would come to cover messages that are not counted yet
        while self.left_behind:
            channel, count = self.left_behind.popitem()
            self.count_as_enqueued(channel, -count)  # Otherwise they would count twice.
        for segment in segments:
            name, segment.adopted_at = segment.channel, self._stamp([], now)
            channel = self._registry.channels.get(name) or self._registry.open(name)
            Backlog.of(channel).adopt(segment)
            channel.pending += segment.count
            channel.pending_bytes += segment.bytes
            self._bytes += segment.bytes
            self.count_as_enqueued(channel, segment.count)
            self.note_change(channel)
            self._completions.recount(segment.count, self.last_accepted_at)
            self.advance(channel)

    def abandon(self, channel: Channel, in_flight: list[Message], waiting: list[Message]) -> None:
        """Nothing is given up: it stays in the file, and pending in the counts."""
        backlog, left = Backlog.of(channel), in_flight + waiting
        self.left_behind[channel] += channel.pending
        why = channel.condition.last_error or "there was no time to send them"
        self._completions.log.count(log_throttle.LEFT_BEHIND, channel, channel.pending, why)
        self.journal.left_behind += notes_on([message for message in left if message.last_error])
        self._buffered_bytes += backlog.bytes
        left, awaited = left + list(backlog.messages), list(backlog.awaited.values())
        self._left_unwritten.append((channel, [m for m in spooled(left) if m._row == UNWRITTEN]))
        explain_giving_up(
            filter(self._completions.receipts.__contains__, [*left, *awaited]),
            "the sender closed before it was confirmed; the spool keeps it for the next start",
        )
        self._completions.finish(left)
        for segment in backlog.segments:
            self._finish_unseen(channel, segment, awaited)
            awaited = []
        channel.clear()
        self.release(channel, left)

    def hand_back_the_unwritten(self, why: str) -> None:
        """The close's last commit is over. What it missed would be lost with the process."""
        while self._left_unwritten:
            channel, messages = self._left_unwritten.pop(0)
            unwritten: list[Message] = [each for each in messages if each._row == UNWRITTEN]
            explain_giving_up(unwritten, f"the sender closed, and the spool did not take it: {why}")
            self.left_behind[channel] -= len(unwritten)
            self._completions.recount(len(unwritten), self.last_accepted_at)
            self._completions.give_up(channel, unwritten, left_over=True)
