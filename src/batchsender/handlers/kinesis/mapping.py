"""Keeps a stream's shard map up to date."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from math import inf

from ... import BatchSenderError
from . import wire
from .client import KinesisClient
from .shards import ShardMap

#: The least time between two listings, since AWS limits those calls too.
RELIST_SECONDS = 0.25
#: The wait after a listing that failed, or that the replies still contradict.
RELIST_IN_VAIN_SECONDS = 30
#: A stream that was not seen for this long is listed again before keys share an aggregate.
IDLE_SECONDS = 10
REFRESH_TIMEOUT_SECONDS = 2
DESCRIBE_TIMEOUT_SECONDS = 1
#: While a map that may be old serves, a listing is tried this often.
CONFIRM_AGAIN_SECONDS = 5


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
        #: False from a quiet spell until the next listing.
        self.is_current = False
        self._confirm_at = -inf
        self._listing = asyncio.Lock()
        self._listed_at = self._asked_at = self._list_again_at = self._last_seen_at = -inf

    async def ensure_listed(self) -> None:
        # A stream that is deleted and made again has the old shard ids, with new ranges. That takes
        # a while, in which we either see it missing or send nothing.
        now = self._clock()
        if now - max(self._last_seen_at, self._listed_at) > IDLE_SECONDS:
            self.is_current = False
        if self._listed_at == -inf:
            await self._list(-inf)
        elif not self.is_current and now >= self._confirm_at:
            await self._try_to_confirm()

    async def _try_to_confirm(self) -> None:
        """The old map serves on if the listing fails, as it does when AWS throttles it."""
        self._confirm_at = self._clock() + CONFIRM_AGAIN_SECONDS  # Other calls need not wait.
        with suppress(BatchSenderError, TimeoutError):
            async with asyncio.timeout(REFRESH_TIMEOUT_SECONDS):
                await self._list(self._listed_at)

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

    async def explain(self, strays: list[tuple[str, bytes]], began: float) -> None:
        """Update the map, given the shard and the key's hash of records that landed elsewhere."""
        await self.try_to_refresh(began)
        # No resharding can put a record outside the range that was just listed for its shard.
        if self._listed_at > began and any(self.map.rules_out(*stray) for stray in strays):
            self.map.ignores_keys = True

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
            if self._is_required and await self._ask_if_keys_are_ignored():
                self.map = ShardMap(is_listed=True, ignores_keys=True)
            else:
                async with self._client.use() as client:
                    self.map = await ShardMap.fetch(client, self._stream)
            self._listed_at = self._asked_at
            self.is_current = True

    async def _ask_if_keys_are_ignored(self) -> bool:
        """AWS answers this only 20 times a second for a whole account, so nothing depends on it.

        With no answer, what is known stands, and `explain` finds out if that is wrong.
        """
        with suppress(BatchSenderError, TimeoutError):
            async with asyncio.timeout(DESCRIBE_TIMEOUT_SECONDS), self._client.use() as client:
                reply = await client.describe_stream_summary(**wire.stream_parameter(self._stream))
                strategy = reply["StreamDescriptionSummary"].get("RecordDistributionStrategy")
                return bool(strategy == "AUTO")
        return self.map.ignores_keys


def _contradict(named: list[str | None], predicted: list[str | None]) -> bool:
    return any(name and name != guess for name, guess in zip(named, predicted, strict=True))
