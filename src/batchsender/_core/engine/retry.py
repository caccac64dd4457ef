"""A channel's failed batches: which is probed, bisected or retried next, and what is given up.

A failed batch is *undecided* until a later call on its channel succeeds. That success is the
*witness* that the destination was up, and only then is the batch judged:

* If chance explains its failures, or the handler blamed the destination, it is retried whole.
* Otherwise it is bisected, and its parts are sent at once, the smallest first.
* A message that fails alone becomes a *suspect*. It is retried with backoff, in spare slots.

If no success comes, the undecided batches serve as probes.
"""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import chain, count
from math import ceil, inf
from typing import Literal

import msgspec

from ..message import Message, count_within, explain_giving_up, history_of, total_size
from ..settings import RetryPolicy
from .circuit import BISECT_ODDS, Chance, run_length
from .destination import Destination
from .ordering import split_by_key

#: A message from a failed batch of at least this size is still a fair sample.
FAIR_BATCH_SIZE = 8
#: Every so many probes of a batch, it is tried whole.
PROBES_IN_A_ROUND = 3
#: While no call succeeds, a suspect gets one repeat in this many.
REPEATS_FOR_A_SUSPECT = 4

Cause = Literal["unknown", "destination", "timeout", "size"]


class Batch(msgspec.Struct, eq=False):
    """Messages that are retried together."""

    messages: list[Message]
    #: What its latest failure pointed to.
    cause: Cause = "unknown"
    #: The calls in a row that delivered none of it.
    failures: int = 0
    #: All of its failures. This is the exponent of its backoff.
    backoffs: int = 0
    due_at: float = -inf
    #: A random number that breaks ties, so that no batch always meets the same refusal.
    jitter: float = 0
    #: The probes that it has supplied.
    probes: int = 0
    #: It may have a message that has never been sent alone.
    has_untried: bool = True
    #: Its size when it last failed. Probes that succeed make it smaller.
    failed_count: int = 0
    #: A later call has succeeded since it first failed.
    was_passed: bool = False
    #: It comes from a bisection.
    is_part: bool = False
    #: The handler named these messages as failed, in a call that delivered others.
    was_named: bool = False
    #: It is expected to fail, so its failures say nothing about the destination.
    is_suspect: bool = False


class _DueQueue:
    """Owns the order of scheduled batches: by time until they are due, and then by priority."""

    def __init__(self) -> None:
        self._timers: list[tuple[float, int, float, Batch]] = []
        self._due: list[tuple[float, int, Batch]] = []
        self._numbers = count()

    def due_at(self) -> float:
        if self._due:
            return -inf
        return self._timers[0][0] if self._timers else inf

    def push(self, batch: Batch, priority: float) -> None:
        heappush(self._timers, (batch.due_at, next(self._numbers), priority, batch))

    def pop(self, now: float) -> Batch:
        self.make_due(now)
        return heappop(self._due)[-1]

    def make_due(self, until: float) -> None:
        while self._timers and self._timers[0][0] <= until:
            _, number, priority, batch = heappop(self._timers)
            heappush(self._due, (priority, number, batch))

    def remove(self, batch: Batch) -> None:
        self._timers = [entry for entry in self._timers if entry[-1] is not batch]
        self._due = [entry for entry in self._due if entry[-1] is not batch]
        heapify(self._timers)
        heapify(self._due)


