"""Which shard a key belongs to. Hashes stay 16 big-endian bytes, which sort as the numbers do."""

from bisect import bisect_right
from collections.abc import Container, Iterator
from functools import cached_property
from hashlib import md5
from itertools import cycle, islice
from random import SystemRandom
from typing import Any

from . import wire

HASH_SPACE = 2**128


def hash_keys(keys: list[str]) -> list[bytes]:
    return [md5(key.encode(), usedforsecurity=False).digest() for key in keys]


class ShardMap:
    """Owns the hash range of each shard of one stream.

    The ranges are whole if Kinesis listed them. Otherwise they cover what its replies have shown.
    """

    def __init__(self, *, is_listed: bool = False, ignores_keys: bool = False) -> None:
        self.is_listed = is_listed
        self.ignores_keys = ignores_keys
        self._ranges: dict[str, tuple[bytes, bytes]] = {}  # A shard's range never changes.
        self._open: list[str] = []
        self._starts: list[bytes] = []

    @classmethod
    async def fetch(cls, client: Any, stream: str) -> "ShardMap":
        target = wire.stream_parameter(stream)
        # botocore's paginator would send the stream's name with the token, which AWS refuses.
        page = await client.list_shards(**target)
        shards = page["Shards"]
        while token := page.get("NextToken"):
            page = await client.list_shards(NextToken=token)
            shards += page["Shards"]

        shard_map, open_ids = cls(is_listed=True), []
        for shard in shards:
            start, end = (int(shard["HashKeyRange"][f"{e}HashKey"]) for e in ("Starting", "Ending"))
            end = min(end, HASH_SPACE - 1)
            shard_map._ranges[shard["ShardId"]] = (start.to_bytes(16), end.to_bytes(16))
            if not shard["SequenceNumberRange"].get("EndingSequenceNumber"):
                open_ids.append(shard["ShardId"])
        shard_map._set_open(open_ids)
        return shard_map

    def _set_open(self, shard_ids: list[str]) -> None:
        self._open = sorted(shard_ids, key=self._ranges.__getitem__)
        self._starts = [self._ranges[shard_id][0] for shard_id in self._open]

    def predict(self, hashes: list[bytes]) -> list[str | None]:
        """The open shard of each hash, or None where none is known."""
        starts = self._starts
        ids: list[str | None] = [None, *self._open]
        ends = [b"", *(self._ranges[shard_id][1] for shard_id in self._open)]
        return [
            ids[at] if key_hash <= ends[at := bisect_right(starts, key_hash)] else None
            for key_hash in hashes
        ]

    @cached_property
    def spreading_keys(self) -> dict[str | None, str]:
        """A key for each open shard. A shard with a very narrow range may get none."""
        found: dict[str | None, str] = {}
        for first in range(0, 20 * len(self._open) + 1, 100):
            keys = list(map(str, range(first, first + 100)))
            found = dict(zip(self.predict(hash_keys(keys)), keys, strict=True)) | found
            if len(found) >= len(self._open):
                break
        found.pop(None, None)
        return found

    @cached_property
    def _spreading_turns(self) -> Iterator[tuple[str | None, str]]:
        pairs = list(self.spreading_keys.items()) or [(None, "0")]
        # The order is random, so that processes do not all begin with the same shard.
        return cycle(SystemRandom().sample(pairs, len(pairs)))

    def next_spreading_key(self, avoiding: Container[str | None]) -> str:
        for shard_id, key in islice(self._spreading_turns, len(self.spreading_keys)):
            if shard_id not in avoiding:
                return key
        return next(self._spreading_turns)[1]

    def rules_out(self, shard_id: str, key_hash: bytes) -> bool:
        return shard_id in self._ranges and not self.covers(shard_id, [key_hash])

    def covers(self, shard_id: str | None, hashes: list[bytes]) -> bool:
        start, end = self._ranges.get(shard_id or "", (b"", b""))
        return start <= min(hashes) and max(hashes) <= end

    def learn(self, shard_id: str, hashes: list[bytes]) -> None:
        """A shard's range has no holes, so it holds all between the hashes that went there."""
        known = (*hashes, *self._ranges.get(shard_id, ()))
        start, end = min(known), max(known)
        if self._ranges.get(shard_id) != (start, end):
            # A shard that overlaps this one has been split or merged, so forget it.
            self._ranges = {s: r for s, r in self._ranges.items() if r[1] < start or r[0] > end}
            self._ranges[shard_id] = (start, end)
            self._set_open(list(self._ranges))
