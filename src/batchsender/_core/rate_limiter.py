"""The rate toward one part of a destination that throttles, such as a shard."""

from math import inf

QUANTUM = 0.05  # seconds of traffic that go together
CATCH_UP = 0.1  # how late a turn may be and still be made up
WINDOW = 1.0  # limits are by the second, so a shorter look would mislead
BLACKOUT_REFUSALS = 6
LEAST_SHARE = 0.02


class RateLimiter:
    """Starts at the stated limits, falls to what gets through, and creeps up again.

    A cost is the seconds that something takes at the stated limits.
    """

    def __init__(self, messages_per_second: float = inf, bytes_per_second: float = inf) -> None:
        self._messages_per_second = messages_per_second
        self._bytes_per_second = bytes_per_second
        self.start_afresh()

    def start_afresh(self) -> None:
        self.free_at = -inf
        self._share = self._too_much = 1.0
        self._refusals = 0  # turns in a row of which nothing got through
        self._calm_windows = 0
        self._start_window(-inf)

    def _start_window(self, now: float) -> None:
        self._window_start = now
        self._accepted = 0.0
        self._was_throttled = False

    def cost(self, count: int, size: int) -> float:
        return max(count / self._messages_per_second, size / self._bytes_per_second)

    def allowance(self, now: float) -> float:
        if self._refusals:  # only a probe
            return QUANTUM * self._share / 4.0 ** min(self._refusals, 3)
        return (QUANTUM + min(now - self.free_at, CATCH_UP)) * self._share

    def spend(self, cost: float, now: float) -> None:
        # A large message at a small share must not close the gate for long after the trouble ends.
        seconds = min(cost / self._share, max(cost, 2 * WINDOW))
        self.free_at = max(self.free_at, now - CATCH_UP) + seconds
        if self._refusals:
            self._pause(now)

    def _pause(self, now: float) -> None:
        pause = QUANTUM * 2 ** min(self._refusals // 2, 3)
        # On a grid, so that the probes of many shards share a request.
        self.free_at = max(self.free_at, round(now / pause + 1) * pause)

    def overrun(self, now: float) -> None:
        """Messages that had no turn were throttled. The second after that is no fair measure."""
        self.free_at = max(self.free_at, now + QUANTUM)
        self._start_window(now + WINDOW)

    def learn(self, cost: float, throttled: float, now: float) -> None:
        """`throttled` is the fraction of a turn that did not get through."""
        if now > self._window_start:
            self._was_throttled |= throttled > 0
            self._accepted += cost * (1 - throttled)
        if throttled == 1:
            self._refusals += 1
            self._pause(now)
            return
        if self._refusals > BLACKOUT_REFUSALS:  # which says nothing about the rate
            self._start_window(now)
        self._refusals = 0
        if (seconds := now - self._window_start) >= WINDOW:
            self._adjust(self._accepted / seconds)
            self._start_window(now)

    def _adjust(self, got_through: float) -> None:
        if self._was_throttled:
            self._calm_windows, self._too_much = 0, self._share
            self._share = max(min(got_through, self._share), self._share / 4, LEAST_SHARE)
        elif got_through > self._share / 2:  # only while it is the pace that holds traffic back
            self._calm_windows += 1
            growth = min(0.01 * 2.0 ** min(self._calm_windows - 1, 8), 1)
            # Our own pauses made the cut too deep, so half of it is taken back at once.
            self._share = max(self._share * (1 + growth), (self._share + self._too_much) / 2)


#: For messages that wait only for the next call.
AT_ONCE = RateLimiter()
