"""One channel: where its messages wait, and which of them go in its next attempt."""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf
from typing import Literal, NamedTuple

from ..binding import HandlerBinding
from ..health import Condition
from ..message import Message, total_size
from ..settings import SenderSettings
from ..stats import Series, Tally
from .buffer import Buffer, OrderedBuffer
from .circuit import Rank
from .destination import Destination
from .evidence import Evidence
from .fairness import Share
from .retry import FAIR_BATCH_SIZE, Batch, RetryQueue
from .slots import Call, Pool
from .throttle import ANY_LIMITER, ThrottleQueues, Turns

#: How long a partial batch gathers more messages while an earlier call is running.
GATHER_SECONDS = 0.1
#: While other work waits, a suspect gets one call in this many.
CALLS_FOR_A_SUSPECT = 8

#: What an attempt is for.
#:
#: ===========  =========================================================================
#: fresh        A batch from the buffer
#: delayed      A batch from the throttle queues
#: retry        A failed batch, or a part of one, after a later call has succeeded
#: suspect      The same, for messages that are expected to fail again
#: probe        One message, to learn whether a failed batch or the destination is at fault
#: fresh_probe  One message that has not failed alone, while the circuit is open
#: repeat       A failed batch or one of its messages, when no later call has succeeded
#: ===========  =========================================================================
Work = Literal["fresh", "delayed", "retry", "suspect", "probe", "fresh_probe", "repeat"]
PROBES = ("probe", "fresh_probe", "repeat")


class Lane(NamedTuple):
    """Channels in one lane wait for the same thing, so the scheduler need ask only once."""

    destination: Destination
    rank: Rank
    pool: Pool


