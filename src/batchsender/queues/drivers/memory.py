"""`memory://` is a new queue each time; `memory://name` is one for the whole process."""

import threading
import time
from collections.abc import Sequence
from copy import copy, deepcopy
from heapq import heappop, heappush
from itertools import count, islice
from math import inf
from typing import Self

from ..driver import Driver, Length, Refusal, State
from ..envelope import ABANDONED, Envelope
from .ordering import Head, OrderedLease, Row, line_of

#: Minus its priority, its sequence number, and itself.
_Entry = tuple[int, int, Envelope]


class _OrderedReceipt:
    """A message that is leased with one goes back to its key's line."""


class _Channel:
    def __init__(self) -> None:
        self.ready: list[_Entry] = []  # two heaps
        self.delayed: list[tuple[float, int, Envelope]] = []
        self.leased: dict[object, tuple[float, int, Envelope]] = {}  # by receipt, with its end
        self.failed: dict[int, Envelope] = {}
        self.lines: dict[float, list[_Entry]] = {}  # heaps, of what ordered leases have parked

    def add(self, number: int, envelope: Envelope, *, parked: bool = False) -> None:
        if parked:
            line = self.lines.setdefault(line_of(envelope.key), [])
            heappush(line, (-envelope.priority, number, envelope))
        elif envelope.due_at is None:
            heappush(self.ready, (-envelope.priority, number, envelope))
        else:
            heappush(self.delayed, (envelope.due_at, number, envelope))

    def catch_up(self) -> None:
        now = time.time()
        for receipt, (ends_at, number, envelope) in list(self.leased.items()):
            if ends_at <= now:
                del self.leased[receipt]
                envelope.last_error = ABANDONED
                self.add(number, envelope, parked=isinstance(receipt, _OrderedReceipt))
        while self.delayed and self.delayed[0][0] <= now:
            _, number, envelope = heappop(self.delayed)
            envelope.due_at = None
            self.add(number, envelope)

    def parked(self) -> list[_Entry]:
        return [entry for line in self.lines.values() for entry in line]

    def hold(self, number: int, stored: Envelope, seconds: float, receipt: object) -> Envelope:
        stored.attempts += 1
        stored.due_at = None
        self.leased[receipt] = time.time() + seconds, number, stored
        return _twin(stored, receipt)

    def take_back(self, envelopes: list[Envelope]) -> list[tuple[int, Envelope]]:
        """The stored twin of each that is still leased, brought up to date."""
        taken = []
        for each in envelopes:
            if each.receipt in self.leased:
                _, number, stored = self.leased.pop(each.receipt)
                stored.attempts, stored.last_error = each.attempts, each.last_error
                taken.append((number, stored))
        return taken


class _OrderedLease(OrderedLease):
    """Owns the messages that it has read, and so taken off their heaps, until they are placed."""

    def __init__(self, channel: _Channel, count: int, per_key: int, seconds: float) -> None:
        super().__init__(count, per_key, inf)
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

    def _pop(self, heap: list[_Entry]) -> Row:
        _, number, envelope = heappop(heap)
        self._read[number] = envelope
        return number, line_of(envelope.key), 0

    def hold(self, numbers: list[int]) -> None:
        for number in numbers:
            stored = self._read.pop(number)
            receipt = _OrderedReceipt()
            self._envelopes.append(self._channel.hold(number, stored, self._seconds, receipt))

    def park(self, rows: Sequence[Row]) -> None:
        for number, _, _ in rows:
            self._channel.add(number, self._read.pop(number), parked=True)


class _Store:
    def __init__(self) -> None:
        self.lock = threading.Lock()  # no method waits while it holds this
        self.channels: dict[str, _Channel] = {}
        self.marks: dict[str, str] = {}
        self.groups: dict[str, dict[int, bytes]] = {}
        self.numbers = count()


_named: dict[str, _Store] = {}


