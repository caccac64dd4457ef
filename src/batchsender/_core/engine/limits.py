"""The limits on one destination: the size of a batch, the calls at once, and the rate."""

from collections import deque
from math import ceil, inf, log, sqrt

#: How long batches stay small after the destination has refused one as too large.
TOO_LARGE_HOLD_SECONDS = 60.0


class BatchSizeLimit:
    """Owns the largest batch that a destination gets now, at or below the configured one.

    A timeout or a refusal cuts it (multiplicative decrease). It grows again to the size that
    successful calls suggest would take a third of the timeout.
    """

    def __init__(self, most_messages: int, most_bytes: int, timeout: float) -> None:
        self.messages = most_messages
        self.bytes = most_bytes
        self._most_messages = most_messages
        self._most_bytes = most_bytes
        self._timeout = timeout
        self._is_cut = False
        #: Until this time, it grows only to the count and the size in `_ceiling`.
        self._held_until = -inf
        self._ceiling = most_messages, most_bytes
        self._next_hold = timeout
        #: The count and the size of the largest recent batch that was delivered.
        self._proven_messages = 0
        self._proven_bytes = 0

    def timed_out(self, count: int, size: int, now: float) -> None:
        self._cut(ceil(count / 3), ceil(size / 3) or self.bytes)
        if not self._was_size_the_cause(count, size):
            return
        self._ceiling = self.messages, self.bytes
        if now >= self._held_until:
            # Some destinations are quick up to a size and hang above it, so trials grow rarer.
            self._held_until = now + self._next_hold
            self._next_hold = min(2 * self._next_hold, 20 * self._timeout)

    def too_large(self, count: int, size: int, now: float) -> None:
        if self._was_size_the_cause(count, size):
            self._held_until = now + TOO_LARGE_HOLD_SECONDS
        if size:  # The count stays, so that one huge message does not shrink batches of small ones.
            self._cut(self.messages, ceil(size / 2))
        else:
            self._cut(ceil(count / 2), self.bytes)
        self._ceiling = self.messages, self.bytes

    def allow_growth(self) -> None:
        """A single message has failed in the same way, so the size may not have been the cause."""
        self._held_until = -inf

    def delivered(self, count: int, size: int, seconds: float, now: float) -> None:
        """`seconds` is what the call would have taken beside as many others as are allowed."""
        if count > self._proven_messages:
            self._proven_messages = count
        if size > self._proven_bytes:
            self._proven_bytes = size
        if not self._is_cut or seconds > 0.6 * self._timeout:
            return
        is_held = now < self._held_until
        most, most_bytes = self._ceiling if is_held else (self._most_messages, self._most_bytes)
        # A destination that is slow for any size would never grow by proportion alone.
        growth = max(1.1, min(self._timeout / 3 / max(seconds, 1e-6), 1e9))
        self.messages = min(max(self.messages, ceil(count * growth)), most)
        self.bytes = min(max(self.bytes, ceil(size * growth)), most_bytes)
        self._is_cut = self.messages < self._most_messages or self.bytes < self._most_bytes

    def _was_size_the_cause(self, count: int, size: int) -> bool:
        """Not if as large a batch was delivered lately. That evidence fades with each use."""
        is_larger = count > self._proven_messages or size > self._proven_bytes
        self._proven_messages = self._proven_messages * 3 // 4
        self._proven_bytes = self._proven_bytes * 3 // 4
        return is_larger

    def _cut(self, count: int, size: int) -> None:
        self.messages = min(self.messages, count)
        self.bytes = min(self.bytes, size)
        self._is_cut = True


FIRST_CONCURRENCY = 8
TRIAL_CALLS = 12
#: A trial that has lasted this long may end with fewer calls, if they all took about as long.
SLOW_TRIAL_SECONDS = 1.0
#: The size of a step up, by the number of gains in a row. It speeds up as TCP's slow start does.
GROWTH = (4 / 3, 4 / 3, 2, 4)
#: The rest after two trials that gained nothing, as a multiple of one measurement's time.
REST_FACTOR = 30
#: After this long with no work waiting, what was learned is out of date.
FORGET_SECONDS = 60.0
#: Calls that are quicker than this on average say nothing about the destination.
LEAST_MEASURABLE_SECONDS = 0.001


