"""One handler, however many channels use it: how hard it may be pushed right now."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from ..handler import MessageHandler, Outcome
from ..settings import DestinationSettings, merge_options
from .circuit import CallFailure, Circuit, FailureRate, Rank, failures_to_open
from .limits import BatchSizeLimit, ConcurrencyLimit, RateCap
from .slots import Call, Pool, Slots

LONGEST_DELAY_WHILE_CLOSING = 0.4
#: Calls that fail as slowly as this are too few to be a storm, so they need no backoff.
HUNG_SECONDS = 5.0
#: The pools that obey the adaptive concurrency limit. Too many calls may be what made one slow.
LIMITED_POOLS = ("regular", "slow")
#: After this many single messages have timed out beside other calls, one is tried all alone.
MOST_CROWDED_TIMEOUTS = 8


@dataclass(eq=False)
class StandIn:
    """A test's handler, which gets a destination's messages that were accepted up to `until`."""

    handler: MessageHandler
    until: float = inf


class Destination:
    """Owns a handler's settings, circuit breaker, limits and running calls.

    The sender, `on_failure` and the worker each ask it when a call may start, and tell it how each
    call ended. It knows nothing of messages, and a channel is only an identity to it.
    """

    def __init__(self, handler: MessageHandler, defaults: DestinationSettings) -> None:
        self.handler = handler
        self._defaults = defaults
        self._options: dict[str, Any] = {}
        self.slots = Slots(defaults.max_concurrency)
        self._failure_rate = FailureRate()
        self._last_call_seconds: float | None = None
        #: The single messages that have timed out beside other calls since the last success.
        self._crowded_timeouts = 0
        self._crowded_at = -inf
        self._call_rate: RateCap | None = None
        self._message_rate: RateCap | None = None
        self.delivered_at = -inf
        #: The newest first.
        self.stand_ins: list[StandIn] = []
        self._apply(defaults)
        self.forget_trouble()

    def configure(self, options: Mapping[str, Any]) -> None:
        """Take the options of `add_message_handler`. Raises ConfigurationError for a wrong one."""
        merged = merge_options(self._options, options)
        if merged != self._options:
            self._apply(replace(self._defaults, **merged))
            self._options = merged

    @property
    def options(self) -> Mapping[str, Any]:
        return self._options

    def _apply(self, settings: DestinationSettings) -> None:
        self.settings = settings
        self.policy = settings.retry
        calls, messages = settings.max_calls_per_second, settings.max_messages_per_second
        # A rate can be added but never changed, and a new cap would forget what was just sent.
        self._call_rate = self._call_rate or (RateCap(calls) if calls else None)
        self._message_rate = self._message_rate or (RateCap(messages) if messages else None)
        largest = min(settings.requests_per_worker, self.handler.max_batch_messages)
        if self._message_rate is not None:
            largest = min(largest, self._message_rate.quota)
        self.batch_size = BatchSizeLimit(
            largest, self.handler.max_batch_bytes, settings.handler_timeout
        )
        self.slots.cap = min(settings.max_concurrency, self._defaults.max_concurrency)
        self.concurrency = ConcurrencyLimit(self.slots.cap)

    def forget_trouble(self) -> None:
        """Begin with a closed circuit, as after a close."""
        self.policy = self.settings.retry
        self.circuit = Circuit()
        #: Why the handler has not opened.
        self.open_error: str | None = None
        self.paused_until = -inf
        self.last_error: str | None = None
        #: When the latest run of failures began, and whether its latest was a timeout.
        self.failing_since = -inf
        self.has_timed_out = False
        #: The channel of the latest success.
        self.proven_channel: object = None
        self._first_failing_channel: object = None
        self._tolerated_failures = 0

    def begin_closing(self) -> None:
        """Retry at once and often, since little time is left. A pause that it asked for stays."""
        longest = min(self.policy.max_delay, LONGEST_DELAY_WHILE_CLOSING)
        self.policy = replace(self.policy, max_delay=longest)
        self.circuit.probe_at_once()

    def report_opening(self, error: str | None) -> None:
        """One assignment, so it needs no lock."""
        self.open_error = error

    # Stand-ins. One outlasts its test, so that no message of the test reaches the real handler.

    def add_stand_in(self, stand_in: StandIn, is_idle: bool) -> None:
        earlier = [each for each in self.stand_ins if each.until == inf or not is_idle]
        self.stand_ins = [stand_in, *earlier]
        self.forget_trouble()

    def stand_in_for(self, accepted_at: float) -> StandIn | None:
        covering = (each for each in self.stand_ins if accepted_at <= each.until)
        return min(covering, key=lambda each: each.until, default=None)

    @property
    def is_replaced(self) -> bool:
        return any(each.until == inf for each in self.stand_ins)

    # Starting a call.

    def pool_for(self, rank: Rank, pool: Pool) -> Pool:
        """After a hang, a channel that has not failed yet is likely to hang too."""
        return "slow" if self.circuit.is_slow and rank == Rank.CLEAN else pool

    def free_at(self, rank: Rank, pool: Pool, now: float) -> float:
        """When such a call may start. Infinity means that another call must end first."""
        if not self.slots.has_room_in(pool):
            return inf
        free_at = self.willing_at()
        if self.circuit.is_open:
            free_at = max(free_at, self._probe_at(rank))
        elif pool in LIMITED_POOLS and len(self.slots.running) >= self.concurrency.value:
            free_at = max(free_at, self._below_the_limit_at(now))
        return free_at

    def willing_at(self) -> float:
        """When any pause that it asked for has ended, and the user's rate limits allow a call."""
        willing_at = self.paused_until
        if self._call_rate is not None:
            willing_at = max(willing_at, self._call_rate.free_at())
        if self._message_rate is not None:
            willing_at = max(willing_at, self._message_rate.free_at())
        return willing_at

    @property
    def has_a_rate_limit(self) -> bool:
        return self._call_rate is not None or self._message_rate is not None

    def _probe_at(self, rank: Rank) -> float:
        """Probes go one at a time, but one that hangs holds the next back only for `max_delay`."""
        probes = [c for c in self.slots.running if c.probes_the_destination and not c.is_overdue]
        if len(probes) >= max(1, self.slots.cap // 2) and rank != Rank.PROVEN:
            return inf
        if probes and rank >= Rank.UNTRIED and self._crowded_timeouts >= MOST_CROWDED_TIMEOUTS:
            return inf
        probe_at = self.circuit.probe_at(rank)
        if self.circuit.is_slow and rank <= Rank.CLEAN:
            return probe_at  # Perhaps only some channels hang, and each must be tried to find out.
        for probe in probes:
            if probe.rank <= rank:
                probe_at = max(probe_at, probe.started_at + self.policy.max_delay)
        return probe_at

    def _below_the_limit_at(self, now: float) -> float:
        """A call that seems to hang stops counting, or it could block a low limit all alone."""
        usual = self._last_call_seconds
        patience = self.settings.handler_timeout / 3 if usual is None else max(1.0, 4 * usual)
        starts = [call.started_at for call in self.slots.running if call.pool in LIMITED_POOLS]
        limit = self.concurrency.value
        return starts[-limit] + patience if len(starts) >= limit else -inf

    def batch_limits(self, now: float) -> tuple[int, int]:
        """The most messages and bytes for a call that starts now."""
        most = self.batch_size.messages
        if self._message_rate is not None:
            most = max(1, min(most, self._message_rate.room(now)))
        return most, self.batch_size.bytes

    def may_exceed_at(self, most_unanswered: float) -> float:
        """When it may start a call, if only so many may have begun since its latest delivery.

        Threads may never return, so it gets one more in the end, at intervals that double.
        """
        starts = [c.started_at for c in self.slots.running if c.started_at > self.delivered_at]
        if len(starts) < most_unanswered:
            return -inf
        return starts[-1] + (starts[-1] - starts[0]) + 2 * self.settings.handler_timeout

    def call_started(self, call: Call) -> None:
        self.slots.take(call)
        self.spend(call.count, call.started_at)

    def spend(self, count: int, now: float) -> None:
        """Count one call of that many messages toward the rate limits."""
        if self._call_rate is not None:
            self._call_rate.spend(1, now)
        if self._message_rate is not None:
            self._message_rate.spend(count, now)

    # Learning from its end.

    def record_success(self, call: Call, channel: object, delivered: int, now: float) -> None:
        """The call delivered at least one message."""
        if not self.circuit.is_open:
            self._failure_rate.record(False)
        if self.circuit.failed_calls:
            self.circuit.close()
            self.has_timed_out = False
        self.proven_channel = channel
        self.delivered_at = now
        self._last_call_seconds = seconds = now - call.started_at
        running = len(self.slots.running) or 1
        if self._crowded_timeouts and call.count == 1:
            # If the calls share a narrow link, this many finish in half of the timeout.
            fitting = running * self.settings.handler_timeout / 2 / max(seconds, 1e-6)
            self.concurrency.lower_to(max(1, int(min(fitting, self.slots.cap))), now)
        self._crowded_timeouts = 0
        if running > 1 and 2 * delivered > call.count:
            self._mark_the_overtaken(call)
        if delivered == call.count:
            crowding = max(1, self.concurrency.value / running)
            self.batch_size.delivered(call.count, call.size, seconds * crowding, now)

    def _mark_the_overtaken(self, answered: Call) -> None:
        for call in self.slots.running:
            if call.started_at >= answered.started_at:
                return  # They are in the order of their starts.
            if call.count <= answered.count and call.size <= answered.size:
                call.is_overtaken = True

    def record_failure(
        self, call: Call, channel: object, failure: CallFailure, now: float, jitter: float
    ) -> None:
        """The call delivered nothing."""
        circuit = self.circuit
        if not circuit.failed_calls:
            self.failing_since = call.started_at
            self._first_failing_channel = channel
            self._tolerated_failures = failures_to_open(self._failure_rate)
        self.has_timed_out = failure.timed_out
        circuit.record_failure(failure.timed_out or now - call.started_at >= HUNG_SECONDS)
        if not circuit.is_open:
            self._failure_rate.record(True)
            is_widespread = channel is not self._first_failing_channel
            if is_widespread and circuit.failed_calls >= self._tolerated_failures:
                circuit.open()
        if circuit.is_open and (failure.is_conclusive or call.probes_the_destination):
            # A channel that hangs has waited already, and the next one may well be healthy.
            rank = max(call.rank, Rank.UNTRIED) if circuit.is_slow else call.rank
            circuit.back_off(rank, call.started_at, now, self.policy, jitter)

    def record_timeout(self, call: Call, now: float) -> None:
        """The call was cancelled at its timeout, so it may have been too large."""
        if call.is_overtaken:
            return
        if call.count > 1:
            self.batch_size.timed_out(call.count, call.size, now)
        elif call.pool in LIMITED_POOLS and len(self.slots.running) > 1:
            self._crowded_timeouts += 1
            self._crowded_at = now
        else:
            self.batch_size.allow_growth()
            if call.started_at >= self._crowded_at:  # It was alone for all of its time.
                self._crowded_timeouts = 0

    def record_error(self, outcome: Outcome, reason: str | None, now: float) -> None:
        """Keep the reason for `health()`, and pause if the handler asked for that."""
        self.last_error = reason
        if outcome.retry_after:
            self.paused_until = max(self.paused_until, now + outcome.retry_after)

    def record_duration(self, call: Call, now: float) -> None:
        """For a call that was answered while more work waited for this destination."""
        if call.pool == "regular" and not call.probes_the_destination and not call.is_overdue:
            self.concurrency.record(call.started_at, now, len(self.slots.running))
