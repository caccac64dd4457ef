"""Weighted fair queuing: channels share the time of the slots in proportion to their weights.

Each channel has a virtual time, which is the slot time that it has used over its weight. The ready
channel with the lowest goes next. A channel that becomes ready starts no lower than the others, so
idleness banks no credit.

Ready channels are kept in groups that wait for the same thing. A group that may not have the slot
is passed over in one step, however many channels it has.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Generic, Literal, TypeVar

Owner = TypeVar("Owner")
Group = TypeVar("Group", bound=Hashable)

#: Which shares of a group may have the free slot: all, those with no call running, or none.
#: "parked" is none, and the group is not asked about again until `unpark`.
Access = Literal["all", "unserved", "none", "parked"]

LEAST_CALL_SECONDS = 1e-6  # Calls that are too quick for the clock still take turns.


@dataclass(eq=False, slots=True)
class Share(Generic[Owner, Group]):
    """One channel's place in the queue. Fairness writes every field but the weight."""

    owner: Owner
    weight: float = 1
    #: The virtual time of its finished calls. While it is ready, its group's shift is added.
    used: float = 0
    running_since: list[float] = field(default_factory=list)
    last_call_seconds: float = 0
    #: The group in which it is ready, or None.
    group: Group | None = None
    #: The number of its entry in that group's heap. Any other entry of it is stale.
    entry: int | None = None

    def standing(self, now: float) -> float:
        """Its virtual time with the running calls, or a slow channel would hog the slots."""
        # Each counts for as long as the last one took, at least. Otherwise slots that come free
        # together would all go to one channel.
        seconds = 0.0
        for started_at in self.running_since:
            seconds += max(now - started_at, self.last_call_seconds)
        return self.used + seconds / self.weight


@dataclass(eq=False, slots=True)
class _ReadyGroup(Generic[Owner, Group]):
    name: Group
    count: int = 0
    #: A heap of the shares that have no call running.
    unserved: list[tuple[float, int, Share[Owner, Group]]] = field(default_factory=list)
    #: Added to every share's time, so that they bank no credit while the group is passed over,
    #: and still keep their places among each other.
    shift: float = 0
    #: The number and the time of its entry in the heap of groups. Any other entry is stale.
    entry: int | None = None
    entry_time: float = inf
    is_parked: bool = False

    def first_unserved(self) -> Share[Owner, Group] | None:
        heap = self.unserved
        while heap and heap[0][1] != heap[0][2].entry:
            heappop(heap)
        return heap[0][2] if heap else None


class Fairness(Generic[Owner, Group]):
    """Owns the shares that are ready or running. Idle ones are never looked at."""

    def __init__(self) -> None:
        self.running: dict[Share[Owner, Group], None] = {}
        self.ready: dict[Group, _ReadyGroup[Owner, Group]] = {}
        #: A heap of the groups, by the time of their first unserved share or an earlier one.
        self._groups: list[tuple[float, int, _ReadyGroup[Owner, Group]]] = []
        self._entries = count()
        #: The virtual time that service has reached. Only a group that was passed over is behind.
        self._floor = 0.0
        #: The virtual time at which a share starts when it becomes ready. It is never lower.
        self._start = 0.0
        self._ready_weight = 0.0

    def set_ready(self, share: Share[Owner, Group], group: Group | None, now: float) -> None:
        """None means that it has nothing to send now."""
        if group != share.group:
            if share.group is not None:
                self._leave(share, self.ready[share.group])
            if group is not None:
                self._join(share, group, now)
        if group is not None and share.entry is None and not share.running_since:
            ready = self.ready[group]
            share.entry = next(self._entries)
            heappush(ready.unserved, (share.used, share.entry, share))
            if share.used + ready.shift < ready.entry_time and not ready.is_parked:
                self._enter(ready, share.used + ready.shift)

    def _join(self, share: Share[Owner, Group], group: Group, now: float) -> None:
        ready = self.ready.get(group) or self.ready.setdefault(group, _ReadyGroup(group))
        ready.count += 1
        share.group = group
        self._ready_weight += share.weight
        if share.used < self._start:
            share.used += max(0.0, self._start - share.standing(now))
        share.used -= ready.shift

    def _leave(self, share: Share[Owner, Group], ready: _ReadyGroup[Owner, Group]) -> None:
        share.group = share.entry = None
        share.used += ready.shift
        self._ready_weight -= share.weight
        ready.count -= 1
        if not ready.count:
            del self.ready[ready.name]
            if not self.ready:
                self._groups.clear()

    def _enter(self, ready: _ReadyGroup[Owner, Group], time: float) -> None:
        ready.entry = next(self._entries)
        ready.entry_time = time
        heappush(self._groups, (time, ready.entry, ready))

    def unpark(self, group: Group) -> None:
        if (ready := self.ready.get(group)) and ready.is_parked:
            ready.is_parked = False
            self._enter(ready, -inf)

    def pick(self, now: float, access_of: Callable[[Group], Access]) -> Share[Owner, Group] | None:
        """The share that gets the free slot, if any may have it."""
        chosen, time = self._lowest_unserved(access_of)
        best = time, 0.0
        lowest_time = time
        accesses: dict[Group, Access] = {}
        for share in self.running:
            if (group := share.group) is None:
                continue
            access = accesses.get(group) or accesses.setdefault(group, access_of(group))
            if access in ("all", "unserved"):
                time = share.standing(now) + self.ready[group].shift
                lowest_time = min(lowest_time, time)
                standing = time, len(share.running_since) / share.weight
                if access == "all" and standing < best:
                    chosen, best = share, standing
        if chosen is not None and chosen.group is not None and best[0] < self._floor:
            self.ready[chosen.group].shift += self._floor - best[0]
        elif self._floor < lowest_time < inf:
            self._floor = lowest_time
            self._start = max(self._start, lowest_time)
        return chosen

    def _lowest_unserved(
        self, access_of: Callable[[Group], Access]
    ) -> tuple[Share[Owner, Group] | None, float]:
        passed_over = []
        found: tuple[Share[Owner, Group] | None, float] = None, inf
        while self._groups:
            time, entry, ready = self._groups[0]
            share = ready.first_unserved() if entry == ready.entry else None
            is_current = share is not None and share.used + ready.shift <= time
            access = access_of(ready.name) if is_current else None
            if access in ("all", "unserved"):
                found = share, time
                break
            heappop(self._groups)
            if entry == ready.entry:
                ready.entry = None
                ready.entry_time = inf
            if access == "parked":
                ready.is_parked = True
            elif access == "none":
                passed_over.append((ready, time))
            elif share is not None:
                self._enter(ready, share.used + ready.shift)
        for ready, time in passed_over:
            self._enter(ready, time)
        return found

    def call_started(self, share: Share[Owner, Group], now: float) -> None:
        share.entry = None
        self.running[share] = None
        share.running_since.append(now)

    def call_ended(self, share: Share[Owner, Group], started_at: float, now: float) -> None:
        share.last_call_seconds = seconds = max(now - started_at, LEAST_CALL_SECONDS)
        share.used += seconds / share.weight
        share.running_since.remove(started_at)
        if not share.running_since:
            del self.running[share]
            if share.group is None and self.ready:
                # Without this, a stream of new channels that all start at the same time would
                # starve an old one.
                self._start += seconds / (self._ready_weight + share.weight)
