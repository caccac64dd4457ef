"""Weighted fair queuing: channels share the time of the slots in proportion to their weights.

Each channel has a virtual time, which is the slot time that it has used over its weight. The ready
channel with the lowest goes next. A channel that becomes ready starts no lower than the others, so
idleness banks no credit.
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
Access = Literal["all", "unserved", "none"]

LEAST_CALL_SECONDS = 1e-6  # Calls that are too quick for the clock still take turns.


@dataclass(eq=False, slots=True)
class Share(Generic[Owner, Group]):
    """One channel's place in the queue. Fairness writes every field but the weight."""

    owner: Owner
    weight: float = 1
    #: The virtual time of its finished calls.
    used: float = 0
    running_since: list[float] = field(default_factory=list)
    last_call_seconds: float = 0
    #: The group in which it is ready, or None.
    group: Group | None = None
    #: The number of its entry in that group's heap. Any other entry of it is stale.
    entry: int | None = None

    def standing(self, now: float) -> tuple[float, float]:
        """The lowest is served next. Running calls count, or a slow channel would hog the slots."""
        # Each counts for as long as the last one took, at least. Otherwise slots that come free
        # together would all go to one channel.
        seconds = 0.0
        for started_at in self.running_since:
            seconds += max(now - started_at, self.last_call_seconds)
        return self.used + seconds / self.weight, len(self.running_since) / self.weight


@dataclass(slots=True)
class _ReadyShares(Generic[Owner, Group]):
    count: int = 0
    #: A heap of those that have no call running.
    unserved: list[tuple[float, int, Share[Owner, Group]]] = field(default_factory=list)


class Fairness(Generic[Owner, Group]):
    """Owns the shares that are ready or running. Idle ones are never looked at.

    Ready shares are kept in groups, so that a whole group can be passed over in one step.
    """

    def __init__(self) -> None:
        self.running: dict[Share[Owner, Group], None] = {}
        self.ready: dict[Group, _ReadyShares[Owner, Group]] = {}
        self._entries = count()
        #: The virtual time at which a share starts when it becomes ready.
        self._floor = 0.0
        self._ready_weight = 0.0

    def set_ready(self, share: Share[Owner, Group], group: Group | None, now: float) -> None:
        """None means that it has nothing to send now."""
        if group != share.group:
            if share.group is not None:
                self._leave(share, share.group)
            if group is not None:
                self._join(share, group, now)
        if group is not None and share.entry is None and not share.running_since:
            share.entry = next(self._entries)
            heappush(self.ready[group].unserved, (share.used, share.entry, share))

    def _join(self, share: Share[Owner, Group], group: Group, now: float) -> None:
        if group not in self.ready:
            self.ready[group] = _ReadyShares()
        self.ready[group].count += 1
        share.group = group
        self._ready_weight += share.weight
        if share.used < self._floor:
            share.used += max(0.0, self._floor - share.standing(now)[0])

    def _leave(self, share: Share[Owner, Group], group: Group) -> None:
        share.group = share.entry = None
        self._ready_weight -= share.weight
        self.ready[group].count -= 1
        if not self.ready[group].count:
            del self.ready[group]

    def pick(self, now: float, access_of: Callable[[Group], Access]) -> Share[Owner, Group] | None:
        """The share that gets the free slot, if any may have it."""
        chosen, chosen_standing = None, (inf, 0.0)
        lowest_time = inf
        for group, ready in self.ready.items():
            access = access_of(group)
            if access == "none":
                continue
            heap = ready.unserved
            while heap and heap[0][1] != heap[0][2].entry:
                heappop(heap)
            if heap and (standing := (heap[0][0], 0.0)) < chosen_standing:
                chosen, chosen_standing = heap[0][2], standing
            for share in self.running:
                if share.group == group:
                    standing = share.standing(now)
                    lowest_time = min(lowest_time, standing[0])
                    if access == "all" and standing < chosen_standing:
                        chosen, chosen_standing = share, standing
        lowest_time = min(lowest_time, chosen_standing[0])
        if self._floor < lowest_time < inf:
            self._floor = lowest_time
        return chosen

    def call_started(self, share: Share[Owner, Group], now: float) -> None:
        if not share.running_since and share.used < self._floor:
            share.used = self._floor  # Nor does it bank credit while its group is passed over.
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
                # Without this, a stream of new channels that all start at the floor would starve
                # an old one.
                self._floor += seconds / (self._ready_weight + share.weight)
