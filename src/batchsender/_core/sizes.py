"""How much memory the parts of a message hold, when they have no length in bytes."""

import random
from collections import deque
from collections.abc import Iterator
from gc import get_referents
from itertools import repeat
from sys import getrefcount, getsizeof
from time import monotonic
from types import FrameType, FunctionType, ModuleType
from typing import Any

import msgspec

#: What an ASCII `str` takes beyond its characters, and what a number takes.
TEXT_OVERHEAD = 49
NUMBER_BYTES = 32
#: Longer texts are counted once, however often a payload refers to them.
LONG_TEXT = 1000

#: An object within a payload that has more references than this, such as a client or an event loop,
#: belongs to the program. Three of them are the measurement's own.
MOST_REFERENCES = 7
#: How far objects within objects are followed. Dicts and lists are followed to any depth.
MOST_LEVELS = 10

#: On average, this many small payloads pass between two measurements.
MEAN_GAP = 64
#: Those between two measurements are expected to fill at most this share of the buffer.
GAP_SHARE = 1 / 256
#: A measurement stands for no longer than this. A huge payload takes longer to build, so it is
#: measured whatever came before it.
GUESS_SECONDS = 0.002

_NUMBERS = frozenset({int, float, bool, type(None)})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, str, bytes, bytearray)
_PART_OF_THE_PROGRAM = (type, ModuleType, FunctionType, FrameType)
_random = random.Random().random  # This leaves the program's own random numbers alone.


def text_size(text: str) -> int:
    """Python stores up to four bytes for each character."""
    return len(text) if text.isascii() else str.__sizeof__(text)


def size_if_all_text(headers: dict[Any, Any]) -> int:
    """A quick `deep_size` for the usual headers. It is 0 for any others."""
    try:
        text = "".join(headers) + "".join(headers.values())
    except TypeError:
        return 0
    return len(headers) and headers.__sizeof__() + TEXT_OVERHEAD * len(headers) + text_size(text)


def deep_size(payload: object, limit: float) -> int:
    """Add up the payload and all that it owns. Stop soon after `limit`."""
    total = 0
    seen: set[int] = set()
    level = [payload]
    for _ in range(MOST_LEVELS):
        next_level = []
        while level and total <= limit:
            value = level.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            total += _own_size(value)
            for part in _parts_of(value):
                kind = type(part)
                if kind is str and len(part) < LONG_TEXT and part.isascii():
                    total += TEXT_OVERHEAD + len(part)
                elif kind in _NUMBERS:
                    total += NUMBER_BYTES
                elif issubclass(kind, _CONTAINERS):
                    level.append(part)
                elif getrefcount(part) <= MOST_REFERENCES:
                    next_level.append(part)
        if not next_level:
            break
        level = next_level
    return total


def _own_size(value: Any) -> int:
    kind = type(value)
    if kind is msgspec.Raw:  # `getsizeof` leaves out its bytes, and on msgspec 0.21 is garbage.
        return NUMBER_BYTES + len(value)
    try:
        size = getsizeof(value)
        if issubclass(kind, dict):  # Keys may or may not be shared, so their overhead counts half.
            return size + sum(map(len, value)) + len(value) * TEXT_OVERHEAD // 2
        if hasattr(kind, "nbytes"):  # A view or an array, whose data lies elsewhere.
            return max(size, int(value.nbytes))
        if hasattr(kind, "ByteSize"):  # The same holds for a protocol buffer.
            return size + int(value.ByteSize())
    except Exception:  # It has a key with no length, or a method that raises.
        return dict.__sizeof__(value) if issubclass(kind, dict) else NUMBER_BYTES
    return size


def _parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if kind is dict or not issubclass(kind, (msgspec.Struct, *_PART_OF_THE_PROGRAM)):
        return get_referents(value)
    # The garbage collector need not know a struct's fields.
    return [getattr(value, name, None) for name in getattr(kind, "__struct_fields__", ())]


class SizeSampler:
    """Owns the estimate for one channel's payloads. It measures some, and guesses the rest.

    A measurement stands for a random number of the payloads that follow it. That number shrinks to
    0 when payloads are large, or lately were. Any thread may use it without a lock, since a race
    only changes which payloads are measured.
    """

    __slots__ = ("_largest", "_limit", "guesses", "guesses_until")

    def __init__(self, buffer_bytes: int) -> None:
        self._limit = buffer_bytes
        self._largest = 0.0
        #: The sizes for the next payloads. When it runs out, or the time passes, one is measured.
        self.guesses: Iterator[int] = iter(())
        self.guesses_until = 0.0

    def estimate(self, payload: object) -> int:
        if monotonic() < self.guesses_until and (size := next(self.guesses, 0)):
            return size
        size = deep_size(payload, self._limit)
        self._largest = max(size, self._largest * 0.999)
        gap = min(MEAN_GAP, self._limit * GAP_SHARE / self._largest)
        self.guesses = repeat(size, int(2 * gap * _random()))
        self.guesses_until = monotonic() + GUESS_SECONDS
        return size
