"""What a channel's calls have shown: whether it is down, and whether a lone message is to blame."""

from math import inf

from ..message import REFUSALS, Message, explain_giving_up, history_of
from ..settings import RetryPolicy
from .circuit import BISECT_ODDS, GIVE_UP_ODDS, CallFailure, Chance, Circuit, failures_to_open
from .slots import Call

#: A bisection pauses for a probe after this many failed calls in a row.
SEVERAL_CALLS = 4
#: This many open the circuit even if no probe has come back.
MANY_CALLS = 20


class Evidence:
    """Owns a channel's circuit breaker, its estimate of chance, and its clock for `stuck_after`."""

    __slots__ = (
        "_deliveries",
        "_delivering_seconds",
        "_failed_probes",
        "_is_troubled",
        "_surprises",
        "_tolerated_probes",
        "chance",
        "circuit",
        "delivered_at",
        "is_fruitless",
    )

    def __init__(self) -> None:
        self.circuit = Circuit()
        self.chance = Chance()
        #: Whether any call has failed since the last success.
        self._is_troubled = False
        #: Whether any has delivered nothing, for whatever reason. `judge` sets it.
        self.is_fruitless = False
        #: Conclusive failures since then, and how many of them open the circuit.
        self._failed_probes = 0
        self._tolerated_probes = 1
        #: Those of them that nothing had led us to expect. Two of these mean an outage.
        self._surprises = 0
        self._deliveries = 0
        self.delivered_at = -inf
        #: A clock that runs only from one delivery to the next.
        self._delivering_seconds = 0.0

    @property
    def has_doubts(self) -> bool:
        """Whether so many calls have failed in a row that a probe must come before more retries."""
        return self.circuit.failed_calls >= max(SEVERAL_CALLS, self._tolerated_probes)

    def record_success(
        self, policy: RetryPolicy, now: float, *, is_suspect: bool, is_fair_sample: bool
    ) -> bool:
        """Return whether it ends an outage."""
        # The failures of suspects do not count toward chance, so their successes must not either.
        if not (self.circuit.is_open or is_suspect):
            self.chance.calls.record(False)
            if is_fair_sample:
                self.chance.samples.record(False)
        was_an_outage = self.circuit.is_open and self._surprises >= 2
        if self._deliveries and not was_an_outage and policy.stuck_after:
            # A long silence may have been an outage that no fresh message came to reveal.
            self._delivering_seconds += min(now - self.delivered_at, policy.stuck_after / 5)
        self.delivered_at = now
        self._deliveries += 1
        self.is_fruitless = False
        if self._is_troubled:
            self._is_troubled = False
            self._failed_probes = 0
            self._surprises = 0
            self.circuit.close()
        return was_an_outage

    def record_wrong_blame(self, message: Message) -> None:
        """It has been delivered, so any failures that counted against it were chance after all."""
        for _ in range(history_of(message).blame):
            self.chance.samples.record(True)

    def record_failure(self, call: Call, failure: CallFailure, now: float) -> None:
        """A call that was expected to succeed delivered nothing."""
        circuit = self.circuit
        if not circuit.failed_calls:
            # This is fixed before the failures count, or a run of them would explain itself.
            self._tolerated_probes = failures_to_open(self.chance.calls)
        self._is_troubled = True
        circuit.record_failure(call.is_slow(failure.timed_out, now))
        if not circuit.is_open:  # An outage says nothing about chance.
            self.chance.calls.record(True)
            if failure.is_fair_sample:
                self.chance.samples.record(True)
        self._failed_probes += failure.is_conclusive
        self._surprises += failure.is_conclusive and failure.is_unsuspected
        if (
            failure.timed_out
            or self._failed_probes >= self._tolerated_probes
            or circuit.failed_calls >= MANY_CALLS + self._tolerated_probes
        ):
            circuit.open()

    def record_expected_failure(self, call: Call, failure: CallFailure, now: float) -> None:
        """A suspect has failed again, which says nothing about the destination."""
        self._is_troubled = True
        self.circuit.record_failure(call.is_slow(failure.timed_out, now), was_expected=True)

    def is_to_blame(self, message: Message, policy: RetryPolicy) -> bool:
        """Count the failure of a message that went alone. If it is to be given up, say why in it.

        A failure counts against it only if the channel has delivered since its last one.
        """
        history = history_of(message)
        is_refused = history.verdict in REFUSALS
        others_were_sent = history.deliveries_seen not in (None, self._deliveries)
        history.deliveries_seen = self._deliveries
        if self.circuit.is_open:
            return False
        if not (others_were_sent or self.vouches_for_a_refusal(message)):
            return False
        if not history.blame:
            history.blamed_since = self._delivering_seconds
        history.blame += 1
        history.odds_of_chance *= self.chance.at_worst
        if not self._is_beyond_chance(message):
            return False
        if is_refused:
            why = f"refused alone {history.blame} times while others were accepted"
        elif policy.stuck_after is None:
            return False
        elif self._delivering_seconds - history.blamed_since >= policy.stuck_after:
            why = f"failed for {policy.stuck_after:g} s while others were sent"
        else:
            return False
        explain_giving_up([message], why)
        return True

    def has_stalled_its_channel(self, message: Message, policy: RetryPolicy, now: float) -> bool:
        """For an ordered channel with every key held back, where no delivery can come.

        The clock then runs on for a message that has already failed too often for chance. If it is
        to be given up, say why in it.
        """
        history = history_of(message)
        if not self._is_beyond_chance(message) or self._surprises >= 2:
            return False
        seconds = self._delivering_seconds - history.blamed_since + now - self.delivered_at
        if policy.stuck_after is None or seconds < policy.stuck_after:
            return False
        explain_giving_up([message], f"failed for {policy.stuck_after:g} s, with its key held back")
        return True

    def _is_beyond_chance(self, message: Message) -> bool:
        """Chance may have been higher at its earlier failures, or have been underrated then."""
        history = history_of(message)
        return max(history.odds_of_chance, self.chance.at_worst**history.blame) <= GIVE_UP_ODDS

    def vouches_for_a_refusal(self, message: Message) -> bool:
        """Whether a refusal counts with no new success, which cannot come once traffic has ended.

        The latest success must be later than the message's first refusal. The destination must
        have refused no new message since, and have no record of refusing at random.
        """
        history = history_of(message)
        has_been_passed = history.is_in_search or history.blame > 0
        is_reliable = self.chance.likely <= BISECT_ODDS
        is_refused = history.verdict in REFUSALS
        return is_refused and has_been_passed and is_reliable and not self._surprises
