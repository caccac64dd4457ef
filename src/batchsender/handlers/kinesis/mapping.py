"""Keeps a stream's shard map true."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from math import inf

from ... import BatchSenderError
from .client import Client
from .shards import ShardMap

RELIST_SECONDS = 0.25  # at the least; AWS limits these calls too
RELIST_IN_VAIN_SECONDS = 30
IDLE_SECONDS = 10
PATIENCE_SECONDS = 2


class Mapper:
    """Aggregates need a listed map. Plain records need one only for pacing, and can do without."""

    def __init__(self, stream: str, client: Client, is_required: bool) -> None:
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
        """The request has had its answer, which a failure here must not throw away."""
        if self._clock() < self._list_again_at:
            return
        try:
            with suppress(BatchSenderError, TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await self._list(known_stale_at)
        finally:  # also when the call's own time runs out
            if self._listed_at <= known_stale_at:
                self._do_without()

    def _do_without(self) -> None:
        if self._is_required:
            self._listed_at = -inf  # no more aggregates until it is listed
        else:
            self.map = ShardMap() if self.map.is_listed else self.map
            self._list_again_at = self._clock() + RELIST_IN_VAIN_SECONDS

    async def reconcile(
        self, hashes: list[bytes], named: list[str | None], began: float
    ) -> list[str | None] | None:
        """The shard of each record, given those that a reply named. None if keys do not decide."""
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
                return  # another call has just done it
            await asyncio.sleep(max(0.0, self._asked_at + RELIST_SECONDS - self._clock()))
            self._asked_at = self._clock()
            async with self._client.use() as client:
                self.map = await ShardMap.fetch(
                    client, self._stream, ask_about_keys=self._is_required
                )
            self._listed_at = self._asked_at


def _contradict(named: list[str | None], predicted: list[str | None]) -> bool:
    return any(name and name != guess for name, guess in zip(named, predicted, strict=True))
