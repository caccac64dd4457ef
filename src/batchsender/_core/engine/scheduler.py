"""Hands the worker slots to channels, and settles the calls that come back."""

import random
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from math import inf

from .. import log_throttle
from ..handler import Outcome
from ..message import explain_giving_up
from ..settings import SenderSettings
from .admission import Admission
from .attempt import Attempt
from .channel import Channel
from .completion import Completions
from .fairness import Fairness
from .put_waiters import PutWaiters
from .registry import ChannelRegistry
from .throttle import throttled_among

LONGEST_DELAY_WHILE_CLOSING = 0.4


class Scheduler:
    def __init__(
        self,
        settings: SenderSettings,
        registry: ChannelRegistry,
        admission: Admission,
        line: PutWaiters,
        completions: Completions,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._admission = admission
        self._line = line
        self._completions = completions
        self._fairness: Fairness[Channel] = Fairness()
        self._timers: list[tuple[float, int, Channel]] = []
        self._tiebreak = count()
        self._jitter = random.Random().random  # leaves the program's own random numbers alone
        longest = min(settings.retry.max_delay, LONGEST_DELAY_WHILE_CLOSING)
        self._closing_policy = replace(settings.retry, max_delay=longest)

    def due_at(self) -> float:
        return self._timers[0][0] if self._timers else inf

    def begin_calls(self, calls: list[Attempt], now: float) -> None:
        """They are added to `calls`, so that an interrupt cannot keep the caller from them."""
        changed = self._registry.changed
        while self._timers and self._timers[0][0] <= now:
            channel = heappop(self._timers)[-1]
            if channel.timer_at <= now:
                channel.timer_at = inf
                changed[channel] = None

        while True:
            if self._admission.freed or self._admission.is_starved:
                self._line.serve(now)
            for channel in changed:
                self._review(channel, now)
            changed.clear()
            chosen = self._choose(now)
            if chosen is None:
                return
            changed[chosen] = None
            if chosen.gates.queues and chosen.due_at(self._admission.is_closed) > now:
                continue  # another channel has taken the turn at a pace that they share
            self._admission.drain(chosen, now)
            call = chosen.begin_call(now, self._admission.is_closed)
            self._fairness.call_started(chosen.share, now)
            if call.messages:
                calls.append(call)
            else:
                self.end_call(call, Outcome([], [], [], []), now)

    def _review(self, channel: Channel, now: float) -> None:
        due_at = channel.due_at(self._admission.is_closed)
        if due_at > now and channel.buffer.messages and not channel.is_gathering:
            channel.is_gathering = True  # so its next reservation ends where a batch is full
            self._admission.drain(channel, now)
            due_at = channel.due_at(self._admission.is_closed)
        self._fairness.set_ready(channel.share, due_at <= now, now)
        if now < due_at < channel.timer_at:
            channel.timer_at = due_at
            heappush(self._timers, (due_at, next(self._tiebreak), channel))

    def _choose(self, now: float) -> Channel | None:
        slots = self._settings.max_concurrency
        running = self._fairness.running_calls
        if running >= slots or not self._fairness.ready_count:
            return None
        keep_last_slot = (
            slots >= 3
            and running == slots - 1
            and self._registry.knows_others_than({s.owner.name for s in self._fairness.running})
        )
        share = self._fairness.pick(now, only_unserved=keep_last_slot)
        return share.owner if share else None

    def end_call(self, call: Attempt, outcome: Outcome, now: float) -> None:
        if not call.is_open:
            return
        channel = call.channel
        policy = self._closing_policy if self._admission.is_closed else self._settings.retry
        failed = outcome.failed
        if outcome.postponed:
            failed = failed + throttled_among(outcome.postponed)
        if failed:
            self._completions.log.note(log_throttle.FAILING, channel, failed, outcome.error)
        if troubled := failed or outcome.rejected:
            channel.condition.last_error = troubled[0].last_error
        channel.condition.call_ended(bool(outcome.sent), bool(failed), call.started_at, now)
        self._observe(call, outcome, now)
        sent, given_up = channel.end_call(call, outcome, policy, now, self._jitter())
        if failed and policy.max_age is not None:
            self._admission.drain(channel, now)
            expired = channel.pop_older_than(now - policy.max_age)
            explain_giving_up(expired, f"older than max_age={policy.max_age:g} s")
            given_up = given_up + expired
        self._completions.give_up(channel, given_up)
        channel.calls.remove(call)
        self._fairness.call_ended(channel.share, call.started_at, now)
        if len(sent) == len(call.messages) and not given_up:
            self._admission.release(channel, sent, call.size)
        else:
            self._admission.release(channel, sent + given_up)
        self._completions.confirm(channel, sent)
        if given_up and not channel.pending:
            channel.condition.ran_empty(now)
        if sent and self._completions.log.has_trouble and channel.is_recovered:
            self._completions.log.recovered(channel)

    def _observe(self, call: Attempt, outcome: Outcome, now: float) -> None:
        if self._settings.statistics_enabled and call.messages:
            series = call.channel.series
            series.batch_size.observe(len(call.messages))
            series.handler_seconds.observe(now - call.started_at)
            if outcome.sent:
                series.delivery_seconds.observe(max(0.0, now - outcome.sent[0]._accepted_at))

    def set_weight(self, name: str, weight: float, now: float) -> None:
        self._registry.weights[name] = weight
        if channel := self._registry.channels.get(name):
            self._fairness.set_ready(channel.share, False, now)
            channel.share.weight = weight
            self._registry.note_change(channel)

    def retry_at_once(self) -> None:
        for channel in list(self._registry.busy):
            channel.backoff.hurry()
            channel.retries.make_due()
            for pace in channel.gates.queues:
                pace.start_afresh()
            self._registry.note_change(channel)

    def abandon_all(self, now: float) -> None:
        """Let go of whatever is pending. No reservation or put is open by now."""
        for channel in list(self._registry.busy):
            for started_at in list(channel.share.running_since):
                self._fairness.call_ended(channel.share, started_at, now)
            # Dicts, since a move that a KeyboardInterrupt cut short leaves a message in two places.
            in_flight = {message: None for call in channel.calls for message in call.messages}
            waiting = {m: None for q in channel.waiting_queues() for m in q if m not in in_flight}
            self._admission.abandon(channel, list(in_flight), list(waiting))
