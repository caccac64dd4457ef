"""What a URL has asked for of late: a pause, or smaller requests."""

from asyncio import get_running_loop
from bisect import bisect_left
from itertools import accumulate
from math import inf

from ..._core.message import Message
from ..._core.rate_limiter import RateLimiter


class UrlPace(RateLimiter):
    """The server says how long to wait, so nothing is guessed. A cost is a number of bytes."""

    def __init__(self) -> None:
        self._clock = get_running_loop().time
        self.free_at = self._paused_until = self._small_until = -inf
        self._small_size = 1

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, self._clock() + seconds)

    @property
    def seconds_to_wait(self) -> float:
        return max(0, self._paused_until - self._clock())

    def shrink_to(self, size: int, seconds: float) -> None:
        self._small_size = max(1, int(min(size, self._request_size)))
        self._small_until = self._clock() + seconds

    def stop_shrinking(self) -> None:
        self._small_until = -inf

    @property
    def _request_size(self) -> float:
        return self._small_size if self._clock() < self._small_until else inf

    @property
    def is_over(self) -> bool:
        return self._clock() >= max(self._paused_until, self._small_until)

    def first_turn(self, messages: list[Message]) -> list[Message]:
        """As at a gate, the message that reaches the size is the last to go."""
        totals = list(accumulate(message._size for message in messages))
        return messages[: bisect_left(totals, self._request_size) + 1]

    # The sender calls the methods below, with the time on its own clock.

    def cost(self, count: int, size: int) -> float:
        return size

    def allowance(self, now: float) -> float:
        return self._request_size

    def overrun(self, now: float) -> None:
        self.free_at = now + self.seconds_to_wait

    def spend(self, cost: float, now: float) -> None:
        self.overrun(now)

    def learn(self, cost: float, throttled: float, now: float) -> None:
        self.overrun(now)

    def start_afresh(self) -> None:
        """A close does not cut a pause short."""
