"""The pace toward each shard that has throttled of late."""

from collections.abc import Callable, Container, Iterable
from math import inf

from ..._core.message import Message, mark_throttled, needs_a_turn, pace_of, postpone
from ..._core.rate_limiter import RateLimiter
from .limits import SHARD_BYTES_PER_SECOND, SHARD_RECORDS_PER_SECOND

PACED_SECONDS = 60  # after a shard's last throttling


class Pacing:
    def __init__(self, clock: Callable[[], float], aggregate: bool) -> None:
        self._clock = clock
        # An aggregate is one record, however many messages it has.
        self._messages_per_second = inf if aggregate else SHARD_RECORDS_PER_SECOND
        self._paces: dict[str | None, RateLimiter] = {}
        self._throttled_at: dict[str, float] = {}

    def is_active(self) -> bool:
        long_ago = self._clock() - PACED_SECONDS
        for calm in [shard_id for shard_id, at in self._throttled_at.items() if at < long_ago]:
            del self._throttled_at[calm], self._paces[calm]
        return bool(self._paces)

    @property
    def shard_ids(self) -> Container[str | None]:
        return self._paces

    def stop(self) -> None:
        self._paces.clear()
        self._throttled_at.clear()

    def throttled(self, messages: Iterable[Message], shard_id: str, reason: str) -> None:
        if shard_id not in self._paces:
            self._paces[shard_id] = RateLimiter(self._messages_per_second, SHARD_BYTES_PER_SECOND)
        self._throttled_at[shard_id] = self._clock()
        for message in messages:
            mark_throttled(message, self._paces[shard_id], reason)

    def may_go(self, message: Message, shard_id: str | None) -> bool:
        """If not, the message is postponed until its turn."""
        pace = self._paces.get(shard_id)
        if pace and needs_a_turn(message, pace):
            postpone(message, pace)
            return False
        return True

    def shards_that_gave_turns(self, messages: list[Message]) -> list[str | None]:
        shard_ids: dict[RateLimiter | None, str | None] = {
            pace: s for s, pace in self._paces.items()
        }
        return [shard_ids.get(pace_of(message)) for message in messages]
