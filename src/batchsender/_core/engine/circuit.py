"""The circuit breaker, and the estimate of how often calls fail by chance.

A failed call proves little. The destination may be down, it may drop calls at random, or the batch
may hold a bad message. The classes here keep the evidence that tells those cases apart.
"""

from enum import IntEnum
from math import ceil, inf, log
from typing import NamedTuple

from ..settings import RetryPolicy

#: Nothing is assumed to be more reliable than this, or less.
LEAST_CHANCE = 0.02
MOST_CHANCE = 0.9

# How improbable a run of failures must be before the engine acts on it. The more harm a wrong
# decision would do, the smaller the number.
BISECT_ODDS = 0.15
OPEN_ODDS = 1e-3
UNLUCKY_ODDS = 1e-4
GIVE_UP_ODDS = 1e-9

MOST_FAILURES_TO_OPEN = 15


class FailureRate:
    """Owns the latest 64 results of some kind of call, as one bit each."""

    __slots__ = ("_count", "_failures")

    def __init__(self) -> None:
        self._failures = 0
        self._count = 0

    def record(self, failed: bool) -> None:
        if failed or self._failures:
            self._failures = (self._failures << 1 | failed) & 0xFFFF_FFFF_FFFF_FFFF
        if self._count < 64:
            self._count += 1

    @property
    def likely(self) -> float:
        """The best guess. It starts from eight imagined successes, so one failure is no trend."""
        return self._failures.bit_count() / min(self._count + 8, 64)

    @property
    def at_worst(self) -> float:
        """A cautious guess. It is high while results are few, or if the last eight are bad."""
        overall = (self._failures.bit_count() + 0.25) / (self._count + 1)
        return max(overall, (self._failures & 0xFF).bit_count() / 8)


class Chance:
    """Owns a channel's estimate of how often a good message fails, through no fault of its own.

    Single messages measure that, if they are a fair sample. They are rare while all goes well, so
    the failure rate of all calls serves as an upper bound that stays up to date.
    """

    __slots__ = ("calls", "samples")

    def __init__(self) -> None:
        self.samples = FailureRate()
        self.calls = FailureRate()

    @property
    def likely(self) -> float:
        return min(self.samples.likely, self.calls.likely)

    @property
    def at_worst(self) -> float:
        return max(LEAST_CHANCE, min(self.samples.at_worst, self.calls.at_worst, MOST_CHANCE))


def run_length(chance: float, odds: float) -> int:
    """The fewest failures in a row that chance would produce at no more than these odds."""
    return ceil(log(odds) / log(min(max(chance, LEAST_CHANCE), MOST_CHANCE)))


def failures_to_open(calls: FailureRate) -> int:
    """How many conclusive failures in a row open a circuit. With a clean record, one does."""
    return min(run_length(calls.likely, OPEN_ODDS) - 1, MOST_FAILURES_TO_OPEN)


class Rank(IntEnum):
    """How much reason there is to expect that a call will fail.

    Each rank backs off separately. So a message that always fails cannot delay a new one, and a
    broken channel cannot delay a channel that works.
    """

    #: On the channel that the destination delivered for last.
    PROVEN = 0
    #: On any other channel whose own circuit is closed.
    CLEAN = 1
    #: A message that has not been tried, on a channel whose circuit is open.
    UNTRIED = 2
    #: Messages that have failed before.
    REPEAT = 3


class CallFailure(NamedTuple):
    """What a call that delivered nothing says about its destination."""

    #: No other message of its batch can be the cause: it was a probe, or the handler said so.
    is_conclusive: bool
    timed_out: bool = False
    #: There was no reason to suspect its messages.
    is_unsuspected: bool = False
    #: Its messages were as likely to fail as any others, so it may go into the estimate of chance.
    is_fair_sample: bool = False


class Circuit:
    """A circuit breaker with exponential backoff. It owns the times of the next probes.

    Its owner, a channel or a destination, decides when to open it. Any success closes it.
    """

    __slots__ = ("_backoffs", "failed_calls", "is_open", "is_slow")

    def __init__(self) -> None:
        self.is_open = False
        #: Whether its owner took the latest failure for a hang.
        self.is_slow = False
        #: The calls that have failed since the last success, but for those of suspects.
        self.failed_calls = 0
        #: For each rank that has failed: how many times in a row, and when it may probe again.
        self._backoffs: dict[Rank, tuple[int, float]] = {}

    def probe_at(self, rank: Rank) -> float:
        return self._backoffs[rank][1] if rank in self._backoffs else -inf

    def open(self) -> None:
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        self.is_slow = False
        self.failed_calls = 0
        self._backoffs.clear()

    def record_failure(self, is_slow: bool, *, was_expected: bool = False) -> None:
        self.failed_calls += not was_expected
        self.is_slow = is_slow

    def back_off(
        self, rank: Rank, started_at: float, now: float, policy: RetryPolicy, jitter: float
    ) -> None:
        """Delay the next probe of this rank. Ranks with worse prospects wait at least briefly."""
        for each in map(Rank, range(rank, len(Rank))):
            failures, probe_at = self._backoffs.get(each, (0, -inf))
            # Calls that were running together and fail together count as one failure.
            if not failures or (each == rank and started_at >= probe_at):
                failures += 1
            delay = policy.delay(failures if each == rank else 1, jitter)
            self._backoffs[each] = failures, max(probe_at, now + delay)

    def probe_at_once(self) -> None:
        self._backoffs = {rank: (count, -inf) for rank, (count, _) in self._backoffs.items()}