class _Measurement:
    """Owns the durations of the calls that ran under one concurrency limit."""

    def __init__(self, limit: int, began_at: float) -> None:
        self.limit = limit
        self.began_at = began_at
        self._count = 0
        self._running = 0
        self._seconds = 0.0
        self._squares = 0.0

    def add(self, seconds: float, running: int) -> None:
        self._count += 1
        self._running += running
        self._seconds += seconds
        self._squares += seconds * seconds

    def is_complete(self, now: float) -> bool:
        if (
            now - self.began_at > SLOW_TRIAL_SECONDS
            and self._count >= max(4, self.limit // 2)
            and self.error <= 0.03
        ):
            return True
        enough = max(TRIAL_CALLS, self.limit // 2)
        return self._count >= enough and (self.error <= 0.1 or self._count >= 4 * enough)

    @property
    def running(self) -> float:
        """The calls that really ran at once. Other destinations may keep that below the limit."""
        return self._running / self._count

    @property
    def seconds(self) -> float:
        return max(self._seconds / self._count, 1e-9)

    @property
    def error(self) -> float:
        """The standard error of `seconds`, as a share of it."""
        variance = max(0.0, self._squares / self._count - self.seconds**2)
        return sqrt(variance / self._count) / self.seconds


class ConcurrencyLimit:
    """Owns the number of calls that a destination gets at once, and finds it by hill climbing.

    While work waits for a slot, it measures the current limit and then tries a step up or down.
    By Little's law, throughput is concurrency divided by duration. The lower limit is kept if calls
    slow down in proportion at the higher one, since the higher one then buys no throughput.
    """

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._last_recorded_at = -inf
        self._start_over(inf)

    def _start_over(self, now: float) -> None:
        self.value = min(self._cap, FIRST_CONCURRENCY)
        self._measuring = _Measurement(self.value, now)
        #: The measurement of the limit that is kept so far. With one, `value` is on trial.
        self._best: _Measurement | None = None
        self._goes_up = True
        self._misses = 0
        self._gains = 2  # The first step up is a doubling.
        self._rests_until = -inf
        self._usual_seconds = inf
        self._slow_calls = 0

    def lower_to(self, limit: int, now: float) -> None:
        """For a destination that cannot finish even single messages in time at this limit."""
        if limit < self.value:
            self._start_over(now)
            self.value = limit
            self._gains = 0
            self._measuring = _Measurement(limit, now)
            self._last_recorded_at = now

    def record(self, started_at: float, now: float, running: int) -> None:
        """Take the duration of a call that ended while more work waited for a slot."""
        if started_at > self._last_recorded_at + FORGET_SECONDS:
            self._start_over(now)
        self._last_recorded_at = now
        if now < self._rests_until:
            self._rest(now - started_at, now)
        elif started_at >= self._measuring.began_at:
            self._measuring.add(now - started_at, running)
            if self._measuring.is_complete(now):
                self._judge(self._measuring, now)

    def _rest(self, seconds: float, now: float) -> None:
        """The rest ends early if the destination has become much slower."""
        self._slow_calls = self._slow_calls + 1 if seconds > 2 * self._usual_seconds else 0
        if self._slow_calls >= TRIAL_CALLS:
            self._rests_until = -inf
            self._goes_up = False
            self._measuring = _Measurement(self.value, now)

    def _judge(self, measured: _Measurement, now: float) -> None:
        if self._best is None:
            self._best = measured
        elif self._is_gain(self._best, measured):
            self._best = measured
            self._misses = 0
            self._gains += 1
        else:
            self._turn_around()
        while self._misses < 2:
            if (limit := self._next_trial(self._best)) is not None:
                self.value = limit
                self._measuring = _Measurement(limit, now)
                return
            self._turn_around()
        self._begin_rest(self._best, now + REST_FACTOR * (now - measured.began_at))

    def _is_gain(self, best: _Measurement, trial: _Measurement) -> bool:
        low, high = (best, trial) if self._goes_up else (trial, best)
        if high.running <= low.running:
            return False
        slowdown = log(high.seconds / low.seconds) - sqrt(high.error**2 + low.error**2)
        higher_is_useless = slowdown > 0.85 * log(high.running / low.running)
        return higher_is_useless != self._goes_up

    def _next_trial(self, best: _Measurement) -> int | None:
        if not self._goes_up:
            limit = int(0.75 * best.running + 0.25)
            return (
                limit
                if 1 <= limit < best.limit and best.seconds > LEAST_MEASURABLE_SECONDS
                else None
            )
        growth = GROWTH[min(self._gains, len(GROWTH) - 1)]
        limit = min(ceil(best.limit * growth), self._cap)
        is_in_use = best.running > 0.75 * best.limit
        return limit if limit > best.limit and is_in_use else None

    def _turn_around(self) -> None:
        self._misses += 1
        self._gains = 0
        self._goes_up = not self._goes_up

    def _begin_rest(self, best: _Measurement, until: float) -> None:
        self.value = best.limit
        self._usual_seconds = best.seconds
        self._rests_until = until
        self._measuring = _Measurement(best.limit, until)
        self._best = None
        self._misses = 0
        self._slow_calls = 0


#: A timer may be this late without lowering the rate.
LATENESS_SECONDS = 0.01


class RateCap:
    """Owns the log of what was sent in the last second, to keep a rate that the user has set.

    Calls are spaced evenly. The sliding window also makes sure that no second holds too many.
    """

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        #: The most that one window holds. The window is longer than a second for a fraction.
        self.quota = ceil(per_second)
        self._window = self.quota / per_second
        self._log: deque[tuple[float, int]] = deque()  # When each amount leaves the window.
        self._used = 0
        self._spaced_until = -inf

    def free_at(self) -> float:
        if self._used >= self.quota:
            return max(self._spaced_until, self._log[0][0])
        return self._spaced_until

    def room(self, now: float) -> int:
        # A microsecond's allowance keeps rounding from splitting a batch that is due just now.
        while self._log and self._log[0][0] <= now + 1e-6:
            self._used -= self._log.popleft()[1]
        return self.quota - self._used

    def spend(self, amount: int, now: float) -> None:
        self.room(now)
        self._log.append((now + self._window, amount))
        self._used += amount
        is_on_time = now - self._spaced_until <= LATENESS_SECONDS
        self._spaced_until = (self._spaced_until if is_on_time else now) + amount / self._per_second
