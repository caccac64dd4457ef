"""A rate limiter for each shard that has throttled of late."""

from collections.abc import Callable, Container, Iterable
from math import inf

from ... import Message, RateLimiter
from .limits import SHARD_BYTES_PER_SECOND, SHARD_RECORDS_PER_SECOND

#: How long a shard keeps its limiter after it last throttled.
PACED_SECONDS = 60


class Pacing:
    """Owns the limiters of one stream's shards."""

    def __init__(self, clock: Callable[[], float], aggregate: bool) -> None:
        self._clock = clock
        # An aggregate is one record, however many messages it has.
        self._messages_per_second = inf if aggregate else SHARD_RECORDS_PER_SECOND
        self._limiters: dict[str | None, RateLimiter] = {}
        self._throttled_at: dict[str, float] = {}

    def is_active(self) -> bool:
        if self._limiters:
            long_ago = self._clock() - PACED_SECONDS
            for calm in [shard_id for shard_id, at in self._throttled_at.items() if at < long_ago]:
                del self._throttled_at[calm], self._limiters[calm]
        return bool(self._limiters)

    @property
    def shard_ids(self) -> Container[str | None]:
        return self._limiters

    def stop(self) -> None:
        self._limiters.clear()
        self._throttled_at.clear()

    def throttled(self, messages: Iterable[Message], shard_id: str, reason: str) -> None:
        if shard_id not in self._limiters:
            self._limiters[shard_id] = RateLimiter(
                self._messages_per_second, SHARD_BYTES_PER_SECOND
            )
        self._throttled_at[shard_id] = self._clock()
        for message in messages:
            self._limiters[shard_id].throttle(message, reason)

    def may_go(self, message: Message, shard_id: str | None) -> bool:
        """Whether the message may be sent now. If not, it is postponed until its turn."""
        limiter = self._limiters.get(shard_id)
        return limiter is None or limiter.admit(message)

    def shards_that_gave_turns(self, messages: list[Message]) -> list[str | None]:
        shard_ids: dict[RateLimiter | None, str | None] = {
            limiter: shard_id for shard_id, limiter in self._limiters.items()
        }
        return [shard_ids.get(RateLimiter.of(message)) for message in messages]