class RetryQueue:
    """Owns a channel's failed messages while they are not in flight.

    On an ordered channel only one batch may hold messages of a key. So when a batch is divided
    there, the later part goes back to the buffer through `requeue`.
    """

    def __init__(
        self,
        destination: Destination,
        chance: Chance,
        requeue: Callable[[list[Message]], None] | None,
    ) -> None:
        self._destination = destination
        self._chance = chance
        self._requeue = requeue
        #: Every batch here. Each is also in exactly one of the three collections below.
        self.waiting: dict[Batch, None] = {}
        self._undecided: dict[Batch, None] = {}
        self.scheduled = _DueQueue()
        self.suspects = _DueQueue()
        #: When the first undecided batch has waited out its own backoff.
        self.undecided_due_at = inf
        #: Whether an undecided batch would be bisected if a probe succeeded.
        self.needs_a_witness = False
        self._repeats = 0

    # After a failure.

    def add_remainder(self, batch: Batch, now: float, jitter: float) -> None:
        """The call delivered other messages, so the destination is up and named these."""
        batch.was_named = True
        batch.was_passed = True
        batch.failures = 0
        self._back_off(batch, now, jitter)
        self._schedule(batch)

    def add_failure(self, batch: Batch, cause: Cause, now: float, jitter: float) -> None:
        """The call delivered nothing, so the batch is undecided."""
        if batch.cause == "destination" and cause != "destination":
            batch.failures = 0
            batch.is_suspect = False
        # An outage in between neither clears a batch that is in doubt nor counts against it.
        if not (batch.failures and batch.cause != "destination" and cause == "destination"):
            batch.cause = cause
            batch.failures += 1
            batch.failed_count = len(batch.messages)
        batch.is_suspect |= batch.was_named
        self._back_off(batch, now, jitter)
        self.waiting[batch] = None
        self._undecided[batch] = None
        self.undecided_due_at = min(self.undecided_due_at, batch.due_at)
        self.needs_a_witness |= self._would_bisect(batch) and not batch.is_suspect

    def rejoin(self, probe: Message, batch: Batch, position: int) -> bool:
        """Put a failed probe back in its batch. False if that batch has moved on meanwhile."""
        if batch not in self.waiting:
            return False
        if self._requeue is not None:  # It must stay ahead of its key, whatever has been dropped.
            keys = [message.key for message in batch.messages[:position]]
            position = keys.index(probe.key) if probe.key in keys else position
        batch.messages.insert(position, probe)
        return True

    def _back_off(self, batch: Batch, now: float, jitter: float) -> None:
        batch.backoffs += 1
        batch.jitter = jitter
        batch.due_at = now + self._destination.policy.delay(batch.backoffs, jitter)

    # After a success.

    def decide(self, was_an_outage: bool, now: float) -> None:
        """Judge the undecided batches, now that the destination has shown itself to be up."""
        if not self._undecided:
            return
        undecided = list(self._undecided)
        self._undecided.clear()
        self._review_the_undecided()
        if was_an_outage:
            self._merge([batch for batch in undecided if not batch.was_passed])
        for batch in undecided:
            if batch in self.waiting:
                batch.was_passed = True
                self._decide(batch, now)

    def decide_now(self, batch: Batch, now: float) -> None:
        """Judge one undecided batch without waiting for a success."""
        self.unschedule(batch)
        self._decide(batch, now)

    def _merge(self, batches: list[Batch]) -> None:
        """An outage explains their failures, so they start afresh and go in full batches."""
        filled = [batch.messages for batch in batches if batch.messages]
        filled.sort(key=lambda messages: messages[0]._accepted_at)
        if filled:
            self._schedule(Batch(list(chain.from_iterable(filled)), was_passed=True))
        for batch in batches:
            del self.waiting[batch]

    def _decide(self, batch: Batch, now: float) -> None:
        if self._would_bisect(batch):
            self._bisect(batch, now)
            return
        if self._is_beyond_chance(batch):
            batch.is_suspect = True
        elif not batch.is_suspect:  # It was only unlucky, so a long wait would gain nothing.
            wait = 0 if batch.is_part else self._destination.policy.initial_delay
            batch.due_at = min(batch.due_at, now + wait)
        self._schedule(batch)

    def _is_beyond_chance(self, batch: Batch) -> bool:
        if batch.cause == "destination":
            return batch.failures > run_length(self._chance.calls.likely, BISECT_ODDS)
        return batch.failures >= run_length(self._chance.likely, BISECT_ODDS)

    def _would_bisect(self, batch: Batch) -> bool:
        if batch.failed_count == 1 or batch.cause == "destination":
            return False
        # Each further timeout would cost a long wait, and perhaps a copy of each message.
        return batch.cause == "timeout" or self._is_beyond_chance(batch)

    def _bisect(self, batch: Batch, now: float) -> None:
        messages = batch.messages
        for message in messages:
            history_of(message).is_in_search = True
        if batch.cause == "size" and messages:
            self._destination.batch_size.too_large(len(messages), total_size(messages), now)
        for share in self._split(messages, 3 if batch.cause == "timeout" else 2):
            part = Batch(share, is_part=not batch.is_suspect, was_passed=True)
            if batch.is_suspect:  # Most of them are bad, so their search is in no hurry.
                part.is_suspect = True
                part.backoffs = batch.backoffs
                part.due_at = batch.due_at
            self._schedule(part)
        del self.waiting[batch]

    def _split(self, messages: list[Message], count: int) -> list[list[Message]]:
        """On an ordered channel the parts share no key, so that they may go in any order."""
        size = ceil(len(messages) / count) or 1
        if self._requeue is None:
            return [messages[start : start + size] for start in range(0, len(messages), size)]
        if len(parts := split_by_key(messages, count)) != 1:
            return parts
        self._requeue(messages[size:])
        return [messages[:size]]

    def _schedule(self, batch: Batch) -> None:
        self.waiting[batch] = None
        if batch.is_suspect:
            # When suspects queue for their slots, backoff has no ceiling. So those that have failed
            # least go first, and the others still get their turn.
            policy = self._destination.policy
            uncapped = policy.initial_delay * 2.0 ** min(batch.backoffs, 30)
            self.suspects.push(batch, batch.due_at + min(uncapped, 12 * policy.max_delay))
        else:
            self.scheduled.push(batch, len(batch.messages))

    # Choosing what goes next. A batch stays in `waiting` until an attempt has its messages.
    # While the channel is up, only the undecided batches supply probes.

    @property
    def has_undecided(self) -> bool:
        return bool(self._undecided)

    @property
    def has_untried_messages(self) -> bool:
        """Whether a failed batch has a message that could well succeed by itself."""
        return any(map(_may_supply_an_untried_probe, self.waiting))

    def choose_for_an_untried_probe(self, is_up: bool) -> Batch | None:
        """The largest such batch, since its messages are the least likely to be bad."""
        candidates = filter(
            _may_supply_an_untried_probe, self._undecided if is_up else self.waiting
        )
        return max(candidates, key=lambda batch: len(batch.messages), default=None)

    def choose_for_a_repeat(self, is_up: bool) -> Batch:
        """Suspects get a few of the turns, even while other batches wait."""
        candidates = self._undecided if is_up else self.waiting
        self._repeats += 1
        wants_a_suspect = self._repeats % REPEATS_FOR_A_SUSPECT == 0
        preferred = [batch for batch in candidates if batch.is_suspect == wants_a_suspect]
        return min(preferred or candidates, key=_rank_for_a_repeat)

    def position_of_a_probe(self, batch: Batch, must_be_single: bool) -> int | None:
        """Which message of the batch goes alone, a different one each time. None means all."""
        turn = batch.probes
        batch.probes += 1
        if len(batch.messages) <= 1 or batch.cause == "destination":
            return None
        if not must_be_single and self._is_time_to_try_it_whole(batch, turn):
            return None
        positions = list(range(len(batch.messages)))
        if self._requeue is not None:  # Only the first message of each key may go.
            firsts = {batch.messages[at].key: at for at in reversed(positions)}
            positions = sorted(firsts.values())
        untried = [at for at in positions if history_of(batch.messages[at]).deliveries_seen is None]
        batch.has_untried = len(untried) > 1
        return untried[0] if untried else positions[turn % len(positions)]

    def _is_time_to_try_it_whole(self, batch: Batch, turn: int) -> bool:
        if self._destination.policy.max_attempts is not None:
            return turn >= PROBES_IN_A_ROUND - 1  # Only whole tries use its attempts up in time.
        if batch.cause == "timeout":
            return False
        return not self._would_bisect(batch) or turn % PROBES_IN_A_ROUND == PROBES_IN_A_ROUND - 1

    def unschedule(self, batch: Batch) -> None:
        """Take it out of whichever collection it is in. It stays in `waiting`."""
        if batch in self._undecided:
            del self._undecided[batch]
            self._review_the_undecided()
        else:
            (self.suspects if batch.is_suspect else self.scheduled).remove(batch)

    def move_batch_to(
        self, messages: list[Message], batch: Batch, most_messages: int, most_bytes: int
    ) -> None:
        """Let go of a batch that is unscheduled, and keep the part that is past the limits."""
        fitting = count_within(batch.messages[:most_messages], most_bytes)
        messages += batch.messages[:fitting]
        if rest := batch.messages[fitting:]:
            if self._requeue is not None:
                self._requeue(rest)
            else:
                self._schedule(msgspec.structs.replace(batch, messages=rest, due_at=-inf))
        del self.waiting[batch]

    def retry_at_once(self) -> None:
        self.scheduled.make_due(inf)
        self.suspects.make_due(inf)
        for batch in self._undecided:
            batch.due_at = -inf
        self._review_the_undecided()

    def _review_the_undecided(self) -> None:
        self.undecided_due_at = min((batch.due_at for batch in self._undecided), default=inf)
        self.needs_a_witness = any(
            not batch.is_suspect and self._would_bisect(batch) for batch in self._undecided
        )


def _rank_for_a_repeat(batch: Batch) -> tuple[int, float]:
    """Batches take turns. One that has often failed while others were sent gets fewer."""
    blame = history_of(batch.messages[0]).blame if batch.messages else 0
    return (1 + batch.probes) * (1 + blame), batch.jitter


def _may_supply_an_untried_probe(batch: Batch) -> bool:
    is_in_doubt = batch.cause != "destination" and not batch.is_suspect
    return is_in_doubt and batch.has_untried and len(batch.messages) > 1


def count_attempts(messages: list[Message], policy: RetryPolicy) -> list[Message]:
    """Count a failed attempt for each message, and return those that have none left."""
    spent = []
    for message in messages:
        history = history_of(message)
        history.attempts += 1
        if policy.max_attempts is not None and history.attempts >= policy.max_attempts:
            explain_giving_up([message], f"failed {history.attempts} attempt(s)")
            spent.append(message)
    return spent
