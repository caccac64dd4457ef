"""What a channel has learned about its destination, and how long that makes it wait."""

from math import inf

import msgspec

from ..settings import RetryPolicy


class Progress(msgspec.Struct, frozen=True, gc=False):
    """A channel's deliveries, and a clock that runs only from one delivery to the next."""

    deliveries: int = 0
    seconds: float = 0.0


class Backoff:
    """Any failure slows the channel's retries. Only fresh messages failing too slows the rest."""

    def __init__(self) -> None:
        self.progress = Progress()
        self._delivered_at: float | None = None
        self._reset()

    def _reset(self) -> None:
        self.failures = 0  # in a row
        self._fresh_failures = 0
        self.is_down = False
        self.retry_at = self.fresh_at = -inf

    def delivered(self, now: float, policy: RetryPolicy) -> None:
        deliveries, seconds = self.progress.deliveries, self.progress.seconds
        if self._delivered_at is not None and not self.is_down:
            # A long silence may have been an outage that no fresh message came to reveal.
            seconds += min(now - self._delivered_at, (policy.stuck_after or 0) / 5)
        self.progress = Progress(deliveries + 1, seconds)
        self._delivered_at = now
        if self.failures:
            self._reset()

    def failed(
        self, now: float, policy: RetryPolicy, jitter: float, *, fresh: bool, probe: bool
    ) -> None:
        """A call delivered nothing. A probe is one that began when the trouble was known."""
        self.is_down |= fresh and self.failures > 0
        if probe or not self.failures:  # calls that fail together are one failure
            self.failures += 1
            self._fresh_failures += fresh
        self.retry_at = now + policy.delay(self.failures, jitter)
        if self.is_down and fresh:
            self.fresh_at = now + policy.delay(max(1, self._fresh_failures), jitter)

    def hurry(self) -> None:
        self.retry_at = self.fresh_at = -inf
