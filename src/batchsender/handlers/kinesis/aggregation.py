"""The KPL's format: a magic number, a protobuf message, and that message's MD5."""

from hashlib import md5
from itertools import accumulate

from ..._core.message import Message, total_size
from .limits import MAX_AGGREGATE_BYTES

MAGIC = b"\xf3\x89\x9a\xc2"
FRAME_BYTES = len(MAGIC) + 16
MOST_ENTRY_BYTES = 18  # the tags and lengths around one message and its key


def count_that_fit(messages: list[Message], keys: list[bytes]) -> int:
    """How many of the first messages make one aggregate; a message alone needs none."""
    room = MAX_AGGREGATE_BYTES - FRAME_BYTES - len(keys[0])
    if total_size(messages) + sum(map(len, keys)) + MOST_ENTRY_BYTES * len(keys) <= room:
        return len(messages)
    sizes = (
        len(m.payload) + len(k) + MOST_ENTRY_BYTES for m, k in zip(messages, keys, strict=True)
    )
    return max(1, sum(total <= room for total in accumulate(sizes)))


def pack(messages: list[Message], keys: list[bytes]) -> bytes:
    key_numbers: dict[bytes, int] = {}
    records: list[bytes] = []
    for message, key in zip(messages, keys, strict=True):
        number = key_numbers.setdefault(key, len(key_numbers))
        data = message.payload
        fields = b"\x08%b\x1a%b" % (_varints[number], _varints[len(data)])
        records += (b"\x1a", _varints[len(fields) + len(data)], fields, data)
    key_table = [b"\x0a%b%b" % (_varints[len(key)], key) for key in key_numbers]
    body = b"".join(key_table + records)
    return b"".join((MAGIC, body, md5(body, usedforsecurity=False).digest()))


class _Varints(dict[int, bytes]):
    def __missing__(self, number: int) -> bytes:
        encoded = (
            bytes([number & 0x7F | 0x80]) + self[number >> 7] if number > 0x7F else bytes([number])
        )
        if number < 2**14:
            self[number] = encoded
        return encoded


_varints = _Varints()
