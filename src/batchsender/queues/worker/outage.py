"""The circuit breaker for failures that the handler does not explain. It never waits.

One failure may be the message's fault. Many different messages that fail with no success between
them are an outage. The worker then sends probes, by the sender's rules of backoff, and puts the
other messages back with no try used.
"""

from collections.abc import Callable
from math import inf

from ..._core.engine.circuit import Circuit, Rank
from ..._core.settings import RetryPolicy
from ..envelope import Envelope

#: So many different messages must fail in a row. A batch counts as at most half of them.
FAILURES_TO_OPEN = 10
MOST_FAILURES_TO_OPEN = 2560
#: "Lately", in units of the longest wait between probes. By default it is a minute.
LATELY = 12
#: Messages that are put off come back at about this rate, so a large backlog is seldom rewritten.
RETURNS_PER_SECOND = 100
#: None waits for more than this share of the outage so far, since that delays the recovery.
PUT_OFF_SHARE = 0.25
LONGEST_PUT_OFF_SECONDS = 300.0
SHORTEST_PUT_OFF_SECONDS = 0.05


class Breaker:
    """Owns the evidence of an outage for one channel or one job, and the times of its probes."""

    def __init__(self, policy: RetryPolicy, jitter: Callable[[], float]) -> None:
        self._policy = policy
        self._jitter = jitter
        self._circuit = Circuit()
        #: The failed calls since the last success, by their first message and their size.
        self._failed: set[tuple[str, int]] = set()
        self._failures = 0
        self._failures_to_open = FAILURES_TO_OPEN
        self._worst_rank = Rank.REPEAT
        self.opened_at = self._closed_at = -inf
        #: Until then, messages with tries to spare are known to be waiting.
        self._has_others_until = -inf
        self._last_try_at = -inf
        self._paced_until = -inf

    @property
    def is_open(self) -> bool:
        return self._circuit.is_open

    def record_success(self, began_at: float, now: float) -> bool:
        """Return whether it ends an outage. A call from before the outage says nothing of it."""
        was_open = self.is_open
        if was_open and began_at < self.opened_at:
            return False
        if was_open:
            self._closed_at = now
        self._circuit.close()
        self._failed.clear()
        self._failures = 0
        self._worst_rank = Rank.REPEAT
        return was_open

    def record_failure(self, batch: list[Envelope], now: float) -> bool:
        """For a call that delivered nothing. Return whether it opens the circuit."""
        if self.is_open or (call := (batch[0].id, len(batch))) in self._failed:
            return False
        self._failed.add(call)
        self._failures += min(len(batch), FAILURES_TO_OPEN // 2)
        self._worst_rank = min(self._worst_rank, _rank_of(batch[0]))
        lately = LATELY * self._policy.max_delay
        if now > self._closed_at + lately:
            self._failures_to_open = FAILURES_TO_OPEN
        if self._failures < self._failures_to_open:
            return False
        # If it opens again soon, the cause is more likely a run of bad messages than an outage.
        self._failures_to_open = min(4 * self._failures_to_open, MOST_FAILURES_TO_OPEN)
        self._circuit.open()
        self._circuit.back_off(self._worst_rank, now, now, self._policy, self._jitter())
        self.opened_at = now
        self._has_others_until = now + self._policy.max_delay / 5
        self._last_try_at = now + lately
        return True

    def choose_probe(
        self, candidates: list[Envelope], on_last_try: set[Envelope], now: float
    ) -> Envelope | None:
        """If one is due, the one with the least to lose.

        Among equals it is the newest, since a run of bad messages may stand before good ones.
        """
        if not on_last_try.issuperset(candidates):
            self._expect_others(now)
        due_at = {each: self._probe_at(each, on_last_try) for each in reversed(candidates)}
        probe = min(due_at, key=lambda each: (due_at[each], each.attempts))
        if due_at[probe] > now:
            return None
        # It counts as failed from its start, so a probe that hangs does not stop the next.
        self._circuit.back_off(_rank_of(probe), now, now, self._policy, self._jitter())
        if probe in on_last_try and probe.attempts > 1:
            self._last_try_at = now + LATELY * self._policy.max_delay
        return probe

    def next_probe_in(
        self, envelopes: list[Envelope], on_last_try: set[Envelope], now: float
    ) -> float:
        soonest = min(self._probe_at(each, on_last_try) for each in envelopes)
        return max(min(soonest - now, self._policy.max_delay), SHORTEST_PUT_OFF_SECONDS)

    def put_off(
        self, count: int, wait: float, now: float, *, hide: bool, have_spare_tries: bool
    ) -> float:
        """How long so many messages are to stay in the queue, which is at least `wait`.

        With `hide` they miss the next few probes, which then reach the messages behind them.
        """
        step = 3 * wait if hide else count / RETURNS_PER_SECOND
        paced = max(self._paced_until - now, 0) + step
        longest = min(PUT_OFF_SHARE * (now - self.opened_at), LONGEST_PUT_OFF_SECONDS)
        delay = max(wait, min(paced, longest))
        self._paced_until = now + min(paced, delay)
        if have_spare_tries:
            self._expect_others(now + delay)
        return delay

    def _expect_others(self, at: float) -> None:
        self._has_others_until = max(self._has_others_until, at + self._policy.max_delay / 5)

    def _probe_at(self, envelope: Envelope, on_last_try: set[Envelope]) -> float:
        rank = _rank_of(envelope)
        probe_at = self._circuit.probe_at(rank)
        if rank == Rank.REPEAT and envelope in on_last_try:
            # A failure would set it aside, so it seldom goes while others could.
            return max(probe_at, min(self._has_others_until, self._last_try_at))
        return probe_at


def _rank_of(envelope: Envelope) -> Rank:
    return Rank.UNTRIED if envelope.attempts == 1 else Rank.REPEAT
