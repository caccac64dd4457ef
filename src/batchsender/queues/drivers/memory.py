"""`memory://` is a new queue each time; `memory://name` is one for the whole process."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from copy import copy, deepcopy
from heapq import heapify, heappop, heappush
from itertools import count, islice
from math import inf
from typing import Any, NamedTuple, Self

from ..driver import Driver, Length, MarkChange, Refusal, State, Sweep
from ..envelope import Envelope
from .ordering import Head, OrderedLease, Row, line_of

#: Minus its priority, its sequence number, and itself.
_Entry = tuple[int, int, Envelope]


class _Receipt:
    """Stands for one lease of one message. An ordered one goes back to its key's line."""

    __slots__ = ("is_ordered", "number")

    def __init__(self, number: int, *, is_ordered: bool) -> None:
        self.number = number
        self.is_ordered = is_ordered


class _Channel:
    """Owns a channel's stored envelopes. The `receipt` of each is the time that it became due."""

    def __init__(self) -> None:
        self.ready: list[_Entry] = []  # two heaps
        self.delayed: list[tuple[float, int, Envelope]] = []
        self.leased: dict[_Receipt, tuple[float, int, Envelope]] = {}  # by receipt, with its end
        self.failed: dict[int, Envelope] = {}
        self.lines: dict[float, list[_Entry]] = {}  # heaps, of what ordered leases have parked
        self.unique: dict[int, Envelope] = {}  # by number, those with a unique key, in any state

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
                envelope.record_deaths()
                self.add(number, envelope, parked=receipt.is_ordered)
        while self.delayed and self.delayed[0][0] <= now:
            due_at, number, envelope = heappop(self.delayed)
            envelope.receipt = due_at
            envelope.due_at = None
            self.add(number, envelope)

    def parked(self) -> list[_Entry]:
        return [entry for line in self.lines.values() for entry in line]

    def first_due(self) -> Envelope | None:
        now = time.time()
        firsts = [heap[0] for heap in (self.ready, *self.lines.values()) if heap]
        due = [entry for entry in firsts if (entry[2].due_at or 0) <= now]
        return min(due)[2] if due else None

    def remove_pending(self, is_doomed: Callable[[int, Envelope], bool]) -> int:
        """It reads every pending message, so it is only for what is rare."""
        removed = 0
        heaps: list[list[Any]] = [self.ready, self.delayed, *self.lines.values()]
        for heap in heaps:
            kept = [entry for entry in heap if not is_doomed(*entry[1:])]
            removed += len(heap) - len(kept)
            self.forget(entry[1] for entry in heap if is_doomed(*entry[1:]))
            heap[:] = kept
            heapify(heap)
        self.lines = {line: heap for line, heap in self.lines.items() if heap}
        return removed

    def forget(self, numbers: Iterable[int]) -> None:
        """They are being deleted, which frees their unique keys."""
        for number in numbers if self.unique else ():
            self.unique.pop(number, None)

    def holds_its_key(self, number: int) -> bool:
        if number not in self.unique or number in self.failed:
            return False
        has_expired = (self.unique[number].expires_at or inf) <= time.time()
        return not has_expired or any(receipt.number == number for receipt in self.leased)

    def remove_from_anywhere(self, numbers: set[int]) -> None:
        self.remove_pending(lambda number, _: number in numbers)
        self.leased = {r: entry for r, entry in self.leased.items() if r.number not in numbers}
        for number in numbers:
            self.failed.pop(number, None)

    def hold(self, number: int, stored: Envelope, seconds: float, *, is_ordered: bool) -> Envelope:
        receipt = _Receipt(number, is_ordered=is_ordered)
        stored.attempts += 1
        stored.due_at = None
        self.leased[receipt] = time.time() + seconds, number, stored
        return _copy_of(stored, receipt)

    def take_back(self, envelopes: list[Envelope]) -> list[tuple[int, Envelope]]:
        """The stored copy of each that is still leased, brought up to date."""
        taken = []
        for each in envelopes:
            if each.receipt in self.leased:
                _, number, stored = self.leased.pop(each.receipt)
                stored.attempts, stored.last_error = each.attempts, each.last_error
                stored.failed_at = each.failed_at
                taken.append((number, stored))
        return taken


