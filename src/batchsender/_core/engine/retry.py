"""A channel's failed batches: when each is tried again, split, or given up."""

from __future__ import annotations

from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

import msgspec
from msgspec.structs import replace

from ..errors import DestinationError
from ..handler import Outcome
from ..message import Message, explain_giving_up, history_of
from ..settings import RetryPolicy
from .backoff import Progress

_tiebreak = count()


class NotYet(DestinationError):
    """For built-in handlers: this retry is to come again as it is, with no attempt counted."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"the destination asked for a pause, which ends in {seconds:.1f} s")
        self.seconds = seconds


class Batch(msgspec.Struct, eq=False):
    """Messages that are tried together. A batch only ever shrinks or splits."""

    messages: list[Message]
    deliveries_seen: int  # the channel's, when its last failed attempt began
    attempts: int = 0
    failures: int = 0  # since it was split off
    raises: int = 0  # errors that a message could have caused
    first_failed_after: int | None = None  # the channel's deliveries, at that moment
    successor: Batch | None = None  # later messages of the same key, on an ordered channel
    # For the halves of a last attempt:
    sibling: Batch | None = None
    got_through: bool | None = None
    awaits_sibling: bool = False


class Retries:
    def __init__(self, ordered: bool) -> None:
        self._ordered = ordered
        self.waiting: dict[Batch, None] = {}
        self._timers: list[tuple[float, int, Batch]] = []
        self._due: list[tuple[int, int, int, Batch]] = []

    def due_at(self) -> float:
        if self._due:
            return -inf
        return self._timers[0][0] if self._timers else inf

    def next_due(self, now: float) -> Batch:
        """The due batch that has failed least, and of those the smallest: the likeliest to pass."""
        self.make_due(now)
        return heappop(self._due)[-1]

    def make_due(self, until: float = inf) -> None:
        while self._timers and self._timers[0][0] <= until:
            self._push_due(heappop(self._timers)[-1])

    def judge(
        self,
        batch: Batch,
        outcome: Outcome,
        progress: Progress,
        policy: RetryPolicy,
        now: float,
        jitter: float,
    ) -> list[Message]:
        """Decide what follows an attempt, and return the messages that are given up."""
        batch.messages = outcome.failed
        if isinstance(outcome.error, NotYet) and batch.messages:
            batch.attempts -= 1
            self._schedule(batch, now + outcome.error.seconds)
            return []
        batch.failures += 1
        raised = outcome.error is not None and len(batch.messages) > 1
        suspect = raised and not isinstance(outcome.error, OSError)  # timeouts are OSErrors
        batch.raises += suspect
        attempts_left = inf if policy.max_attempts is None else policy.max_attempts - batch.attempts
        if attempts_left <= 0:
            batch.got_through = bool(outcome.sent or not outcome.failed)
            return self._after_last_attempt(batch, suspect)

        if suspect and batch.sibling is not None and not batch.sibling.failures:
            self._bring_forward(batch.sibling)
        batch.sibling = None
        stuck = _find_stuck(batch, progress, policy)
        retry_at = now + policy.delay(batch.failures, jitter)
        if (suspect and (batch.raises >= 2 or attempts_left == 1)) or (raised and stuck):
            self._split(batch, retry_at)
            return []
        if stuck:
            explain_giving_up(stuck, f"failed for {policy.stuck_after:g} s while others were sent")
            gone = set(stuck)
            batch.messages = [message for message in batch.messages if message not in gone]
        if batch.messages:
            self._schedule(batch, retry_at)
        else:
            self._finish(batch)
        return stuck

    def _bring_forward(self, sibling: Batch) -> None:
        """The fault is likely in the half that failed, and a success ends the channel's backoff."""
        self._due = [(-1, *entry[1:]) if entry[-1] is sibling else entry for entry in self._due]
        heapify(self._due)

    def _after_last_attempt(self, batch: Batch, suspect: bool) -> list[Message]:
        """A half that fails is split on, free of charge, while its sibling gets through."""
        sibling = batch.sibling
        if suspect and sibling is not None and sibling.got_through is None:
            if batch.successor is sibling:  # order forbids trying the sibling first
                return self._conclude(batch, split=True)
            batch.awaits_sibling = True
            self.waiting[batch] = None
            return []
        given_up = self._conclude(batch, split=bool(suspect and sibling and sibling.got_through))
        if sibling is not None and sibling.awaits_sibling:
            del self.waiting[sibling]
            given_up += self._conclude(sibling, split=bool(batch.got_through))
        return given_up

    def _conclude(self, batch: Batch, *, split: bool) -> list[Message]:
        batch.sibling, batch.awaits_sibling = None, False
        if split and len(batch.messages) > 1:
            batch.attempts -= 1
            self._split(batch, -inf)
            return []
        given_up = list(batch.messages)
        explain_giving_up(given_up, f"failed {batch.attempts} attempt(s)")
        self._finish(batch)
        return given_up

    def _split(self, batch: Batch, retry_at: float) -> None:
        messages, batch.messages = batch.messages, []
        right = replace(batch, failures=0, got_through=None)
        left = replace(right, successor=None)
        left.sibling, right.sibling = right, left
        keys = list(dict.fromkeys(message.key for message in messages)) if self._ordered else []
        if len(keys) > 1:  # halves that share no key may go in any order
            first_keys = set(keys[: len(keys) // 2])
            left.messages = [message for message in messages if message.key in first_keys]
            right.messages = [message for message in messages if message.key not in first_keys]
        else:
            middle = len(messages) // 2
            left.messages, right.messages = messages[:middle], messages[middle:]
        self._schedule(left, retry_at)
        if len(keys) == 1:
            left.successor = right
            self.waiting[right] = None
        else:
            self._schedule(right, retry_at)

    def _schedule(self, batch: Batch, retry_at: float) -> None:
        self.waiting[batch] = None
        heappush(self._timers, (retry_at, next(_tiebreak), batch))

    def _push_due(self, batch: Batch) -> None:
        heappush(self._due, (batch.failures, len(batch.messages), next(_tiebreak), batch))

    def _finish(self, batch: Batch) -> None:
        batch.messages = []
        if batch.successor is not None:
            self._push_due(batch.successor)


def _find_stuck(batch: Batch, progress: Progress, policy: RetryPolicy) -> list[Message]:
    """A failure counts against a message only if the channel has delivered since its last one."""
    others_were_sent = progress.deliveries > batch.deliveries_seen
    batch.deliveries_seen = progress.deliveries
    stuck = []
    for message in batch.messages:
        history = history_of(message)
        if history.verdict == "deferred" or policy.stuck_after is None:
            history.blamed_since = None
        elif others_were_sent:
            if history.blamed_since is None:
                history.blamed_since = progress.seconds
            elif progress.seconds - history.blamed_since >= policy.stuck_after:
                stuck.append(message)
    return stuck
