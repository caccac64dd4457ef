"""The queue's operations. Each holds one lock, and none waits."""

import threading
import time
from heapq import heappop
from itertools import count, islice
from typing import NamedTuple, Self

from ...driver import Driver, Length, MarkChange, Refusal, State, Sweep
from ...envelope import Envelope
from .channel import StoredChannel, copy_of
from .ordering import OrderedMemoryLease


class _Pointer(NamedTuple):
    """The last message that was stored under a unique key."""

    channel: str
    number: int
    id: str
    stored_at: float


class _Store:
    def __init__(self) -> None:
        self.lock = threading.Lock()  # no method waits while it holds this
        self.channels: dict[str, StoredChannel] = {}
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

    def _as_it_was(self, name: str) -> StoredChannel:
        """With any leases that have run out still in place. One that is empty is not kept."""
        return self._store.channels.get(name) or StoredChannel()

    def _channel(self, name: str) -> StoredChannel:
        channel = self._as_it_was(name)
        channel.catch_up()
        return channel

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        with self._lock:
            target = self._store.channels.setdefault(channel, StoredChannel())
            now = time.time()
            for number, each in zip(self._store.numbers, envelopes, strict=False):
                envelope = copy_of(each, now)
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
            leased = OrderedMemoryLease(source, count, per_key, self.max_batch_bytes, seconds).run()
            self._drop_if_empty(channel, source)
        return leased

    async def glance(self, channels: list[str]) -> list[str]:
        with self._lock:
            known = [name for name in channels if name in self._store.channels]
            return [name for name in known if self._channel(name).first_due()]

    def _drop_if_empty(self, name: str, channel: StoredChannel) -> None:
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
        target = store.channels.setdefault(channel, StoredChannel())
        number, stored = next(store.numbers), copy_of(envelope, now)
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
            return [copy_of(each) for each in envelopes[start:stop]]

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
