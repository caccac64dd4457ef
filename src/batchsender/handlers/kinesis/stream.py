"""One stream: how a batch becomes records, and what the answers mean for each message."""

import asyncio
import re
from itertools import accumulate, compress

from ... import Message
from ...toolkit import ids_of
from ..aws import AwsError
from . import aggregation, wire
from .client import KinesisClient
from .limits import MAX_RECORDS
from .mapping import Mapper
from .pacing import Pacing
from .ramp import Ramp
from .shards import hash_keys

THROTTLED = "ProvisionedThroughputExceededException"

_DESTINATION_TROUBLE = (THROTTLED, "InternalFailure", "KMS")
_SHARD_ID = re.compile(r"shardId-\d+")


class Stream:
    """Owns one stream's slow start, shard map and rate limiters."""

    def __init__(self, name: str, client: KinesisClient, aggregate: bool) -> None:
        self._name = name
        self._client = client
        self._aggregate = aggregate
        self._clock = asyncio.get_running_loop().time
        self._ramp = Ramp()
        self._mapper = Mapper(name, client, is_required=aggregate)
        self._pacing = Pacing(self._clock, aggregate)

    async def send(self, messages: list[Message]) -> None:
        """Mark the messages that fail or must wait. Those left unmarked were sent."""
        if self._aggregate:
            await self._mapper.ensure_listed()
        async with self._ramp as most_bytes:
            shard_map, is_paced = self._mapper.map, self._pacing.is_active()
            aggregate = self._aggregate and not shard_map.ignores_keys
            keys = self._shared_keys(messages, is_paced) if aggregate else _own_keys(messages)
            if is_paced:
                free = list(map(self._pacing.may_go, messages, shard_map.predict(hash_keys(keys))))
                messages, keys = list(compress(messages, free)), list(compress(keys, free))
            count = _count_within(messages, most_bytes)
            if aggregate and count:
                await self._send_aggregates(_postpone_after(messages, count), keys[:count])
            elif count := min(count, MAX_RECORDS):
                await self._send_plain(_postpone_after(messages, count), keys[:count])

    def _shared_keys(self, messages: list[Message], is_paced: bool) -> list[str]:
        """Messages without a key share one, so they pack well. The shards take turns."""
        shard_map = self._mapper.map
        shared = shard_map.next_spreading_key(avoiding=self._pacing.shard_ids)
        if not is_paced:
            return [message.key or shared for message in messages]
        turns = self._pacing.shards_that_gave_turns(messages)
        return [
            message.key or shard_map.spreading_keys.get(shard_id, shared)
            for message, shard_id in zip(messages, turns, strict=True)
        ]

    async def _send_plain(self, messages: list[Message], keys: list[str]) -> None:
        began, is_paced = self._clock(), self._pacing.is_active()
        results = await self._put([message.payload for message in messages], keys)
        if not is_paced and not [r for r in results if r.error_code or not r.shard_id]:
            return
        shard_ids = None
        is_throttled = is_paced or any(result.error_code == THROTTLED for result in results)
        if is_throttled and not self._mapper.map.ignores_keys:
            named = list(map(_shard_named_in, results))
            shard_ids = await self._mapper.reconcile(hash_keys(keys), named, began)
        if shard_ids is None:
            self._pacing.stop()
        for position, result in enumerate(results):
            if not result.is_stored:
                self._mark_failed(
                    [messages[position]], result, shard_ids[position] if shard_ids else None
                )

    async def _send_aggregates(self, messages: list[Message], keys: list[str]) -> None:
        """One record for each shard, so that the messages of a key succeed or fail together."""
        began = self._clock()
        groups: list[aggregation.ShardGroup] = []
        shard_map, is_current = self._mapper.map, self._mapper.is_current
        for group in aggregation.group_by_shard(messages, keys, shard_map, may_mix_keys=is_current):
            count = group.count_that_fit() if len(groups) < MAX_RECORDS else 0
            if _postpone_after(group.messages, count):
                groups.append(group.first(count))

        results = await self._put([group.pack() for group in groups], [g.keys[0] for g in groups])
        answers = [(g, r, _shard_named_in(r)) for g, r in zip(groups, results, strict=True)]
        if strays := [
            (landed, group.hashes[0])
            for group, _, landed in answers
            if landed and not self._mapper.map.covers(landed, group.hashes)
        ]:
            await self._mapper.explain(strays, began)
        for group, result, landed in answers:
            if not result.is_stored:
                self._mark_failed(group.messages, result, landed or group.shard_id)
            elif len(group.messages) > 1 and not self._mapper.map.covers(landed, group.hashes):
                # KCL drops such an aggregate whole, so all of it goes again, not only the strays.
                for message in group.messages:
                    message.defer(f"its aggregate landed on {landed}, which may lack some keys")

    async def _put(self, bodies: list[bytes], keys: list[str]) -> list[wire.Result]:
        try:
            results = await self._client.put_records(self._name, bodies, keys)
        except AwsError as error:
            if error.code == "ResourceNotFoundException":
                self._mapper.saw_the_stream(exists=False)
            if error.code != THROTTLED:
                raise
            # Kinesis can throttle a whole request. Treat that as each record being throttled, so
            # that other shards carry on. The text names one shard, which is certain to be every
            # record's only if they all share a key.
            text = str(error) if len(set(keys)) == 1 else "Rate exceeded"
            results = [wire.Result(None, THROTTLED, text)] * len(keys)
        self._mapper.saw_the_stream(exists=True)
        return results

    def _mark_failed(
        self, messages: list[Message], result: wire.Result, shard_id: str | None
    ) -> None:
        reason = f"Kinesis answered {result.error_code}: {result.error_message}"
        if result.error_code == THROTTLED and shard_id:
            self._pacing.throttled(messages, shard_id, reason)
        else:
            is_destinations = (result.error_code or "").startswith(_DESTINATION_TROUBLE)
            for message in messages:
                (message.defer if is_destinations else message.fail)(reason)


def _own_keys(messages: list[Message]) -> list[str]:
    """Kinesis hashes the key, so unique ids spread the messages that have none."""
    keys = [message.key for message in messages]
    if not any(keys):
        return ids_of(messages)
    return [key or message.id for key, message in zip(keys, messages, strict=True)]


def _shard_named_in(result: wire.Result) -> str | None:
    """A failed record has no ShardId, so the error's text is all that Kinesis says of its shard.

    The shard map is only our prediction: it may be stale, or ListShards may be denied.
    """
    if result.error_code is None:
        return result.shard_id
    named = _SHARD_ID.search(result.error_message or "")
    return named[0] if named else None


def _count_within(messages: list[Message], most_bytes: int) -> int:
    """How many of the first messages fit. One always does."""
    sizes = [len(message.payload) for message in messages]
    if sum(sizes) <= most_bytes:
        return len(sizes)
    return max(1, sum(total <= most_bytes for total in accumulate(sizes)))


def _postpone_after(messages: list[Message], count: int) -> list[Message]:
    for message in messages[count:]:
        message.postpone()
    return messages[:count]
