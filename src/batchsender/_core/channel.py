"""One channel: which of its messages go next, and when."""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf

from .backoff import Backoff, Progress
from .buffer import Buffer, OrderedBuffer
from .fairness import Share
from .handler import Outcome
from .message import Message, history_of, total_size
from .retry import Batch, Retries
from .route import Route
from .settings import RetryPolicy, SenderSettings
from .stats import Load, Series, Tally

GATHER_SECONDS = 0.1  # how long messages gather behind a running call


@dataclass(eq=False, slots=True)
class Call:
    """One attempt at one batch."""

    channel: Channel
    batch: Batch
    messages: list[Message]
    started_at: float
    is_fresh: bool
    is_probe: bool
    progress: Progress  # the channel's, when the call began
    size: int = 0

    @property
    def tests_the_destination(self) -> bool:
        """False for a retry that the channel has delivered past: it may be the fault itself."""
        failed_after = self.batch.first_failed_after
        return failed_after is None or failed_after == self.progress.deliveries

    @property
    def is_open(self) -> bool:
        """False once it is settled, or abandoned by a close."""
        return self in self.channel.calls


class Channel:
    def __init__(self, name: str, route: Route, series: Series, settings: SenderSettings) -> None:
        self.name = name
        self.route = route
        self.series = series
        self.tally = Tally()
        self.tallies = (self.tally, series.tally)
        self.share = Share(self)
        self.pending = 0  # all that take up room: buffered, in flight or waiting to retry
        self.pending_bytes = 0
        self.waiting_puts = 0
        self.linger_ends_for = -inf  # messages accepted up to this time do not linger
        self.timer_at = inf
        self._settings = settings
        self._retried_last = False
        self.clear()

    def clear(self) -> None:
        self.buffer = (OrderedBuffer if self.route.ordered else Buffer)(self.route)
        self.retries = Retries(self.route.ordered)
        self.backoff = Backoff()
        self.calls: list[Call] = []
        self._oldest_first: list[tuple[float, int, MutableSequence[Message]]] | None = None

    def due_at(self, closing: bool) -> float:
        """When the next call may start; infinity if something else must happen first."""
        return min(self._fresh_due_at(closing), self._retry_due_at())

    def _fresh_due_at(self, closing: bool) -> float:
        oldest = self.buffer.oldest_sendable()
        if oldest is None or (self.calls and self.route.ordered):
            return inf
        if self.backoff.is_down and any(call.tests_the_destination for call in self.calls):
            return inf
        wait = 0.0
        if not closing and self.room_in_batch() > 0:
            if oldest._accepted_at > self.linger_ends_for and not self._is_full():
                wait = self._settings.linger
            if any(call.is_fresh for call in self.calls):
                wait = max(wait, GATHER_SECONDS)
        return max(oldest._accepted_at + wait if wait else -inf, self.backoff.fresh_at)

    def _retry_due_at(self) -> float:
        one_at_a_time = self.route.ordered or self.backoff.is_down
        if not self.retries.waiting or (self.calls and one_at_a_time):
            return inf
        # Retries leave half of the slots alone, so that slow failures delay no fresh message.
        allowed = 1 if self.backoff.failures else max(1, self._settings.max_concurrency // 2)
        if sum(not call.is_fresh for call in self.calls) >= allowed:
            return inf
        return max(self.retries.due_at(), self.backoff.retry_at)

    def _is_full(self) -> bool:
        return (
            self.waiting_puts > 0
            or self.pending >= self._settings.max_pending
            or self.pending_bytes >= self._settings.max_pending_bytes
        )

    def room_in_batch(self, message_size: int = 1) -> int:
        """How many more messages make a full batch; 0 or less when one waits."""
        waiting_bytes = self.pending_bytes - sum(call.size for call in self.calls)
        return min(
            self.route.batch_size - len(self.buffer.messages),
            -((waiting_bytes - self.route.batch_bytes) // message_size),
        )

    def begin_call(self, now: float, closing: bool) -> Call:
        """Retries and fresh messages take turns. The call is empty if its messages have gone."""
        retry = self._retry_due_at() <= now
        if retry and self._retried_last and self._fresh_due_at(closing) <= now:
            retry = False
        self._retried_last = retry
        self._oldest_first = None
        progress = self.backoff.progress
        batch = self.retries.next_due(now) if retry else Batch([], progress.deliveries)
        call = Call(
            self, batch, batch.messages, now, not retry, self.backoff.failures > 0, progress
        )
        self.calls.append(call)
        if retry:
            del self.retries.waiting[batch]
            for message in batch.messages:
                history = history_of(message)
                history.retry_count, history.verdict = batch.attempts, None
            for tally in self.tallies:
                tally.retried += len(batch.messages)
        else:
            self.buffer.move_batch_to(batch.messages)
        batch.attempts += 1
        call.size = total_size(batch.messages)
        return call

    def end_call(
        self, call: Call, outcome: Outcome, policy: RetryPolicy, now: float, jitter: float
    ) -> tuple[list[Message], list[Message]]:
        """Return the messages that are now sent, and those that are now given up."""
        self._oldest_first = None
        sent, progress = outcome.sent, call.progress
        if sent:
            if self.backoff.is_down:
                self.retries.make_due()
            self.backoff.delivered(now, policy)
            progress = self.backoff.progress
        elif outcome.failed:
            self.backoff.failed(now, policy, jitter, fresh=call.is_fresh, probe=call.is_probe)
        if call.is_fresh and not outcome.failed:
            return sent, outcome.rejected

        if call.is_fresh:
            call.batch.first_failed_after = self.backoff.progress.deliveries - bool(sent)
        given_up = self.retries.judge(call.batch, outcome, progress, policy, now, jitter)
        if sent and self.route.ordered and self.route.ordering == "resend_after_failure":
            sent = _resend_followers(call, sent)
            self.buffer.block(call.batch.messages)
        self.buffer.block(outcome.failed)
        return sent, outcome.rejected + given_up

    @property
    def has_failing_messages(self) -> bool:
        return bool(self.retries.waiting) or any(not call.is_fresh for call in self.calls)

    def waiting_queues(self) -> Iterator[MutableSequence[Message]]:
        """Every run of messages that is not in flight, each with its oldest first."""
        for batch in self.retries.waiting:
            yield batch.messages
        yield from self.buffer.queues()

    def pop_oldest(self) -> Message:
        if self._oldest_first is None:
            queues = enumerate(filter(None, self.waiting_queues()))
            self._oldest_first = sorted((q[0]._accepted_at, n, q) for n, q in queues)
        if not self._oldest_first:  # all that waits has come since
            return self.buffer.messages.popleft()
        _, number, queue = heappop(self._oldest_first)
        oldest = queue[0]
        del queue[0]
        if queue:
            heappush(self._oldest_first, (queue[0]._accepted_at, number, queue))
        return oldest

    def pop_older_than(self, moment: float) -> list[Message]:
        old = []
        for queue in self.waiting_queues():
            while (
                queue and queue[0]._accepted_at <= moment and queue[0] not in self.buffer.unclaimed
            ):
                old.append(queue[0])
                del queue[0]
        return old

    def load(self, now: float) -> Load:
        if not self.pending:
            return Load()
        queues = (*self.waiting_queues(), *(call.messages for call in self.calls))
        oldest = min((queue[0]._accepted_at for queue in queues if queue), default=now)
        return Load(self.pending_bytes, max(0.0, now - oldest), len(self.calls))


def _resend_followers(call: Call, confirmed: list[Message]) -> list[Message]:
    """Add to the retry each confirmed message that passed a failed one of its key."""
    retried, was_confirmed = set(call.batch.messages), set(confirmed)
    failed_keys = set()
    again, sent = [], []
    for message in call.messages:
        if message in retried:
            failed_keys.add(message.key)
            again.append(message)
        elif message in was_confirmed and message.key in failed_keys:
            again.append(message.defer("an earlier message of its key failed"))
        elif message in was_confirmed:
            sent.append(message)
    call.batch.messages = again
    return sent
