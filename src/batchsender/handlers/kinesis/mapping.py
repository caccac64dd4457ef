"""Keeps a stream's shard map up to date."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from math import inf

from ... import BatchSenderError
from .client import KinesisClient
from .shards import ShardMap

#: The least time between two listings, since AWS limits those calls too.
RELIST_SECONDS = 0.25
#: The wait after a listing that failed, or that the replies still contradict.
RELIST_IN_VAIN_SECONDS = 30
#: A stream that was not seen for this long is listed again before any aggregate is sent.
IDLE_SECONDS = 10
REFRESH_TIMEOUT_SECONDS = 2


class Mapper:
    """Owns one stream's shard map, and decides when to list the shards again.

    Aggregates need a listed map. Plain records need one only for rate limiting, and can do without.
    """

    def __init__(self, stream: str, client: KinesisClient, is_required: bool) -> None:
        self._stream = stream
        self._client = client
        self._is_required = is_required
        self._clock = asyncio.get_running_loop().time
        self.map = ShardMap()
        self._listing = asyncio.Lock()
        self._listed_at = self._asked_at = self._list_again_at = self._last_seen_at = -inf

    async def ensure_listed(self) -> None:
        # A stream that is deleted and made again has the old shard ids, with new ranges. That takes
        # a while, in which we either see it missing or send nothing.
        if self._listed_at == -inf or self._clock() - self._last_seen_at > IDLE_SECONDS:
            await self._list(self._clock() - IDLE_SECONDS)

    def saw_the_stream(self, exists: bool) -> None:
        if exists:
            self._last_seen_at = self._clock()
        else:
            self._listed_at = -inf

    async def try_to_refresh(self, known_stale_at: float) -> None:
        """List the shards again. A failure is not raised, or it would discard a request's reply."""
        if self._clock() < self._list_again_at:
            return
        try:
            with suppress(BatchSenderError, TimeoutError):
                async with asyncio.timeout(REFRESH_TIMEOUT_SECONDS):
                    await self._list(known_stale_at)
        finally:  # This also runs when the handler call times out.
            if self._listed_at <= known_stale_at:
                self._do_without()

    def _do_without(self) -> None:
        if self._is_required:
            self._listed_at = -inf  # No aggregate is sent until a listing succeeds.
        else:
            self.map = ShardMap() if self.map.is_listed else self.map
            self._list_again_at = self._clock() + RELIST_IN_VAIN_SECONDS

    async def reconcile(
        self, hashes: list[bytes], named: list[str | None], began: float
    ) -> list[str | None] | None:
        """Update the map from the shards that a reply named, and return each record's shard.

        Return None if the reply still contradicts the map, as when the stream ignores keys.
        """
        if not self.map.is_listed or _contradict(named, self.map.predict(hashes)):
            await self.try_to_refresh(began)
        if not self.map.is_listed:
            seen = defaultdict(list)
            for shard_id, key_hash in zip(named, hashes, strict=True):
                seen[shard_id].append(key_hash)
            for shard_id in filter(None, seen):
                self.map.learn(shard_id, seen[shard_id])
        predicted = self.map.predict(hashes)
        if _contradict(named, predicted):
            self._list_again_at = max(self._list_again_at, self._asked_at + RELIST_IN_VAIN_SECONDS)
            return None
        return predicted

    async def _list(self, known_stale_at: float) -> None:
        async with self._listing:
            if self._listed_at > known_stale_at:
                return  # Another call has just listed them.
            await asyncio.sleep(max(0.0, self._asked_at + RELIST_SECONDS - self._clock()))
            self._asked_at = self._clock()
            async with self._client.use() as client:
                self.map = await ShardMap.fetch(
                    client, self._stream, ask_about_keys=self._is_required
                )
            self._listed_at = self._asked_at


def _contradict(named: list[str | None], predicted: list[str | None]) -> bool:
    return any(name and name != guess for name, guess in zip(named, predicted, strict=True))
