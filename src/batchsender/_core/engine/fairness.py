"""Shares worker time among channels, by weight."""

from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Generic, TypeVar

Owner = TypeVar("Owner")

LEAST_CALL_TIME = 1e-6  # calls too quick for the clock still take turns


@dataclass(eq=False, slots=True)
class Share(Generic[Owner]):
    owner: Owner
    weight: float = 1
    used: float = 0  # seconds of finished calls, over the weight
    running_since: list[float] = field(default_factory=list)
    last_call_seconds: float = 0
    is_ready: bool = False
    heap_ticket: int | None = None

    def standing(self, now: float) -> tuple[float, float]:
        """The lowest is served next. Running calls count, or a slow channel would hog the slots."""
        # Each for as long as the last one took, at least, or slots that come free together would
        # all go to one channel.
        seconds = 0.0
        for started_at in self.running_since:
            seconds += max(now - started_at, self.last_call_seconds)
        return self.used + seconds / self.weight, len(self.running_since) / self.weight


class Fairness(Generic[Owner]):
    """Only ready or running shares are ever looked at, so idle ones cost nothing."""

    def __init__(self) -> None:
        self.running: dict[Share[Owner], None] = {}
        self.running_calls = self.ready_count = 0
        self._unserved: list[tuple[float, int, Share[Owner]]] = []  # ready, with no call running
        self._tickets = count()
        self._floor = 0.0  # where a share starts when it becomes ready: idleness banks no credit
        self._ready_weight = 0.0

    def set_ready(self, share: Share[Owner], is_ready: bool, now: float) -> None:
        if is_ready != share.is_ready:
            share.is_ready = is_ready
            self.ready_count += 1 if is_ready else -1
            self._ready_weight += share.weight if is_ready else -share.weight
            if is_ready:
                share.used += max(0.0, self._floor - share.standing(now)[0])
        if not is_ready:
            share.heap_ticket = None
        elif share.heap_ticket is None and not share.running_since:
            share.heap_ticket = next(self._tickets)
            heappush(self._unserved, (share.used, share.heap_ticket, share))

    def pick(self, now: float, *, only_unserved: bool) -> Share[Owner] | None:
        heap = self._unserved
        while heap and heap[0][1] != heap[0][2].heap_ticket:
            heappop(heap)
        unserved = heap[0][2] if heap else None
        lowest, standing = unserved, (unserved.used if unserved else inf, 0.0)
        for share in self.running:
            if share.is_ready and (other := share.standing(now)) < standing:
                lowest, standing = share, other
        if lowest is not None and standing[0] > self._floor:
            self._floor = standing[0]
        return unserved if only_unserved else lowest

    def call_started(self, share: Share[Owner], now: float) -> None:
        share.heap_ticket = None
        self.running[share] = None
        self.running_calls += 1
        share.running_since.append(now)

    def call_ended(self, share: Share[Owner], started_at: float, now: float) -> None:
        share.last_call_seconds = seconds = max(now - started_at, LEAST_CALL_TIME)
        share.used += seconds / share.weight
        self.running_calls -= 1
        share.running_since.remove(started_at)
        if not share.running_since:
            del self.running[share]
            if not share.is_ready and self.ready_count:
                # Or a stream of new channels, all starting at the floor, would starve an old one.
                self._floor += seconds / (self._ready_weight + share.weight)