@dataclass(slots=True)
class Haste:
    """Which messages someone waits for. They are named by the time of their acceptance."""

    #: Messages accepted up to this time do not wait for `linger` or for `min_batch_interval`.
    linger_ends_for: float = -inf
    #: Messages accepted up to this time do not wait for `min_batch_interval`.
    interval_ends_for: float = -inf
    is_closing: bool = False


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
    #: Its messages are expected to fail.
    is_suspect: bool = False
    #: There is no reason at all to expect that.
    is_innocent: bool = True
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
        #: PutWaiters.
        self.waiting_puts = 0
        #: Scheduler: its share of slot time, its next review, and when it began to wait for a slot.
        self.share: Share[Channel, Lane] = Share(self)
        self.review_at = inf
        self.ready_since = inf
        #: Scheduler: as in Haste, for this channel alone.
        self.linger_ends_for = -inf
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
        self._partial_batch_at = -inf
        self._last_work: Work = "fresh"
        self._calls_since_a_suspect = 0
        self._oldest_first: list[tuple[float, int, MutableSequence[Message]]] | None = None

    # When the next attempt may begin.

    def plan(self, now: float, haste: Haste) -> tuple[Lane | None, float]:
        """The lane of the work that is due now, if any, and the time when more falls due."""
        if self.attempts and self.binding.ordered:
            return None, inf
        if self._has_only_fresh_work():
            due_at = self._fresh_due_at(haste)
            return (self._lane_for("fresh"), inf) if due_at <= now else (None, due_at)
        next_at = inf
        for work, due_at in self._offers(haste):
            if due_at <= now:
                return self._lane_for(work), next_at
            next_at = min(next_at, due_at)
        return None, next_at

    def _has_only_fresh_work(self) -> bool:
        return not (self.retries.waiting or self.evidence.circuit.is_open or self.throttles)

    def _offers(self, haste: Haste) -> Iterator[tuple[Work, float]]:
        """Each kind of work with the time when it is due, the most urgent kind first."""
        retries, circuit = self.retries, self.evidence.circuit
        probes = [each for each in self.attempts if each.work in PROBES and not each.is_overdue]
        # A suspect may hang, so nothing that is likely to succeed waits for its probe.
        may_probe = all(each.is_suspect for each in probes)

        if circuit.is_open:
            if may_probe:
                has_untried = self.buffer.oldest_sendable() or retries.has_untried_messages
                untried_at = -inf if has_untried else self.throttles.due_at()
                yield "fresh_probe", max(untried_at, circuit.probe_at(Rank.FRESH))
            if retries.waiting and not probes:
                yield "repeat", circuit.probe_at(Rank.REPEAT)
            return

        has_undecided = retries.undecided_due_at < inf
        needs_a_probe = has_undecided and (retries.needs_a_probe or self.evidence.has_doubts)
        if needs_a_probe and may_probe:
            yield "probe", -inf
        yield "retry", retries.scheduled.due_at()
        if self._last_work == "delayed":  # These two take turns, since either may never run dry.
            yield "fresh", self._fresh_due_at(haste)
        yield "delayed", self.throttles.due_at()
        yield "fresh", self._fresh_due_at(haste)
        if not (needs_a_probe or probes):
            yield "repeat", max(retries.undecided_due_at, circuit.probe_at(Rank.REPEAT))
        yield "suspect", retries.suspects.due_at()

    def _lane_for(self, work: Work) -> Lane:
        destination = self.destination
        if work == "suspect":
            return Lane(destination, Rank.REPEAT, "suspect")
        if work in ("fresh_probe", "repeat"):
            rank = Rank.FRESH if work == "fresh_probe" else Rank.REPEAT
            return Lane(destination, rank, "slow" if self.evidence.circuit.is_slow else "probe")
        if destination.circuit.is_open and destination.proven_channel is self:
            return Lane(destination, Rank.PROVEN, "regular")
        return self.regular_lane

    def _fresh_due_at(self, haste: Haste) -> float:
        oldest = self.buffer.oldest_sendable()
        if oldest is None:
            return inf
        if haste.is_closing or self.room_in_batch() <= 0:
            return -inf
        accepted_at = oldest._accepted_at
        due_at = -inf
        if accepted_at > max(haste.linger_ends_for, self.linger_ends_for) and not self._is_full():
            settings = self.destination.settings
            if settings.linger:
                due_at = accepted_at + settings.linger
            if accepted_at > haste.interval_ends_for:
                due_at = max(due_at, self._partial_batch_at + settings.min_batch_interval)
        for attempt in self.attempts:
            if attempt.work == "fresh":
                return max(due_at, accepted_at + GATHER_SECONDS)
        return due_at

    def _is_full(self) -> bool:
        """A producer that has no room cannot fill this batch, so waiting would gain nothing."""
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
        return (
            room
            if room_bytes >= room * message_size > 0
            else min(room, -(-room_bytes // message_size))
        )

    def gathers(self, now: float) -> bool:
        """Whether a partial batch would have to wait now, so that a full one would be news."""
        settings = self.destination.settings
        is_early = now < self._partial_batch_at + settings.min_batch_interval
        return is_early or bool(self.attempts) or settings.linger > 0

    # Beginning it.

    def begin_attempt(self, lane: Lane, now: float, haste: Haste, suspects_fit: bool) -> Attempt:
        """`lane` comes from `plan`. The attempt is empty if its messages have been dropped.

        The attempt is registered before any message moves to it, and each message joins it before
        it leaves its queue. So a close finds them all, wherever a KeyboardInterrupt strikes.
        """
        work: Work = "fresh"
        if not self._has_only_fresh_work():
            work = self._choose_work(now, haste, suspects_fit)
            lane = self._lane_for(work)
        if work in ("fresh", "retry") and self.destination.circuit.is_open:
            work = "probe"
        attempt = Attempt(
            now,
            lane.rank,
            lane.pool,
            self.destination.circuit.is_open,
            channel=self,
            work=work,
            messages=[],
            began_while_down=self.evidence.circuit.is_open,
        )
        self.attempts.append(attempt)
        self._last_work = work
        self._calls_since_a_suspect = 0 if work == "suspect" else self._calls_since_a_suspect + 1
        self._oldest_first = None
        if work == "fresh":
            self._take_fresh(attempt, now)
        else:
            self._take_other_work(attempt, now)
            attempt.size = total_size(attempt.messages)
        attempt.count = len(attempt.messages)
        if work != "fresh" or self.binding.ordered:  # Only those can have been tried before.
            self._clear_marks(attempt)
        return attempt

    def _choose_work(self, now: float, haste: Haste, suspects_fit: bool) -> Work:
        due = [work for work, due_at in self._offers(haste) if due_at <= now]
        if (
            "suspect" in due
            and suspects_fit
            and self._calls_since_a_suspect >= CALLS_FOR_A_SUSPECT - 1
        ):
            return "suspect"
        if due == ["fresh_probe", "repeat"] and self._last_work == "fresh_probe":
            return "repeat"
        return due[0] if due else "fresh"

    def _take_fresh(self, attempt: Attempt, now: float) -> None:
        most = self.destination.most_messages(now)
        attempt.size = self.buffer.move_batch_to(
            attempt.messages, most, self.destination.batch_size.bytes, self.not_in_flight()
        )
        if 0 < len(attempt.messages) < most and self.buffer.oldest_sendable() is None:
            self._partial_batch_at = now

    def _take_other_work(self, attempt: Attempt, now: float) -> None:
        work, retries = attempt.work, self.retries
        if work == "delayed" or (work == "fresh_probe" and self.throttles.due_at() <= now):
            attempt.turns = self.throttles.move_batch_to(
                attempt.messages, *self._batch_limits(now), now
            )
        elif work == "retry":
            self._take_whole(attempt, retries.scheduled.pop(now), now)
        elif work == "suspect":
            self._take_whole(attempt, retries.suspects.pop(now), now)
        elif work == "fresh_probe" and self.destination.policy.max_attempts:
            self._take_fresh(attempt, now)  # Single messages would never use the attempts up.
        elif work != "repeat" and self.buffer.oldest_sendable():
            self.buffer.move_probe_to(attempt.messages)
        if not attempt.messages and work in PROBES and retries.waiting:
            self._take_probe_from_a_batch(attempt, now)

    def _take_probe_from_a_batch(self, attempt: Attempt, now: float) -> None:
        retries = self.retries
        is_up = not attempt.began_while_down and retries.undecided_due_at < inf
        batch = None if attempt.work == "repeat" else retries.choose_for_a_fresh_probe(is_up)
        if batch is None and attempt.work == "fresh_probe":
            return
        batch = batch or retries.choose_for_a_repeat(is_up)
        position = retries.position_of_a_probe(batch, must_be_single=attempt.work != "repeat")
        if position is None:
            self.retries.unschedule(batch)
            self._take_whole(attempt, batch, now)
            return
        is_large = len(batch.messages) >= FAIR_BATCH_SIZE
        attempt.is_suspect = batch.is_suspect
        attempt.is_innocent = not batch.is_suspect and (is_large or not batch.is_part)
        attempt.is_fair_sample = not batch.is_suspect and is_large
        attempt.origin = batch, position
        attempt.messages.append(batch.messages[position])
        del batch.messages[position]

    def _take_whole(self, attempt: Attempt, batch: Batch, now: float) -> None:
        attempt.batch = batch
        attempt.is_suspect = batch.is_suspect
        attempt.is_innocent = attempt.is_fair_sample = False
        attempt.messages = batch.messages
        self.retries.take(batch, *self._batch_limits(now))

    def _batch_limits(self, now: float) -> tuple[int, int]:
        return self.destination.most_messages(now), self.destination.batch_size.bytes

    def _clear_marks(self, attempt: Attempt) -> None:
        needs_no_turn = attempt.work in ("retry", "suspect", "probe", "repeat")
        retried = 0
        for message in attempt.messages:
            if (history := message._history) is not None:
                retried += history.verdict != "postponed"
                history.retry_count = history.attempts
                history.verdict = history.retry_after = None
                if needs_no_turn:
                    history.limiter = ANY_LIMITER
                if history.deliveries_seen is not None:
                    attempt.is_innocent = attempt.is_fair_sample = False
        for tally in self.tallies:
            tally.retried += retried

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
        return self._has_only_fresh_work() and all(each.work == "fresh" for each in self.attempts)

    def not_in_flight(self) -> tuple[int, int]:
        """The count and the size of the messages that are not in flight."""
        count, size = self.pending, self.pending_bytes
        for attempt in self.attempts:
            count -= attempt.count
            size -= attempt.size
        return count, size

    def waiting_queues(self) -> Iterator[MutableSequence[Message]]:
        """Every run of messages that is not in flight, each with its oldest first."""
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