class MemoryDriver(Driver):
    poll_seconds = 0.02
    has_groups = keeps_order = runs_on_trio = True

    def __init__(self, url: str) -> None:
        name = url.partition("://")[2]
        self._store = _named.setdefault(name, _Store()) if name else _Store()
        self._lock = self._store.lock

    def for_a_loop(self) -> Self:
        return self

    def _channel(self, name: str) -> _Channel:
        """One that is empty is not kept."""
        channel = self._store.channels.get(name) or _Channel()
        channel.catch_up()
        return channel

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        with self._lock:
            target = self._store.channels.setdefault(channel, _Channel())
            for number, envelope in zip(self._store.numbers, map(_twin, envelopes), strict=False):
                if failed:
                    target.failed[number] = envelope
                else:
                    target.add(number, envelope)
        return []

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        leased: list[Envelope] = []
        with self._lock:
            source = self._channel(channel)
            for _, number, stored in source.parked():
                source.add(number, stored)
            source.lines.clear()
            source.catch_up()
            while source.ready and len(leased) < count:
                _, number, stored = heappop(source.ready)
                leased.append(source.hold(number, stored, seconds, object()))
            self._drop_if_empty(channel, source)
        return leased

    async def lease_in_order(
        self, channel: str, count: int, seconds: float, per_key: int
    ) -> list[Envelope] | None:
        with self._lock:
            source = self._channel(channel)
            leased = _OrderedLease(source, count, per_key, seconds).run()
            self._drop_if_empty(channel, source)
        return leased

    def _drop_if_empty(self, name: str, channel: _Channel) -> None:
        if not any((channel.ready, channel.leased, channel.delayed, channel.failed, channel.lines)):
            self._store.channels.pop(name, None)

    async def extend(self, channel: str, envelopes: list[Envelope], seconds: float) -> None:
        with self._lock:
            leased = self._channel(channel).leased
            for receipt in (each.receipt for each in envelopes if each.receipt in leased):
                leased[receipt] = time.time() + seconds, *leased[receipt][1:]

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        with self._lock:
            self._channel(channel).take_back(envelopes)

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        with self._lock:
            source = self._channel(channel)
            for each in envelopes:
                for number, stored in source.take_back([each]):
                    stored.due_at = time.time() + delay if delay else None
                    source.add(number, stored, parked=isinstance(each.receipt, _OrderedReceipt))

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        with self._lock:
            source = self._channel(channel)
            source.failed.update(source.take_back(envelopes))

    async def join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        with self._lock:
            results = self._store.groups.setdefault(group, {})
            results.setdefault(member, result)
            return [results[each] for each in sorted(results)] if len(results) >= size else None

    async def forget(self, group: str) -> None:
        self._store.groups.pop(group, None)

    async def channels(self) -> list[str]:
        return list(self._store.channels)

    async def length(self, channel: str) -> Length:
        with self._lock:
            found = self._channel(channel)
            pending = len(found.ready) + len(found.delayed) + sum(map(len, found.lines.values()))
            return Length(pending, len(found.leased), len(found.failed))

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        with self._lock:
            found = self._channel(channel)
            if state == "failed":
                envelopes = list(found.failed.values())
            elif state == "in_progress":
                envelopes = [entry[-1] for entry in found.leased.values()]
            else:
                ready = sorted(found.ready + found.parked())
                envelopes = [entry[-1] for entry in (*ready, *sorted(found.delayed))]
            return [_twin(each) for each in envelopes[start:stop]]

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        with self._lock:
            found, wanted = self._channel(channel), set(ids or ())
            matching = (
                item for item in found.failed.items() if ids is None or item[1].id in wanted
            )
            chosen = list(islice(matching, limit))
            for number, envelope in chosen:
                del found.failed[number]
                envelope.attempts, envelope.due_at, envelope.expires_at = 0, None, None
                found.add(number, envelope)
            return [envelope.id for _, envelope in chosen]

    async def purge_failed(self, channel: str, limit: int) -> int:
        with self._lock:
            found = self._channel(channel)
            purged, found.failed = len(found.failed), {}
            return purged

    async def set_mark(self, name: str, value: str) -> None:
        self._store.marks[name] = value

    async def get_mark(self, name: str) -> str | None:
        return self._store.marks.get(name)


def _twin(envelope: Envelope, receipt: object = None) -> Envelope:
    """As any other queue would give, so that a handler's changes do not reach what is stored."""
    twin = copy(envelope)
    twin.headers, twin.receipt = twin.headers and deepcopy(twin.headers), receipt
    return twin
