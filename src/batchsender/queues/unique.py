"""Unique keys, for jobs.

A key is not a lock. It points at the last message that was stored under it, and is free whenever
that message neither waits nor runs. So no worker has to release it, and no crash can leave it held.
"""

import re
from hashlib import sha256
from typing import NamedTuple, Self

import msgspec

#: Every key begins with this, and sorts before `AFTER_THE_KEYS`.
KEY_START, AFTER_THE_KEYS = "unique/", "unique0"
#: A key outlasts a quick job for this long, so that a write which is repeated stores nothing.
KEEP_SECONDS = 300
KEYS_PER_SWEEP = 500

_POINTER = re.compile(r"(\d{1,18}) ([0-9a-f]{32}) (\d{1,18})")


def digest(*parts: str) -> str:
    """The same length and alphabet for any text, so that every service can use it as a name."""
    return sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


class Pointer(NamedTuple):
    """What a key holds in a database. It is a mark, and so has at most 100 characters."""

    seq: int
    #: A database may use a `seq` again, so the message's id must match too.
    id_digest: str
    stored_at: int

    @classmethod
    def parse(cls, mark: object) -> Self:
        """Anything that we did not write points at no message."""
        found = _POINTER.fullmatch(str(mark))
        return cls(int(found[1]), found[2], int(found[3])) if found else cls(0, "", 0)

    def names(self, message_id: str | None) -> bool:
        return message_id is not None and digest(message_id) == self.id_digest

    def __str__(self) -> str:
        return f"{self.seq} {self.id_digest} {self.stored_at}"


def pointer_to(seq: int, message_id: str, now: float) -> str:
    return str(Pointer(seq, digest(message_id), int(now)))