class _OrderedLease(OrderedLease):
    """Owns the messages that it has read, and so taken off their heaps, until they are placed."""

    def __init__(
        self, channel: _Channel, count: int, per_key: int, most_bytes: int, seconds: float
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

    def _pop(self, heap: list[_Entry]) -> Row:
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


class _Pointer(NamedTuple):
    """The last message that was stored under a unique key."""

    channel: str
    number: int
    id: str
    stored_at: float


class _Store:
    def __init__(self) -> None:
        self.lock = threading.Lock()  # no method waits while it holds this
        self.channels: dict[str, _Channel] = {}
        self.marks: dict[str, str] = {}
        self.groups: dict[str, dict[int, bytes]] = {}
        self.unique_keys: dict[str, _Pointer] = {}
        self.numbers = count()


_named: dict[str, _Store] = {}


class MemoryDriver(Driver):
    poll_seconds = glance_seconds = 0.02
    has_groups = has_put_once = keeps_order = runs_on_trio = True

    def __init__(self, url: str) -> None:
        name = url.partition("://")[2]
        self._store = _named.setdefault(name, _Store()) if name else _Store()
        self._lock = self._store.lock

    def for_a_loop(self) -> Self:
        return self

    def _as_it_was(self, name: str) -> _Channel:
        """With any leases that have run out still in place. One that is empty is not kept."""
        return self._store.channels.get(name) or _Channel()

    def _channel(self, name: str) -> _Channel:
        channel = self._as_it_was(name)
        channel.catch_up()
        return channel

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        with self._lock:
            target = self._store.channels.setdefault(channel, _Channel())
            now = time.time()
            for number, each in zip(self._store.numbers, envelopes, strict=False):
                envelope = _copy_of(each, now)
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
            room = self.max_batch_bytes
            while source.ready and len(leased) < count and room > 0:
                _, number, stored = heappop(source.ready)
                room -= len(stored.body)
                leased.append(source.hold(number, stored, seconds, is_ordered=False))
            self._drop_if_empty(channel, source)
        return leased

    async def lease_in_order(
        self, channel: str, count: int, seconds: float, per_key: int
    ) -> list[Envelope] | None:
        with self._lock:
            source = self._channel(channel)
            leased = _OrderedLease(source, count, per_key, self.max_batch_bytes, seconds).run()
            self._drop_if_empty(channel, source)
        return leased

    async def glance(self, channels: list[str]) -> list[str]:
        with self._lock:
            known = [name for name in channels if name in self._store.channels]
            return [name for name in known if self._channel(name).first_due()]

    def _drop_if_empty(self, name: str, channel: _Channel) -> None:
        if not any((channel.ready, channel.leased, channel.delayed, channel.failed, channel.lines)):
            self._store.channels.pop(name, None)

    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope]:
        with self._lock:
            leased = self._as_it_was(channel).leased
            for receipt in (each.receipt for each in envelopes if each.receipt in leased):
                leased[receipt] = time.time() + seconds, *leased[receipt][1:]
            return [each for each in envelopes if each.receipt not in leased]

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        with self._lock:
            source, receipts = self._as_it_was(channel), [each.receipt for each in envelopes]
            if late := {each.number for each in receipts if not source.leased.pop(each, None)}:
                source.remove_from_anywhere(late)
            source.forget(each.number for each in receipts)
            self._drop_if_empty(channel, source)

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        with self._lock:
            source = self._as_it_was(channel)
            for each in envelopes:
                for number, stored in source.take_back([each]):
                    stored.due_at = time.time() + delay if delay else None
                    source.add(number, stored, parked=each.receipt.is_ordered)

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        with self._lock:
            source = self._as_it_was(channel)
            source.failed.update(source.take_back(envelopes))

    async def join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        with self._lock:
            results = self._store.groups.setdefault(group, {})
            results.setdefault(member, result)
            return [results[each] for each in sorted(results)] if len(results) >= size else None

    async def forget(self, group: str) -> None:
        self._store.groups.pop(group, None)

    async def put_once(
        self, channel: str, envelopes: list[Envelope], change: MarkChange | None
    ) -> list[str] | None:
        with self._lock:
            if change is not None:
                if self._store.marks.get(change.name) != change.old:
                    return None
                self._store.marks[change.name] = change.new
            return [self._put_unless_held(channel, each) for each in envelopes]

    def _put_unless_held(self, channel: str, envelope: Envelope) -> str:
        store, now = self._store, time.time()
        last = store.unique_keys.get(envelope.key or "")
        if last and (
            last.id == envelope.id or self._as_it_was(last.channel).holds_its_key(last.number)
        ):
            return last.id
        target = store.channels.setdefault(channel, _Channel())
        number, stored = next(store.numbers), _copy_of(envelope, now)
        target.add(number, stored)
        if envelope.key is not None:
            target.unique[number] = stored
            store.unique_keys[envelope.key] = _Pointer(channel, number, envelope.id, now)
        return envelope.id

    async def sweep_keys(self, cursor: str, age: float) -> Sweep:
        with self._lock:
            keys, latest = self._store.unique_keys, time.time() - age
            self._store.unique_keys = {
                key: last
                for key, last in keys.items()
                if last.stored_at > latest or last.number in self._as_it_was(last.channel).unique
            }
            return Sweep("", len(keys) - len(self._store.unique_keys))

    async def channels(self) -> list[str]:
        return list(self._store.channels)

    async def length(self, channel: str) -> Length:
        with self._lock:
            found = self._channel(channel)
            pending = len(found.ready) + len(found.delayed) + sum(map(len, found.lines.values()))
            return Length(pending, len(found.leased), len(found.failed))

    async def waiting_since(self, channel: str) -> float | None:
        with self._lock:
            first = self._channel(channel).first_due()
            return None if first is None else first.due_at or first.receipt

    async def delete(self, channel: str, state: State, id: str) -> int:
        with self._lock:
            found = self._channel(channel)
            if state == "pending":
                return found.remove_pending(lambda _, envelope: envelope.id == id)
            before = len(found.failed)
            found.forget(n for n, each in found.failed.items() if each.id == id)
            found.failed = {n: each for n, each in found.failed.items() if each.id != id}
            return before - len(found.failed)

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
            return [_copy_of(each) for each in envelopes[start:stop]]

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
                envelope.receipt = time.time()
                found.add(number, envelope)
            return [envelope.id for _, envelope in chosen]

    async def purge_failed(self, channel: str, limit: int) -> int:
        with self._lock:
            found = self._channel(channel)
            found.forget(found.failed)
            purged, found.failed = len(found.failed), {}
            return purged

    async def set_mark(self, name: str, value: str) -> None:
        self._store.marks[name] = value

    async def get_mark(self, name: str) -> str | None:
        return self._store.marks.get(name)


def _copy_of(envelope: Envelope, receipt: object = None) -> Envelope:
    """As any other queue would give, so that a handler's changes do not reach what is stored."""
    twin = copy(envelope)
    twin.headers, twin.receipt = twin.headers and deepcopy(twin.headers), receipt
    return twin
