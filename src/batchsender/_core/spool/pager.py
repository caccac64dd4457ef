"""Paging: which of a spool's messages are in memory, and which are only on disk."""

from collections.abc import Callable
from typing import NamedTuple

from ..engine.channel import Channel
from ..engine.completion import Completions
from ..engine.scheduler import Scheduler
from ..message import Message, total_size
from ..settings import MIB, SenderSettings
from .backlog import Backlog, Segment
from .binding import SpooledMessage
from .journal import Journal

MOST_ROWS_IN_A_PAGE = 5000
#: About how much larger than its body a message is in memory, once its JSON is decoded.
GROWTH_IN_MEMORY = 8
#: What each message takes in memory beyond its size: its own object, its id and its row's number.
MESSAGE_BYTES = 300
#: At least this much may be in memory, however small `max_total_bytes` is.
LEAST_MEMORY_BYTES = 64 * MIB
#: Past this multiple of the budget, a channel's guaranteed room is only for messages that fit it.
OVERDRAWN_BUDGETS = 1.1


class PageRequest(NamedTuple):
    """Asks the writer for the first rows of a segment."""

    channel: Channel
    segment: Segment
    most_rows: int
    most_bytes: int


class Pager:
    """Owns the memory budget, and moves messages from each channel's backlog to its buffer.

    It runs under the sender's lock and does no I/O. It lists the channels that need a read or an
    eviction, and the writer serves them in its next cycle.
    """

    def __init__(
        self,
        settings: SenderSettings,
        scheduler: Scheduler,
        completions: Completions,
        journal: Journal,
        hurry_for_room: Callable[[Channel, int], None],
    ) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._completions = completions
        self._journal = journal
        self._hurry_for_room = hurry_for_room
        #: New messages stay in the backlogs until the file has been searched for older ones.
        self.is_paused = True
        #: The channels that have room for their next messages.
        self.needs_read: dict[Channel, None] = {}
        #: The channels whose new messages found no room. SpoolAdmission adds to it in place, since
        #: a KeyboardInterrupt could strike at a method call.
        self.needs_eviction: dict[Channel, None] = {}
        #: The size of the messages that have left a backlog and are still pending.
        self._buffered_bytes = 0
        #: All pending messages that are in memory, in a backlog or past it. SpoolAdmission counts
        #: them in and out.
        self.count_in_memory = 0
        self.bytes_in_memory = 0
        self.memory_budget = max(settings.max_total_bytes, LEAST_MEMORY_BYTES)

    def pause(self) -> None:
        self.is_paused = True

    def resume(self, channels: list[Channel]) -> None:
        self.is_paused = False
        for channel in channels:
            self.advance(channel)

    # The budget.

    def charge(self, size: int) -> None:
        self._buffered_bytes += size

    def refund(self, size: int) -> None:
        self._buffered_bytes -= size

    @property
    def memory_used(self) -> int:
        return self.bytes_in_memory + MESSAGE_BYTES * self.count_in_memory

    def _room_in_memory(self, channel: Channel, promised_bytes: int = 0) -> tuple[int, int]:
        """How many more messages, and how many more bytes, the channel's buffer may take."""
        settings = self._settings
        backlog = Backlog.of(channel)
        count = channel.pending - backlog.count_on_disk - len(backlog.messages)
        size = channel.pending_bytes - backlog.bytes_on_disk - backlog.bytes
        # Each channel is guaranteed a little. Otherwise those that are down could stop the others.
        own_count = max(1, settings.max_total_pending // settings.max_channels) - count
        own_bytes = max(1, settings.max_total_bytes // settings.max_channels) - size
        if self.memory_used > OVERDRAWN_BUDGETS * self.memory_budget:
            # The last message may pass a limit. With many channels, large ones would add up.
            own_bytes -= backlog.size_of_the_next()
        shared_count = settings.max_total_pending - self.count_in_memory + len(backlog.messages)
        shared_bytes = min(
            settings.max_total_bytes - self._buffered_bytes, self.memory_budget - self.memory_used
        )
        return (
            min(settings.max_pending - count, max(shared_count, own_count)),
            min(settings.max_pending_bytes - size, max(shared_bytes - promised_bytes, own_bytes)),
        )

    # New messages.

    def advance(self, channel: Channel) -> None:
        """Move to the buffer what fits, and note whether the rest needs a read or an eviction."""
        backlog = Backlog.of(channel)
        if not self.is_paused and (backlog.segments or backlog.messages):
            self._fill_the_buffer(channel, backlog)
        if backlog.messages:
            self.needs_eviction[channel] = None
        else:
            self.needs_eviction.pop(channel, None)

    def _fill_the_buffer(self, channel: Channel, backlog: Backlog) -> None:
        room, room_bytes = self._room_in_memory(channel)
        if room <= 0 or room_bytes <= 0:
            self._hurry_for_room(channel, 0)
            if channel.pending == backlog.count_on_disk + len(backlog.messages):
                self.needs_read[channel] = None  # No call of its own will end, and free some room.
        elif self._completions.is_swamped:
            self.needs_read[channel] = None  # This makes the writer's next cycle try again.
        elif backlog.segments:
            self.needs_read[channel] = None
            self._journal.wake_writer(is_urgent=True)
        else:
            self._scheduler.review_later(channel)
            self._buffered_bytes += backlog.move_to(channel.buffer, room, room_bytes)

    def evict(self, channel: Channel, holder: int | None) -> list[SpooledMessage]:
        """Leave on disk what is written and finds no room. With no holder, nothing is written."""
        self.advance(channel)
        backlog = Backlog.of(channel)
        evicted = [] if holder is None else backlog.evict(channel.name, holder)
        backlog.keep_awaited(evicted, self._completions.receipts)
        return evicted

    # Messages on disk.

    def plan_reads(self) -> tuple[list[PageRequest], list[Channel]]:
        """Empty `needs_read`. Return the pages to read, and the channels that get none for now."""
        channels = self.needs_read
        self.needs_read = {}
        requests = []
        passed_over = []
        promised_bytes = 0
        for channel in channels:
            room, room_bytes = self._room_in_memory(channel, promised_bytes)
            segments = Backlog.of(channel).segments
            if segments and room > 0 and room_bytes > 0 and not self._completions.is_swamped:
                most_rows = min(room, MOST_ROWS_IN_A_PAGE)
                requests.append(PageRequest(channel, segments[0], most_rows, room_bytes))
                expected = segments[0].bytes + MESSAGE_BYTES * segments[0].count
                promised_bytes += min(room_bytes, GROWTH_IN_MEMORY * expected)
            else:
                passed_over.append(channel)
        return requests, passed_over

    def load(self, channel: Channel, page: list[SpooledMessage]) -> list[Message]:
        """Put the page in the buffer, except for the messages that `restore` rejected.

        Return those. They are charged too, so the caller releases them like any others.
        """
        size = total_size(page)
        self._buffered_bytes += size
        rejected: list[Message] = [message for message in page if message._history]
        if rejected:
            page = [message for message in page if not message._history]
        channel.buffer.messages += page
        channel.buffer.bytes += size
        return rejected
