"""The KPL's format: a magic number, a protobuf message, and that message's MD5."""

from collections.abc import Iterable
from hashlib import md5
from itertools import accumulate
from typing import NamedTuple

from ... import Message
from .limits import MAX_AGGREGATE_BYTES, MAX_KEY_BYTES
from .shards import ShardMap, hash_keys

MAGIC = b"\xf3\x89\x9a\xc2"
#: What is left for messages, after the magic number, the MD5 and the record's own key.
ROOM = MAX_AGGREGATE_BYTES - len(MAGIC) - 16 - MAX_KEY_BYTES
#: The most that protobuf's tags and lengths add to one message and its key.
MOST_ENTRY_BYTES = 18


class ShardGroup(NamedTuple):
    """Owns the messages of a batch that are bound for one shard, with their keys."""

    shard_id: str | None
    messages: list[Message]
    keys: list[str]
    #: One for each message, or a single one if they all share a key.
    hashes: list[bytes]

    def count_that_fit(self) -> int:
        """How many of the first messages make one aggregate; a message alone needs none."""
        most_overhead = 4 * len("".join(self.keys)) + MOST_ENTRY_BYTES * len(self.keys)
        if sum([len(message.payload) for message in self.messages]) + most_overhead <= ROOM:
            return len(self.messages)
        pairs = zip(self.messages, self.keys, strict=True)
        sizes = (len(m.payload) + len(key.encode()) + MOST_ENTRY_BYTES for m, key in pairs)
        return max(1, sum(total <= ROOM for total in accumulate(sizes)))

    def first(self, count: int) -> "ShardGroup":
        return ShardGroup(
            self.shard_id, self.messages[:count], self.keys[:count], self.hashes[:count]
        )

    def pack(self) -> bytes:
        bodies: list[bytes] = [message.payload for message in self.messages]
        if len(bodies) == 1:
            return bodies[0]
        numbers = {key: _varints[number] for number, key in enumerate(dict.fromkeys(self.keys))}
        key_table = [b"\x0a%b%b" % (_varints[len(key)], key) for key in map(str.encode, numbers)]
        sizes = list(map(len, bodies))
        records = bodies * 2
        records[1::2] = bodies
        if len(numbers) == 1:  # With one key, messages of the same size have the same prefix.
            records[::2] = map({size: _head(b"\0", size) for size in set(sizes)}.__getitem__, sizes)
        else:
            records[::2] = map(_head, map(numbers.__getitem__, self.keys), sizes)
        body = b"".join(key_table + records)
        return b"".join((MAGIC, body, md5(body, usedforsecurity=False).digest()))


def _head(key_number: bytes, size: int) -> bytes:
    length = _varints[size]
    total = _varints[2 + len(key_number) + len(length) + size]
    return b"\x1a%b\x08%b\x1a%b" % (total, key_number, length)


def group_by_shard(
    messages: list[Message], keys: list[str], shard_map: ShardMap, *, may_mix_keys: bool
) -> Iterable[ShardGroup]:
    """An aggregate of one key is in range on whichever shard that key leads to."""
    if keys.count(keys[0]) == len(keys):
        hashes = hash_keys(keys[:1])
        return [ShardGroup(shard_map.predict(hashes)[0], messages, keys, hashes)]
    hashes = hash_keys(keys)
    positions: dict[str | bytes, list[int]] = {}
    for at, shard_id in enumerate(shard_ids := shard_map.predict(hashes)):
        # A map that was listed during a resharding can have a gap; there each key goes alone.
        positions.setdefault(shard_id if shard_id and may_mix_keys else hashes[at], []).append(at)
    return [
        ShardGroup(
            shard_ids[at[0]],
            [messages[i] for i in at],
            [keys[i] for i in at],
            [hashes[i] for i in at],
        )
        for at in positions.values()
    ]


class _Varints(dict[int, bytes]):
    """Owns a cache of protobuf's variable-length encoding of small numbers."""

    def __missing__(self, number: int) -> bytes:
        encoded = (
            bytes([number]) if number < 128 else bytes([number % 128 + 128]) + self[number >> 7]
        )
        if number < 2**14:
            self[number] = encoded
        return encoded


_varints = _Varints()
