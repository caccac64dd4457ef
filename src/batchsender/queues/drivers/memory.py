"""`memory://` is a new queue each time; `memory://name` is one for the whole process."""

import threading
import time
from copy import copy, deepcopy
from heapq import heappop, heappush
from itertools import count, islice
from typing import Self

from ..driver import Driver, Length, Refusal, State
from ..envelope import ABANDONED, Envelope


class _Channel:
    def __init__(self) -> None:
        self.ready: list[tuple[int, int, Envelope]] = []  # two heaps
        self.delayed: list[tuple[float, int, Envelope]] = []
        self.leased: dict[object, tuple[float, int, Envelope]] = {}  # by receipt, with its end
        self.failed: dict[int, Envelope] = {}

    def add(self, number: int, envelope: Envelope) -> None:
        if envelope.due_at is None:
            heappush(self.ready, (-envelope.priority, number, envelope))
        else:
            heappush(self.delayed, (envelope.due_at, number, envelope))

    def catch_up(self) -> None:
        now = time.time()
        for receipt, (ends_at, number, envelope) in list(self.leased.items()):
            if ends_at <= now:
                del self.leased[receipt]
                envelope.last_error = ABANDONED
                self.add(number, envelope)
        while self.delayed and self.delayed[0][0] <= now:
            _, number, envelope = heappop(self.delayed)
            envelope.due_at = None
            self.add(number, envelope)

    def take_back(self, envelopes: list[Envelope]) -> list[tuple[int, Envelope]]:
        """The stored twin of each that is still leased, brought up to date."""
        taken = []
        for each in envelopes:
            if each.receipt in self.leased:
                _, number, stored = self.leased.pop(each.receipt)
                stored.attempts, stored.last_error = each.attempts, each.last_error
                taken.append((number, stored))
        return taken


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
    has_groups = runs_on_trio = True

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
            while source.ready and len(leased) < count:
                _, number, stored = heappop(source.ready)
                stored.attempts += 1
                leased.append(_twin(stored, receipt=object()))
                source.leased[leased[-1].receipt] = time.time() + seconds, number, stored
            if not (source.leased or source.delayed or source.failed):
                self._store.channels.pop(channel, None)
        return leased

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
            for number, stored in source.take_back(envelopes):
                stored.due_at = time.time() + delay if delay else None
                source.add(number, stored)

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
            return Length(
                len(found.ready) + len(found.delayed), len(found.leased), len(found.failed)
            )

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        with self._lock:
            found = self._channel(channel)
            if state == "failed":
                envelopes = list(found.failed.values())
            elif state == "in_progress":
                envelopes = [entry[-1] for entry in found.leased.values()]
            else:
                envelopes = [entry[-1] for entry in (*sorted(found.ready), *sorted(found.delayed))]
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
