"""One channel: where its messages wait, and the attempts that have them in flight."""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence
from heapq import heappop, heappush
from math import inf
from typing import Literal, NamedTuple

from ..binding import HandlerBinding
from ..health import Condition
from ..message import Message
from ..settings import SenderSettings
from ..sizes import SizeSampler
from ..stats import Series, Tally
from .buffer import Buffer, OrderedBuffer
from .circuit import Rank
from .destination import Destination
from .evidence import Evidence
from .fairness import Share
from .retry import Batch, RetryQueue
from .slots import Call, Pool
from .throttle import ThrottleQueues, Turns

#: What an attempt is for. The last three are probes.
#:
#: =============  =======================================================================
#: fresh          A batch from the buffer
#: delayed        A batch from the throttle queues
#: retry          A failed batch, or a part of one, after a later call has succeeded
#: suspect        The same, for messages that are expected to fail again
#: witness        One message, to learn whether the destination is up after a failure
#: untried_probe  While the circuit is open: one message that has never failed alone, or a
#:                fresh batch under `max_attempts`
#: repeat         Failed or delayed messages, when no later call has succeeded
#: =============  =======================================================================
Work = Literal["fresh", "delayed", "retry", "suspect", "witness", "untried_probe", "repeat"]
PROBES = ("witness", "untried_probe", "repeat")


class Lane(NamedTuple):
    """Channels in one lane wait for the same thing, so the scheduler need ask only once."""

    destination: Destination
    rank: Rank
    pool: Pool


class Attempt(Call, kw_only=True):
    """One handler call with one batch. Its channel owns it until it is settled."""

    channel: Channel
    work: Work
    messages: list[Message]
    #: The failed batch that it retries whole.
    batch: Batch | None = None
    #: The failed batch that its one message was taken from, and the place that it had there.
    origin: tuple[Batch, int] | None = None
    turns: Turns | None = None
    began_while_down: bool = False
    # What was known of its messages when it began. A part of a bisection is neither of the first
    # two: it is not expected to fail, and it would be no surprise.
    #: They are expected to fail.
    is_suspect: bool = False
    #: There is no reason to think that any of them is bad.
    is_unsuspected: bool = True
    #: They are as likely to be bad as any message is, so they may go into the estimate of chance.
    is_fair_sample: bool = True

    @property
    def is_open(self) -> bool:
        """False once it is settled, or abandoned by a close."""
        return self in self.channel.attempts


