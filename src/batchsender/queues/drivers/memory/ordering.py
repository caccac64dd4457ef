"""An ordered lease on a channel in memory."""

import time
from collections.abc import Sequence
from heapq import heappop

from ...envelope import Envelope
from ..ordering import Head, OrderedLease, Row, line_of
from .channel import Entry, StoredChannel


class OrderedMemoryLease(OrderedLease):
    """Owns the messages that it has read, and so taken off their heaps, until they are placed."""

    def __init__(
        self, channel: StoredChannel, count: int, per_key: int, most_bytes: int, seconds: float
    ) -> None:
        super().__init__(count, per_key, most_bytes)
        self._channel = channel
        self._seconds = seconds
        self._read: dict[int, Envelope] = {}
        self._envelopes: list[Envelope] = []

    def run(self) -> list[Envelope] | None:
        is_complete = self.fill()
        for number, envelope in self._read.items():
            self._channel.add(number, envelope)
        return self._envelopes if is_complete else None

    def busy_lines(self) -> set[float]:
        now, channel = time.time(), self._channel
        waiting = {line for line, heap in channel.lines.items() if (heap[0][2].due_at or 0) > now}
        return waiting.union(map(line_of, {entry[2].key for entry in channel.leased.values()}))

    def heads(self) -> list[Head]:
        return [(line, -heap[0][0], heap[0][1]) for line, heap in self._channel.lines.items()]

    def parked(self, lines: list[float], per_line: int, most: int) -> list[Row]:
        rows: list[Row] = []
        for line in lines:
            heap = self._channel.lines[line]
            rows += [self._pop(heap) for _ in range(min(len(heap), per_line, most - len(rows)))]
            if not heap:
                del self._channel.lines[line]
        return rows

    def arrivals(self, most: int, above_priority: int) -> list[Row]:
        rows: list[Row] = []
        ready = self._channel.ready
        while ready and len(rows) < most and -ready[0][0] > above_priority:
            rows.append(self._pop(ready))
        return rows

    def _pop(self, heap: list[Entry]) -> Row:
        _, number, envelope = heappop(heap)
        self._read[number] = envelope
        return number, line_of(envelope.key), len(envelope.body)

    def hold(self, numbers: list[int]) -> None:
        for number in numbers:
            stored = self._read.pop(number)
            leased = self._channel.hold(number, stored, self._seconds, is_ordered=True)
            self._envelopes.append(leased)

    def park(self, rows: Sequence[Row]) -> None:
        for number, _, _ in rows:
            self._channel.add(number, self._read.pop(number), parked=True)
