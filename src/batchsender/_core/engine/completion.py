"""The one way out: every accepted message ends here, and whoever waits for it is told."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from operator import attrgetter

from .. import log_throttle
from ..handler import Outcome
from ..message import Message, accepted_at
from ..settings import MIB
from .channel import Attempt, Channel
from .failures import FailureBacklog

Wake = Callable[[], object]

#: How much of what `on_failure` has refused for good is kept for the close to hand back.
MOST_UNTAKEN = 100_000
MOST_UNTAKEN_BYTES = 32 * MIB


@dataclass(eq=False, slots=True)
class Watch:
    """A `flush` that waits for the messages accepted up to `until`, or a wait for idleness."""

    wake: Wake
    #: It ends, unmet, once all that it waits for has been failing for this long.
    patience: float = inf
    #: Why it has ended so.
    stall: str | None = None
    until: float = inf
    #: The unfinished messages that it covers and that no earlier flush does.
    remaining: int = 0
    is_met: bool = False
    #: For a flush: a message that it covers is lost, and no earlier flush has said so.
    has_lost: bool = False


@dataclass(eq=False, slots=True)
class Receipt:
    """A `send` that waits for its message."""

    wake: Wake
    was_sent: bool = False


_until = attrgetter("until")


class Completions:
    """Owns the `sent` and `failed` counts, the callers who wait, and the leftovers of a close."""

    #: Whether a message that is given up is safe even if no `on_failure` takes it.
    keeps_what_is_given_up = False

    def __init__(self, failures: FailureBacklog | None, wake_later: Callable[[Wake], None]) -> None:
        self.failures = failures
        self._wake_later = wake_later
        self.log = log_throttle.LogThrottle()
        #: The messages that are pending, or given up and not yet through `on_failure`.
        #: Admission adds to it in place, since a KeyboardInterrupt could strike at a method call.
        self.unfinished = 0
        #: A `send` adds and removes its own, which needs no lock.
        self.receipts: dict[Message, Receipt] = {}
        #: What the latest close could not hand over.
        self.leftovers: list[Message] = []
        self._is_closing = False
        #: A wait has told its caller that a close will hand the pending messages back.
        self._has_stalled = False
        #: What `on_failure` has refused for good since then. The next close hands it back.
        self._untaken: list[Message] = []
        self._untaken_bytes = 0
        #: When the newest lost message that no flush has reported was accepted.
        self._unreported_loss: float | None = None
        self._idle_watches: dict[Watch, None] = {}
        #: Oldest first. Each message counts for one of them, so a batch does not visit them all.
        self._flushes: list[Watch] = []
        self._covered_by_flushes = 0

    # Waiting.

    def watch_for_idle(self, watch: Watch) -> None:
        watch.is_met = not self.unfinished
        if not watch.is_met:
            self._idle_watches[watch] = None

    def watch_for_flush(self, watch: Watch, accepted_until: float) -> None:
        watch.until = accepted_until
        watch.has_lost = self._unreported_loss is not None
        watch.is_met = not self.unfinished
        if not watch.is_met:
            watch.remaining = self.unfinished - self._covered_by_flushes
            self._covered_by_flushes = self.unfinished
            self._flushes.append(watch)

    def unwatch(self, watch: Watch, has_answered: bool) -> None:
        """A flush that was cancelled or raised has reported no loss, so the next one must."""
        self._has_stalled |= watch.stall is not None and not self._is_closing
        loss = self._unreported_loss
        if has_answered and watch.has_lost and loss is not None and loss <= watch.until:
            self._unreported_loss = None
        self._idle_watches.pop(watch, None)
        flushes = self._flushes
        if watch.is_met or not flushes:
            return
        try:
            position = flushes.index(watch, bisect_left(flushes, watch.until, key=_until))
        except ValueError:
            return
        del flushes[position]
        if position < len(flushes):
            flushes[position].remaining += watch.remaining
        else:
            self._covered_by_flushes -= watch.remaining

    # Ending messages.

    def confirm(self, channel: Channel, messages: list[Message]) -> None:
        for tally in channel.tallies:
            tally.sent += len(messages)
        self.finish(messages, was_sent=True)

    def give_up(
        self, channel: Channel, messages: list[Message], *, left_over: bool = False
    ) -> None:
        """`left_over` means that a close has run out of time for them."""
        if not messages:
            return
        for tally in channel.tallies:
            tally.failed += len(messages)
        if self.failures is not None:
            self.failures.add(channel, messages)
            self.log.note(log_throttle.GIVEN_UP, channel, messages)
            return
        if self.keeps_what_is_given_up and not left_over:
            self.log.note(log_throttle.KEPT, channel, messages)
        else:
            self.log.note(log_throttle.LOST, channel, messages)
            self._note_loss(messages)
            if left_over or (self._has_stalled and self._is_closing):
                self.leftovers += messages
        self.finish(messages)

    def _note_loss(self, messages: list[Message]) -> None:
        self.note_loss_between(min(map(accepted_at, messages)), max(map(accepted_at, messages)))

    def note_loss_between(self, oldest: float, newest: float) -> None:
        """For lost messages that were accepted between these times."""
        for flush in self._flushes[bisect_left(self._flushes, oldest, key=_until) :]:
            flush.has_lost = True
        if self._unreported_loss is None or self._unreported_loss < newest:
            self._unreported_loss = newest

    def finish(self, messages: list[Message], *, was_sent: bool = False) -> None:
        self.unfinished -= len(messages)
        for message in messages if self.receipts else ():
            if receipt := self.receipts.pop(message, None):
                receipt.was_sent = was_sent
                self._wake_later(receipt.wake)
        if self._flushes:
            self._count_down(messages)
        if not self.unfinished:
            self._has_stalled = False
        if self._idle_watches and not self.unfinished:
            for watch in list(self._idle_watches):
                self._meet(watch)
            self._idle_watches.clear()

    def _count_down(self, messages: list[Message]) -> None:
        flushes = self._flushes
        times = sorted(map(accepted_at, messages))
        start = 0
        while start < len(times) and times[start] <= flushes[-1].until:
            flush = flushes[bisect_left(flushes, times[start], key=_until)]
            end = bisect_right(times, flush.until)
            flush.remaining -= end - start
            self._covered_by_flushes -= end - start
            start = end
        met = 0
        while met < len(flushes) and not flushes[met].remaining:
            self._meet(flushes[met])
            met += 1
        del flushes[:met]

    def _meet(self, watch: Watch) -> None:
        watch.is_met = True
        self._wake_later(watch.wake)

    def recount(self, change: int, accepted_until: float) -> None:
        """For messages that come or go unseen, as a spool's do. Each flush then covers them all."""
        self.unfinished += change
        for flush in self._flushes:
            flush.until = accepted_until
            flush.remaining = 0
        if self._flushes:
            self._flushes[0].remaining = self._covered_by_flushes = self.unfinished
        self.finish([])

    # on_failure.

    @property
    def is_swamped(self) -> bool:
        return self.failures is not None and self.failures.is_swamped

    def settle_dead_letters(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        """For the end of a call of `on_failure`."""
        if self.failures is None or not attempt.is_open:
            return
        if outcome.failed or outcome.delayed:
            letters = outcome.failed + outcome.delayed
            self.log.note(log_throttle.NOT_TAKEN_YET, attempt.channel, letters, outcome.error)
            self.stop_waiting_for_on_failure()
        taken, not_taken = self.failures.judge(attempt, outcome, now)
        self._lose(attempt.channel, not_taken, outcome.error)
        self.failures.end_attempt(attempt, taken + not_taken, now)
        self.finish([letter.payload for letter in taken + not_taken])

    def stop_waiting_for_on_failure(self) -> None:
        """A `send` whose message is given up waits for `on_failure` only while that works."""
        for message in list(self.receipts):
            if message.is_dead_letter and (receipt := self.receipts.pop(message, None)):
                self._wake_later(receipt.wake)

    def abandon_dead_letters(self) -> None:
        if self.failures is not None:
            for channel, letters in self.failures.abandon():
                self._lose(channel, letters, None)
                self.finish([letter.payload for letter in letters])

    def _lose(self, channel: Channel, letters: list[Message], error: BaseException | None) -> None:
        if not letters:
            return
        self.log.note(log_throttle.NOT_TAKEN, channel, letters, error)
        if messages := self.not_kept([letter.payload for letter in letters]):
            self._note_loss(messages)
            if self._is_closing:
                self.leftovers += messages
            else:
                self._keep_for_the_close(messages)

    def not_kept(self, given_up: list[Message]) -> list[Message]:
        """Those of them that no spool has."""
        return given_up

    def _keep_for_the_close(self, messages: list[Message]) -> None:
        for message in messages[: MOST_UNTAKEN - len(self._untaken)]:
            if self._untaken_bytes < MOST_UNTAKEN_BYTES:
                self._untaken.append(message)
                self._untaken_bytes += message._size

    # Closing.

    def begin_closing(self) -> None:
        self._is_closing = True
        self.leftovers = self._untaken
        self._untaken = []
        self._untaken_bytes = 0
        if self.failures is not None:
            self.failures.begin_closing()

    def reopen(self) -> None:
        self._is_closing = False
        if self.failures is not None:
            self.failures.scheduler.reopen()