class Channel:
    """Owns a channel's pending messages: the buffer, retries, throttle queues and attempts.

    Some counts are kept here for other classes. The comment on each names its one writer.
    """

    def __init__(
        self,
        name: str,
        binding: HandlerBinding,
        destination: Destination,
        series: Series,
        settings: SenderSettings,
    ) -> None:
        self.name = name
        self._settings = settings
        self.series = series
        self.tally = Tally()
        #: The channel's own counts, and those of its metric label.
        self.tallies = (self.tally, series.tally)
        #: Admission: all that takes up room, whether buffered, in flight or waiting to retry.
        self.pending = 0
        self.pending_bytes = 0
        #: Admission: the slot size of the last reservation, and whether anything used it.
        self.slot_size = 0
        self.used_its_reservation = False
        #: Whoever makes a message for it, with no lock.
        self.sampler = SizeSampler(HandlerBinding.largest_in(settings))
        #: PutWaiters.
        self.waiting_puts = 0
        #: Scheduler: its share of slot time, its next review, and when it began to wait for a slot.
        self.share: Share[Channel, Lane] = Share(self)
        self.review_at = inf
        self.ready_since = inf
        #: Scheduler: messages accepted up to this time need not wait for a fuller batch.
        self.flushed_until = -inf
        #: Settlement: what `health()` reports.
        self.condition = Condition()
        self.bind(binding, destination)

    def bind(self, binding: HandlerBinding, destination: Destination) -> None:
        """Give an empty channel its handler."""
        self.binding = binding
        self.destination = destination
        self.regular_lane = Lane(destination, Rank.CLEAN, "regular")
        self.clear()

    def clear(self) -> None:
        """Forget every message, and all that was learned."""
        self.evidence = Evidence()
        self.buffer = Buffer()
        requeue = None
        if self.binding.ordered:
            self.buffer = OrderedBuffer(self.binding.ordering == "one_per_key")
            requeue = self.buffer.requeue
        #: Where new messages go. A spool puts its backlog in front of the buffer.
        self.entrance = self.buffer
        self.retries = RetryQueue(self.destination, self.evidence.chance, requeue)
        self.throttles = ThrottleQueues(self.binding.ordered)
        self.attempts: list[Attempt] = []
        #: These two let the kinds of work take turns.
        self.last_work: Work = "fresh"
        self.calls_since_a_suspect = 0
        #: Batching: when the last partial batch began, and where the last repeat came from.
        self.partial_batch_at = -inf
        self.repeated_the_delayed = False
        self._oldest_first: list[tuple[float, int, MutableSequence[Message]]] | None = None

    def has_only_fresh_work(self) -> bool:
        return not (self.retries.waiting or self.evidence.circuit.is_open or self.throttles)

    def is_full(self) -> bool:
        return (
            self.waiting_puts > 0
            or self.pending >= self._settings.max_pending
            or self.pending_bytes >= self._settings.max_pending_bytes
        )

    def room_in_batch(self, message_size: int = 1) -> int:
        """How many more messages make a full batch. It is 0 or less when one waits."""
        limit = self.destination.batch_size
        room = limit.messages - len(self.buffer.messages)
        room_bytes = limit.bytes - min(self.buffer.bytes, self.pending_bytes)
        return min(room, -(-room_bytes // message_size))

    def gathers(self, now: float) -> bool:
        """Whether a partial batch would have to wait now, so that a full one would be news."""
        settings = self.destination.settings
        is_early = now < self.partial_batch_at + settings.min_batch_interval
        return is_early or bool(self.attempts) or settings.linger > 0

    def add_attempt(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self.last_work = attempt.work
        self.calls_since_a_suspect = (
            0 if attempt.work == "suspect" else self.calls_since_a_suspect + 1
        )
        self._oldest_first = None

    def remove_attempt(self, attempt: Attempt) -> None:
        """Its messages have all been put in their next places."""
        self.attempts.remove(attempt)
        self._oldest_first = None

    def retry_at_once(self) -> None:
        self.evidence.circuit.probe_at_once()
        self.retries.retry_at_once()
        self.throttles.forget_slow_rates()

    # Looking at what it holds.

    @property
    def is_recovered(self) -> bool:
        """Whether nothing is failing or held back."""
        return self.has_only_fresh_work() and all(each.work == "fresh" for each in self.attempts)

    def not_in_flight(self) -> tuple[int, int]:
        """The count and the size of the messages that are not in flight."""
        count, size = self.pending, self.pending_bytes
        for attempt in self.attempts:
            count -= attempt.count
            size -= attempt.size
        return count, size

    def waiting_queues(self) -> Iterator[MutableSequence[Message]]:
        """Every run of messages that is not in flight. Each has its oldest at or near the front."""
        for batch in self.retries.waiting:
            yield batch.messages
        yield from self.throttles.queues()
        yield from self.buffer.queues()

    def all_messages(self) -> tuple[list[Message], list[Message]]:
        """Those in flight, and those that wait."""
        # Dicts, since a move that a KeyboardInterrupt cut short leaves a message in two places.
        in_flight = {message: None for attempt in self.attempts for message in attempt.messages}
        waiting = {m: None for queue in self.waiting_queues() for m in queue if m not in in_flight}
        return list(in_flight), list(waiting)

    def oldest_accepted_at(self) -> float:
        queues = (*self.waiting_queues(), *(attempt.messages for attempt in self.attempts))
        return min((queue[0]._accepted_at for queue in queues if queue), default=inf)

    def pop_oldest(self) -> Message:
        """A k-way merge of the queues. Its heap lasts until messages next move between them."""
        if self._oldest_first is None:
            queues = enumerate(filter(None, self.waiting_queues()))
            self._oldest_first = sorted((q[0]._accepted_at, n, q) for n, q in queues)
        if not self._oldest_first:  # All that waits has come since the heap was made.
            return self.buffer.messages.popleft()
        _, number, queue = heappop(self._oldest_first)
        oldest = queue[0]
        del queue[0]
        if queue:
            heappush(self._oldest_first, (queue[0]._accepted_at, number, queue))
        return oldest

    def pop_older_than(self, moment: float) -> list[Message]:
        self._oldest_first = None
        old = []
        for queue in self.waiting_queues():
            while (
                queue and queue[0]._accepted_at <= moment and queue[0] not in self.buffer.unclaimed
            ):
                old.append(queue[0])
                del queue[0]
        return old
