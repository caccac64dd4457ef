"""The handler calls that one lease needs. Usually there is one. It never waits."""

import random
from math import inf

from ..._core.engine.throttle import NEEDS_NO_TURN, ThrottleQueues, Turns, record_feedback
from ..._core.handler import Outcome
from ..._core.message import REFUSALS, Message, count_within, history_of, total_size
from .key_order import KeyOrder
from .poller import ChannelPoller

#: This many refused calls in a row are more than a bisection needs, so the receiver is at fault.
MOST_REFUSALS = 12

_shuffle = random.Random().shuffle  # This leaves the program's own random numbers alone.


class CallPlan:
    """Owns the messages of a lease that the handler is yet to be called with.

    Throttled messages wait in the sender's kind of throttle queues. A refused batch is bisected at
    once, which uses no try.
    """

    def __init__(self, poller: ChannelPoller, messages: list[Message]) -> None:
        self._poller = poller
        resends = poller.destination.handler.ordering == "resend_after_failure"
        self._order = KeyOrder(messages, resends=resends) if poller.is_ordered else None
        #: Those that must go back to the queue, to wait for an earlier message of their key.
        self._followers: list[Message] = []
        #: Messages that have failed in an earlier lease say nothing about the destination.
        self._is_new = all(message._history is None for message in messages)
        self._parts = [messages]  # A stack.
        self._throttles = ThrottleQueues(poller.is_ordered)
        self._turns: Turns = {}
        self._refused_calls = 0
        self._refused_alone: set[Message] = set()
        #: Those that were refused alone twice, by a receiver that accepts others.
        self.unacceptable: set[Message] = set()

    def due_at(self) -> float:
        """Infinity when no call is left."""
        due_at = -inf if self._parts else self._throttles.due_at()
        return max(due_at, self._poller.destination.willing_at())

    def is_throttled(self, now: float) -> bool:
        """Whether the destination makes the next call wait, and not one of our rate limits."""
        return not self._parts or self._poller.destination.paused_until > now

    def next_batch(self, now: float) -> list[Message]:
        """It is empty if another lease has used the turn of a limiter that they share."""
        destination = self._poller.destination
        most, most_bytes = destination.batch_limits(now)
        self._turns = {}
        if not self._parts:
            batch: list[Message] = []
            self._turns = self._throttles.move_batch_to(batch, most, most_bytes, now)
        else:
            batch = self._parts.pop()
            if not self._poller.is_one_by_one:
                fitting = count_within(batch[:most], most_bytes)
                if fitting < len(batch):
                    self._parts.append(batch[fitting:])
                    del batch[fitting:]
        if self._order is not None:
            batch, too_early = self._order.split(batch)
            self._followers += too_early
        if batch:
            destination.spend(len(batch), now)
        return batch

    def take_back(self, outcome: Outcome, now: float) -> None:
        """Keep what needs another call. A message with a `retry_after` waits in the queue."""
        if self._order is not None:
            self._order.record(outcome)
        record_feedback({} if outcome.error else self._turns, outcome.delayed, now)
        self._turns = {}
        if held := [each for each in outcome.delayed if not history_of(each).retry_after]:
            self._throttles.hold(held, now, made_progress=bool(outcome.sent))
        if outcome.sent:
            self._refused_calls = 0
            self._poller.refused.clear()
        if refused := [m for m in outcome.failed if m.verdict in REFUSALS]:
            self._refused_calls += 1
            # The calls of one search are one piece of evidence, however many they are.
            # A message that has used a try is already thought to be bad, so it is none.
            is_evidence = self._is_new and self._refused_calls == 1
            is_evidence |= len(refused) == 1 and not refused[0].retry_count
            if is_evidence and len(self._poller.refused) <= MOST_REFUSALS:
                self._poller.refused.add(refused[0].id)
            if self._search(refused, now):
                again = set(refused)
                outcome.failed = [message for message in outcome.failed if message not in again]
        if self._order is not None:
            self._followers += self._order.pop_followers(outcome)

    def take_followers(self) -> list[Message]:
        followers, self._followers = self._followers, []
        return followers

    def _search(self, refused: list[Message], now: float) -> bool:
        """Return whether they go again at once. If not, their verdict is the final one."""
        limit = self._poller.destination.batch_size
        if len(refused) == 1:
            limit.allow_growth()
        elif refused[0].verdict == "too_large":
            limit.too_large(len(refused), total_size(refused), now)

        is_confirmed = len(refused) == 1 and refused[0] in self._refused_alone
        if is_confirmed or self._refused_calls > MOST_REFUSALS:
            accepts_others = is_confirmed and len(self._poller.refused) <= MOST_REFUSALS
            for history in map(history_of, refused):
                history.verdict = "failed" if accepts_others else "deferred"
            self.unacceptable.update(refused if accepts_others else ())
            return False

        for history in map(history_of, refused):
            history.limiter = NEEDS_NO_TURN
        if len(refused) == 1:  # One stray refusal must not cost a try.
            self._refused_alone.update(refused)
        middle = len(refused) // 2
        halves = [refused[middle:], refused[:middle]]
        if self._order is None and not self._is_new:
            _shuffle(halves)  # Otherwise bad messages at the front would use up every search.
        self._parts += filter(None, halves)
        return True
