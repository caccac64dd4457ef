"""Reads SQLite's write-ahead log, as https://sqlite.org/fileformat2.html describes it.

SQLite stops at the first frame that is damaged, and drops every later commit without a word. This
reader checks each frame separately, so it can report the damage and go on past it.
"""

import struct
import sys
from dataclasses import dataclass, field
from typing import BinaryIO

_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24
_BYTE_ORDERS = {b"\x37\x7f\x06\x82": "<", b"\x37\x7f\x06\x83": ">"}
_NATIVE_ORDER = "<" if sys.byteorder == "little" else ">"


@dataclass(slots=True)
class Commits:
    """What the log's whole frames have committed."""

    #: By page number, where the page's latest version is in the log.
    offsets: dict[int, int] = field(default_factory=dict)
    #: The size of the database after the last commit, or 0 if there is none.
    page_count: int = 0
    #: Whether a commit follows the damage. Damage after the last commit is an unfinished write.
    has_a_gap: bool = False


def read_commits(log: BinaryIO, page_size: int) -> Commits:
    commits = Commits()
    uncommitted = {}
    log.seek(0)
    header = log.read(_HEADER_BYTES)
    order = _BYTE_ORDERS.get(header[:4], _NATIVE_ORDER)
    previous_sum = header[24:]
    is_log = len(header) == _HEADER_BYTES and header[:4] in _BYTE_ORDERS
    has_met_damage = not is_log or _checksum(header[:24], bytes(8), order) != previous_sum
    # The salt tells this log's frames from older ones, which it has not overwritten yet.
    salt = None if has_met_damage else header[16:24]
    frame_size = _FRAME_HEADER_BYTES + page_size
    while len(frame := log.read(frame_size)) == frame_size:
        number, page_count, its_salt, its_sum = struct.unpack_from(">II8s8s", frame)
        covered = frame[:8] + frame[_FRAME_HEADER_BYTES:]
        is_current = number > 0 and salt in (None, its_salt)
        if is_current and _checksum(covered, previous_sum, order) == its_sum:
            salt = its_salt
            uncommitted[number] = log.tell() - page_size
            if page_count:
                commits.offsets |= uncommitted
                commits.page_count = page_count
                commits.has_a_gap = has_met_damage
                uncommitted = {}
        else:
            has_met_damage = True
        previous_sum = its_sum
    return commits


def _checksum(data: bytes, previous_sum: bytes, order: str) -> bytes:
    first, second = struct.unpack(">II", previous_sum)
    for even, odd in struct.iter_unpack(f"{order}II", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return struct.pack(">II", first, second)
