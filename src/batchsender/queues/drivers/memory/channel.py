"""The messages of one channel, by their state."""

import time
from collections.abc import Callable, Iterable
from copy import copy, deepcopy
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any

from ...envelope import Envelope
from ..ordering import line_of

#: Minus its priority, its sequence number, and itself.
Entry = tuple[int, int, Envelope]


class Receipt:
    """Stands for one lease of one message. An ordered one goes back to its key's line."""

    __slots__ = ("is_ordered", "number")

    def __init__(self, number: int, *, is_ordered: bool) -> None:
        self.number = number
        self.is_ordered = is_ordered


class StoredChannel:
    """Owns a channel's stored envelopes. The `receipt` of each is the time that it became due."""

    def __init__(self) -> None:
        self.ready: list[Entry] = []  # two heaps
        self.delayed: list[tuple[float, int, Envelope]] = []
        self.leased: dict[Receipt, tuple[float, int, Envelope]] = {}  # by receipt, with its end
        self.failed: dict[int, Envelope] = {}
        self.lines: dict[float, list[Entry]] = {}  # heaps, of what ordered leases have parked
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

    def parked(self) -> list[Entry]:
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
        receipt = Receipt(number, is_ordered=is_ordered)
        stored.attempts += 1
        stored.due_at = None
        self.leased[receipt] = time.time() + seconds, number, stored
        return copy_of(stored, receipt)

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


def copy_of(envelope: Envelope, receipt: object = None) -> Envelope:
    """As any other queue would give, so that a handler's changes do not reach what is stored."""
    twin = copy(envelope)
    twin.headers, twin.receipt = twin.headers and deepcopy(twin.headers), receipt
    return twin
