"""One stream: how a batch becomes records, and what the answers mean for each message."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ..._core.errors import BatchSenderError
from ..._core.message import Message, count_within, mark_throttled, needs_a_turn, postpone
from ..._core.pace import Pace
from . import aggregation, wire
from .client import Client, KinesisError
from .limits import MAX_RECORDS, SHARD_BYTES_PER_SECOND, SHARD_RECORDS_PER_SECOND
from .ramp import Ramp
from .shards import ShardMap, hash_keys

THROTTLED = "ProvisionedThroughputExceededException"
PACED_SECONDS = 60  # after a shard's last throttling
RELIST_SECONDS = 0.25  # at the least; AWS limits these calls too
RELIST_IN_VAIN_SECONDS = 30
MAP_IDLE_SECONDS = 10

_DESTINATION_TROUBLE = (THROTTLED, "InternalFailure", "KMS")
_SHARD_ID = re.compile(r"shardId-\d+")


class Aggregate(NamedTuple):
    messages: list[Message]
    hashes: list[bytes]
    record: wire.Record


class Stream:
    """Marks the messages that fail or must wait; the rest are sent."""

    def __init__(self, name: str, client: Client, aggregate: bool) -> None:
        self._name = name
        self._client = client
        self._aggregate = aggregate
        self._clock = asyncio.get_running_loop().time
        self._ramp = Ramp()
        self._map = ShardMap()
        self._listing = asyncio.Lock()
        self._listed_at = self._asked_at = self._list_again_at = self._last_seen_at = -inf
        self._paces: dict[str, Pace] = {}
        self._throttled_at: dict[str, float] = {}

    async def send(self, messages: list[Message]) -> None:
        # A stream that is deleted and made again has the old shard ids, with new ranges. That takes
        # a while, in which we either see it missing or send nothing.
        if self._aggregate and self._clock() - self._last_seen_at > MAP_IDLE_SECONDS:
            await self._refresh_map(self._clock() - MAP_IDLE_SECONDS)
        async with self._ramp.request() as most_bytes:
            messages = self._leave_out_the_paced(messages)
            messages = _postpone_after(messages, count_within(messages, most_bytes))
            if self._aggregate and not self._map.ignores_keys:
                await self._send_aggregates(messages)
            else:
                await self._send_plain(_postpone_after(messages, MAX_RECORDS))

    # Pacing.

    def _leave_out_the_paced(self, messages: list[Message]) -> list[Message]:
        long_ago = self._clock() - PACED_SECONDS
        for calm in [shard_id for shard_id, at in self._throttled_at.items() if at < long_ago]:
            del self._throttled_at[calm], self._paces[calm]
        if not self._paces:
            return messages
        free = []
        for message, shard_id in zip(messages, self._map.predict(_hashes(messages)), strict=True):
            pace = self._paces.get(shard_id or "")
            if pace and needs_a_turn(message, pace):
                postpone(message, pace)
            else:
                free.append(message)
        return free

    def _mark_failed(
        self, messages: Sequence[Message], result: wire.Result, shard_id: str | None
    ) -> None:
        reason = f"Kinesis answered {result.error_code}: {result.error_message}"
        if result.error_code == THROTTLED and shard_id:
            if shard_id not in self._paces:
                # An aggregate is one record, however many messages it has.
                records = inf if self._aggregate else SHARD_RECORDS_PER_SECOND
                self._paces[shard_id] = Pace(records, SHARD_BYTES_PER_SECOND)
            self._throttled_at[shard_id] = self._clock()
            for message in messages:
                mark_throttled(message, self._paces[shard_id], reason)
        else:
            is_destinations = (result.error_code or "").startswith(_DESTINATION_TROUBLE)
            for message in messages:
                (message.defer if is_destinations else message.fail)(reason)

    # Sending.

    async def _put(self, records: list[wire.Record]) -> list[wire.Result]:
        if not records:
            return []
        try:
            async with self._client.use() as client:
                results = await wire.put_records(client, self._name, records)
        except KinesisError as error:
            if error.code == "ResourceNotFoundException":
                self._listed_at = self._last_seen_at = -inf
            if error.code != THROTTLED:
                raise
            # A request that only hot shards share can fail whole, and must not stop the others.
            results = [wire.Result(None, THROTTLED, "Rate exceeded")] * len(records)
        self._last_seen_at = self._clock()
        return results

    async def _send_plain(self, messages: list[Message]) -> None:
        began = self._clock()
        # Kinesis hashes the key, so unique ids spread the messages that have none.
        results = await self._put([wire.Record(m.payload, m.key or m.id) for m in messages])
        if not self._paces and all(r.shard_id and not r.error_code for r in results):
            return
        shard_ids: list[str | None] = [None] * len(results)
        if not self._map.ignores_keys and (
            self._paces or any(r.error_code == THROTTLED for r in results)
        ):
            shard_ids = await self._find_shards(_hashes(messages), results, began)
        for message, result, shard_id in zip(messages, results, shard_ids, strict=True):
            if result.error_code or not result.shard_id:
                self._mark_failed([message], result, shard_id)

    async def _find_shards(
        self, hashes: list[bytes], results: list[wire.Result], began: float
    ) -> list[str | None]:
        """Where each record went, or would have. Without leave to list shards, replies tell."""
        named = [_shard_named_in(result) for result in results]
        predicted = self._map.predict(hashes)
        if not self._map.is_listed or _contradict(named, predicted):
            await self._try_to_refresh_map(began)
            if not self._map.is_listed:
                seen = defaultdict(list)
                for shard_id, key_hash in zip(named, hashes, strict=True):
                    seen[shard_id].append(key_hash)
                for shard_id in filter(None, seen):
                    self._map.learn(shard_id, seen[shard_id])
            predicted = self._map.predict(hashes)
        if _contradict(named, predicted):  # the stream ignores keys, so no shard can be spared
            self._list_again_at = max(self._list_again_at, self._asked_at + RELIST_IN_VAIN_SECONDS)
            self._paces.clear()
            self._throttled_at.clear()
            return [None] * len(results)
        return [n or p for n, p in zip(named, predicted, strict=True)]

    async def _send_aggregates(self, messages: list[Message]) -> None:
        """One record for each shard, so that the messages of a key succeed or fail together."""
        began = self._clock()
        keys = [(message.key or message.id).encode() for message in messages]
        hashes = hash_keys(keys)
        by_shard = defaultdict(list)
        for position, shard_id in enumerate(self._map.predict(hashes)):
            # A map that was listed during a resharding can have a gap; there each key goes alone.
            by_shard[shard_id or keys[position]].append(position)

        aggregates: list[Aggregate] = []
        for positions in by_shard.values():
            group = [messages[at] for at in positions]
            group_keys = [keys[at] for at in positions]
            count = (
                aggregation.count_that_fit(group, group_keys)
                if len(aggregates) < MAX_RECORDS
                else 0
            )
            if group := _postpone_after(group, count):
                data = (
                    aggregation.pack(group, group_keys[:count]) if count > 1 else group[0].payload
                )
                record = wire.Record(data, group_keys[0].decode())
                aggregates.append(
                    Aggregate(group, [hashes[at] for at in positions[:count]], record)
                )

        results = await self._put([aggregate.record for aggregate in aggregates])
        landed = [_shard_named_in(result) for result in results]
        if any(
            s and not self._map.covers(s, a.hashes) for a, s in zip(aggregates, landed, strict=True)
        ):
            await self._try_to_refresh_map(began)
        for (group, group_hashes, _), result, shard_id in zip(
            aggregates, results, landed, strict=True
        ):
            if result.error_code or not result.shard_id:
                self._mark_failed(group, result, shard_id or self._map.predict(group_hashes[:1])[0])
            elif len(group) > 1 and not self._map.covers(result.shard_id, group_hashes):
                # KCL drops such an aggregate whole, so all of it goes again, not only the strays.
                for message in group:
                    message.defer(
                        f"its aggregate landed on {shard_id}, which lacks some of its keys"
                    )

    # The shard map.

    async def _refresh_map(self, known_stale_at: float) -> None:
        async with self._listing:
            if self._listed_at > known_stale_at:
                return  # another call has just done it
            await asyncio.sleep(max(0.0, self._asked_at + RELIST_SECONDS - self._clock()))
            self._asked_at = self._clock()
            async with self._client.use() as client:
                self._map = await ShardMap.fetch(client, self._name, ask_about_keys=self._aggregate)
            self._listed_at = self._asked_at

    async def _try_to_refresh_map(self, known_stale_at: float) -> None:
        """The request has had its answer, which a failure here must not throw away."""
        if self._clock() < self._list_again_at:
            return
        try:
            async with asyncio.timeout(2):
                await self._refresh_map(known_stale_at)
        except (BatchSenderError, TimeoutError):
            if not self._aggregate:  # plain records can do without
                self._map = ShardMap() if self._map.is_listed else self._map
                self._list_again_at = self._clock() + RELIST_IN_VAIN_SECONDS


def _hashes(messages: list[Message]) -> list[bytes]:
    return hash_keys([(message.key or message.id).encode() for message in messages])


def _shard_named_in(result: wire.Result) -> str | None:
    if result.error_code is None:
        return result.shard_id
    named = _SHARD_ID.search(result.error_message or "")
    return named[0] if named else None


def _contradict(named: list[str | None], predicted: list[str | None]) -> bool:
    return any(name and name != guess for name, guess in zip(named, predicted, strict=True))


def _postpone_after(messages: list[Message], count: int) -> list[Message]:
    for message in messages[count:]:
        postpone(message)
    return messages[:count]
