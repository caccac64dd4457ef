"""One channel: which of its messages go next, and when."""

from collections.abc import Iterator, MutableSequence
from heapq import heappop, heappush
from math import inf

from ..binding import HandlerBinding
from ..handler import Outcome
from ..health import Condition
from ..message import Message, explain_giving_up, history_of, newest_history, total_size
from ..settings import RetryPolicy, SenderSettings
from ..stats import Load, Series, Tally
from .attempt import Attempt, Source
from .backoff import Backoff
from .buffer import Buffer, OrderedBuffer
from .fairness import Share
from .ordering import keep_keys_together, resend_followers, retry_instead_of_postponing
from .retry import Batch, Retries
from .throttle import ThrottleQueues, teach, throttled_among

GATHER_SECONDS = 0.1  # how long messages gather behind a running call


class Channel:
    def __init__(
        self, name: str, binding: HandlerBinding, series: Series, settings: SenderSettings
    ) -> None:
        self.name = name
        self.binding = binding
        self.series = series
        self.tally = Tally()
        self.tallies = (self.tally, series.tally)
        self.share = Share(self)
        self.condition = Condition(settings.handler_timeout)
        self.pending = 0  # all that take up room: buffered, in flight or waiting to retry
        self.pending_bytes = 0
        self.waiting_puts = 0
        self.slot_size = 0  # of its last reservation
        self.used_its_quota = False
        self.linger_ends_for = -inf  # messages accepted up to this time do not linger
        self.timer_at = inf
        self.is_gathering = False  # the scheduler has seen its buffer, and lets it wait
        self._settings = settings
        self._sources: list[Source] = ["retries", "gates", "buffer"]  # whose turn it is first
        self.clear()

    def clear(self) -> None:
        self.buffer = (OrderedBuffer if self.binding.ordered else Buffer)(self.binding)
        self.entrance = self.buffer  # where new messages go; a spool puts its backlog in between
        self.retries = Retries(self.binding.ordered)
        self.gates = ThrottleQueues(self.binding)
        self.backoff = Backoff()
        self.calls: list[Attempt] = []
        self._oldest_first: list[tuple[float, int, MutableSequence[Message]]] | None = None

    def due_at(self, closing: bool) -> float:
        """When the next call may start; infinity if something else must happen first."""
        if self.calls and self.binding.ordered:
            return inf
        if not (self.retries.waiting or self.gates.queues or self.backoff.failures):
            return self._buffer_due_at(closing)
        return min(self._due_at(source, closing) for source in self._sources)

    def _due_at(self, source: Source, closing: bool) -> float:
        if source == "retries":
            return self._retry_due_at()
        if self.backoff.is_down and any(call.tests_the_destination for call in self.calls):
            return inf
        due_at = self.gates.due_at() if source == "gates" else self._buffer_due_at(closing)
        return max(due_at, self.backoff.fresh_at)

    def _buffer_due_at(self, closing: bool) -> float:
        oldest = self.buffer.oldest_sendable()
        if oldest is None:
            return inf
        wait = self._settings.linger
        if wait and (oldest._accepted_at <= self.linger_ends_for or self._is_full()):
            wait = 0
        if self.calls and any(call.source == "buffer" for call in self.calls):
            wait = max(wait, GATHER_SECONDS)
        if not wait or closing or self.room_in_batch() <= 0:
            return -inf
        return oldest._accepted_at + wait

    def _retry_due_at(self) -> float:
        if self.calls and self.backoff.is_down:
            return inf
        # Retries leave half of the slots alone, so that slow failures delay no fresh message.
        allowed = 1 if self.backoff.failures else max(1, self._settings.max_concurrency // 2)
        if sum(call.source == "retries" for call in self.calls) >= allowed:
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
        buffered_bytes = min(self.buffer.bytes, self.pending_bytes)
        return min(
            self.binding.batch_size - len(self.buffer.messages),
            -((buffered_bytes - self.binding.batch_bytes) // message_size),
        )

    def begin_call(self, now: float, closing: bool) -> Attempt:
        """The sources that are due take turns. The call is empty if its messages have gone."""
        source: Source = "buffer"
        if self.retries.waiting or self.gates.queues:
            source = next(each for each in self._sources if self._due_at(each, closing) <= now)
            self._sources.remove(source)
            self._sources.append(source)
        self._oldest_first = None
        progress, is_retry = self.backoff.progress, source == "retries"
        batch = self.retries.next_due(now) if is_retry else Batch([], progress.deliveries)
        call = Attempt(
            self, source, batch, batch.messages, now, self.backoff.failures > 0, progress
        )
        self.calls.append(call)
        if source == "buffer":
            self.is_gathering, call.unmarked_at = False, newest_history()
            call.size = self.buffer.move_batch_to(batch.messages, self.not_in_flight())
        else:
            if is_retry:
                del self.retries.waiting[batch]
            else:
                call.turns = self.gates.move_batch_to(batch.messages, now)
            call.size = total_size(batch.messages)
            self._count_retries(batch, is_retry)
        batch.attempts += 1
        return call

    def not_in_flight(self) -> tuple[int, int]:
        """The number and the size of the messages that are not in flight."""
        count, size = self.pending, self.pending_bytes
        for call in self.calls:
            count, size = count - len(call.messages), size - call.size
        return count, size

    def _count_retries(self, batch: Batch, is_retry: bool) -> None:
        retried = 0
        for history in map(history_of, batch.messages):
            if is_retry:
                history.retry_count, history.pace = max(history.retry_count, batch.attempts), None
            elif history.verdict == "throttled":
                history.retry_count += 1
            retried += history.verdict != "postponed"
            history.verdict = None
        for tally in self.tallies:
            tally.retried += retried
        if not is_retry:
            batch.attempts = min((message.retry_count for message in batch.messages), default=0)

    def end_call(
        self, call: Attempt, outcome: Outcome, policy: RetryPolicy, now: float, jitter: float
    ) -> tuple[list[Message], list[Message]]:
        """Return the messages that are now sent, and those that are now given up."""
        self._oldest_first = None
        is_retry, progress = call.source == "retries", call.progress
        sent, given_up = outcome.sent, outcome.rejected
        if sent:
            if self.backoff.is_down:
                self.retries.make_due()
            self.backoff.delivered(now, policy)
            progress = self.backoff.progress
        elif outcome.failed:
            self.backoff.failed(now, policy, jitter, fresh=not is_retry, probe=call.is_probe)

        if call.source == "gates" or outcome.postponed:
            turns = call.turns if call.turns and outcome.error is None else {}
            teach(turns, throttled_among(outcome.postponed), now)
            if call.batch.successor is not None:
                outcome = retry_instead_of_postponing(call.messages, outcome)
            elif self.binding.ordered:
                followers = self.gates.pop_followers(outcome.failed + outcome.postponed)
                outcome = keep_keys_together(call.messages, outcome, followers)
            given_up = given_up + self._postpone(outcome.postponed, policy)

        if is_retry or outcome.failed:
            batch = call.batch
            if not is_retry:
                batch.first_failed_after = self.backoff.progress.deliveries - bool(sent)
            given_up = given_up + self.retries.judge(batch, outcome, progress, policy, now, jitter)
            if sent and self.binding.ordered and self.binding.ordering == "resend_after_failure":
                batch.messages, sent = resend_followers(call.messages, batch.messages, sent)
                self.buffer.block(batch.messages)
            self.buffer.block(outcome.failed)
        return sent, given_up

    def _postpone(self, messages: list[Message], policy: RetryPolicy) -> list[Message]:
        """Return those whose last attempt was throttled."""
        most = policy.max_attempts or inf
        spent = {m: None for m in throttled_among(messages) if m.retry_count + 1 >= most}
        explain_giving_up(spent, f"failed {most} attempt(s)")
        self.buffer.block(messages)
        self.gates.hold([message for message in messages if message not in spent])
        return list(spent)

    @property
    def is_recovered(self) -> bool:
        """Whether nothing is failing or held back."""
        if self.retries.waiting or self.gates.queues:
            return False
        return all(call.source == "buffer" for call in self.calls)

    def waiting_queues(self) -> Iterator[MutableSequence[Message]]:
        """Every run of messages that is not in flight, each with its oldest first."""
        for batch in self.retries.waiting:
            yield batch.messages
        yield from self.gates.queues.values()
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
